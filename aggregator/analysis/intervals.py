"""Computes 95% intervals, of one evaluation's metrics or of the differences between two.

A mean of values that are 0 or 1 gets Wilson's interval. Everything else gets a seeded percentile
bootstrap, which equals `scipy.stats.bootstrap` with the same seed.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from aggregator.analysis.means import WeightedMean
from aggregator.analysis.resampling import (
    TAIL,
    Interval,
    Renamed,
    Resample,
    Resampling,
    Values,
    lies_within,
)
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.groups import Keys
from aggregator.metrics.samples import Samples
from aggregator.parallel import map_in_threads, map_in_turn
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.planning.grouping import key_column
from aggregator.planning.plan import Planned
from aggregator.settings import OnProgress, ignore_progress
from writer.errors import InputError
from writer.format.arrays import Array, take_rows
from writer.format.columns import INDEX
from writer.format.messages import some_of
from writer.format.recipes import owner_of

_ROWS_PER_TASK = 1 << 19
# A share of the variance. Beyond it, most values of `per=` have one cluster, which shows no spread.
_MOST_LOST = 0.5
_NO_SPREAD = "A value that is the same in every resample has no interval. That needs more samples."


class Subset(NamedTuple):
    """Some of an evaluation's metrics, on the rows at `positions`, drawn in any `batches`."""

    rescorer: Rescorer
    metrics: Sequence[Planned]
    positions: Array
    batches: Keys | None = None  # of all the rescorer's rows

    def score(self) -> Values:
        return self.rescorer.score(self.metrics, self.positions).metrics

    def resampled(self, key: str) -> _ResampleScorer:
        """Prepares to resample one metric by its own clusters. Raises `Undefined`."""
        return _ResampleScorer(self, [key], None)


@dataclass(frozen=True)
class Bootstrap:
    """Resamples the samples, or the values of the column `by`."""

    resamples: int = 1000
    seed: int = 0
    on_progress: OnProgress = ignore_progress
    by: str | None = None

    def column_in(self, rescorer: Rescorer) -> str | None:
        """Finds the column that `by` names. Raises `InputError`."""
        try:
            if path := self.by and key_column(rescorer.layout, "--resample-by ", self.by):
                rescorer.key_columns[path]
        except BadGrouping as error:
            raise InputError(str(error)) from None
        return path

    def of_values(self, subset: Subset) -> tuple[dict[str, Interval], dict[str, str]]:
        """Computes each metric's interval, with notes on those that have none."""
        values, found, notes = subset.score(), dict[str, Interval](), dict[str, str]()
        # A metric that is null on all the samples needs no resamples to say so.
        metrics = [one for one in subset.metrics if values.get(one.key, 0) is not None]
        for keys in _resampled_alike(metrics):
            try:
                scorer = _ResampleScorer(subset, keys, self.column_in(subset.rescorer))
            except Undefined as why:
                notes |= {f"intervals:{key}": f"It has no interval. {why}" for key in keys}
                continue
            for key in keys:
                if (mean := scorer.as_mean(key)) and (interval := mean.wilson_interval()):
                    found[key] = interval
            if rest := [key for key in keys if key not in found]:
                found |= self._percentiles(rest, scorer)
        # An AUROC of 1 on ten samples is not certain. A column's median or sum may well be.
        of_task = {one.key for one in metrics if one.metric.tasks and not one.metric.is_users}
        for key, ends in list(found.items()):
            if ends and ends[0] == ends[1] and (owner := owner_of(key, of_task)):
                del found[key]
                notes[f"intervals:{owner}"] = _NO_SPREAD
        return {key: found[key] for key in {**values, **found} if key in found}, notes

    def of_differences(
        self, first: Subset, second: Subset, may_differ: Array
    ) -> tuple[dict[str, Interval], list[str]]:
        """Computes paired intervals. The sentences say which are absent, or were extended to 0."""
        found, remarks, by_chance = dict[str, Interval](), [], []
        for keys in _resampled_alike(first.metrics, second.metrics):
            try:
                a, b = (
                    _ResampleScorer(s, keys, self.column_in(s.rescorer)) for s in (first, second)
                )
                if not np.array_equal(a.sample_of_row, b.sample_of_row):
                    raise Undefined("A and B group the shared rows differently.")
                intervals = self._percentiles(keys, a, b)
            except (Undefined, BadGrouping) as why:
                remarks.append(f"There is no interval for {some_of(keys)}. {why}")
                continue
            for key, ends in intervals.items():
                if (
                    ends
                    and not ends[0] <= 0 <= ends[1]
                    and a.p_value(key, b, may_differ) > 2 * TAIL
                ):
                    intervals[key] = [min(ends[0], 0.0), max(ends[1], 0.0)]
                    by_chance.append(key)
            found |= intervals
        if by_chance:
            remarks.append(
                f"An exact paired test does not tell A and B apart in {some_of(by_chance)}, so "
                "those intervals reach 0."
            )
        return found, remarks

    def p_value(self, first: Subset, second: Subset, key: str) -> float | None:
        """Runs the paired test of a mean that has a paired interval. Other metrics give None."""
        a, b = (
            _ResampleScorer(side, [key], self.column_in(side.rescorer)).as_mean(key)
            if any(one.key == key and one.metric.per_sample for one in side.metrics)
            else None
            for side in (first, second)
        )
        return a.paired_p_value(b) if a and b else None

    def values(self, keys: Sequence[str], *sides: _ResampleScorer) -> dict[str, list[float] | None]:
        """Bootstraps one side, or the second less the first. A null on any resample gives None."""
        resampling, random = sides[0].resampling, np.random.default_rng(self.seed)

        def score(drawn: Array) -> Values:
            resample = resampling.resample(drawn)
            scores = [side.score(keys, resample) for side in sides]
            return subtract(*scores) if len(scores) > 1 else scores[0]

        step = max(1, min(50, _ROWS_PER_TASK // resampling.size))
        batches = (
            resampling.draw(random, min(step, self.resamples - start))
            for start in range(0, self.resamples, step)
        )
        each = map_in_threads if all(side.can_use_threads for side in sides) else map_in_turn
        values: dict[str, list[float]] = {}
        for number, batch in enumerate(each(lambda batch: [*map(score, batch)], batches)):
            for key, value in (pair for scores in batch for pair in scores.items()):
                values.setdefault(key, []).extend([] if value is None else [value])
            self.on_progress("Resampling", number * step + len(batch), self.resamples)
        return {key: one if len(one) == self.resamples else None for key, one in values.items()}

    def _percentiles(self, keys: Sequence[str], *sides: _ResampleScorer) -> dict[str, Interval]:
        # Drawing within strata shows too little variance, so the tails move out to make it up.
        normal, shown = NormalDist(), 1 - sides[0].resampling.variance_lost
        tail = TAIL if shown == 1 else normal.cdf(normal.inv_cdf(TAIL) / shown**0.5)
        return {
            key: np.quantile(one, (tail, 1 - tail)).tolist() if one else None
            for key, one in self.values(keys, *sides).items()
        }


def subtract(a: Values, b: Values) -> dict[str, float | None]:
    """Computes B - A for each of A's keys."""
    pairs = {key: (value, b.get(key)) for key, value in a.items()}
    return {key: None if x is None or y is None else y - x for key, (x, y) in pairs.items()}


def _resampled_alike(*sides: Sequence[Planned]) -> list[list[str]]:
    """Groups the keys that every side has, so that each group can share its resamples."""
    ways: dict[str, list[Hashable]] = {}
    for one in (one for metrics in sides for one in metrics):
        # A user's metric may be refused an interval, which must not cost the others theirs.
        alone = one.key if one.metric.is_users else None
        ways.setdefault(one.key, []).append((one.pooling and one.pooling.group, one.per, alone))
    alike: dict[Hashable, list[str]] = {}
    for key, way in ways.items():
        if len(way) == len(sides):
            alike.setdefault(tuple(way), []).append(key)
    return list(alike.values())


class _ResampleScorer:
    """Scores resamples by some metrics that have one `group` and `per`. Raises `Undefined`.

    `sample_of_row` says which of the samples each of the subset's rows is part of.
    """

    def __init__(self, subset: Subset, keys: Sequence[str], by: str | None) -> None:
        rescorer, positions = subset.rescorer, subset.positions
        metrics = [one for one in subset.metrics if one.key in keys]
        self._rescorer, self._metrics = rescorer, {one.key: one for one in metrics}
        self._samples_of = rescorer.select(metrics, positions)
        columns, per = rescorer.key_columns, metrics[0].per
        group = metrics[0].pooling.group if metrics[0].pooling else None
        firsts = self.sample_of_row = np.arange(len(positions))
        if group:
            groups = columns[group].take(positions)
            _, firsts, self.sample_of_row = np.unique(groups.codes, True, True)
            if by and not lies_within(groups, columns[by].take(positions)):
                raise Undefined(
                    f"One value of {group!r} has several values of {by!r}, so whole ones of those "
                    "cannot be drawn."
                )
        ids, rows = None, positions[firsts]
        if group in (None, INDEX) and (found := rescorer.groups(rows)) is not None:
            ids = Keys(np.repeat(np.arange(len(found)), found.sizes), len(found))
        by_keys, parts = (columns[name].take(rows) if name else None for name in (by, per))
        if subset.batches:
            by_keys = subset.batches.take(rows)
            if ids and not lies_within(ids, by_keys):
                raise Undefined("The rows of one query are in several batches.")
        self.resampling = Resampling.of(len(rows), ids, by_keys, parts)
        if (by or group) and self.resampling.count < 2:
            raise Undefined(f"There is only one value of {by or group!r} to draw.")
        if round(self.resampling.variance_lost, 9) > _MOST_LOST:
            what = f"values of {by or group!r}" if by or group else "samples"
            raise Undefined(
                f"Some values of {per!r} have so few {what} that drawing within each would give "
                f"far too narrow an interval. --resample-by {per} draws the values themselves."
            )
        is_users = metrics[0].metric.is_users  # if so, it is the only one
        self._renamed = self._to_rename(metrics[0], rows, group, by) if is_users else {}
        self.can_use_threads = rescorer.has_room_for_threads and not is_users

    def score(self, keys: Sequence[str], drawn: Resample) -> Values:
        def chosen(planned: Planned) -> Samples | Undefined:
            samples = self._samples_of(planned)
            return samples if isinstance(samples, Undefined) else drawn.of(samples, self._renamed)

        return self._rescorer.score_selected([self._metrics[key] for key in keys], chosen).metrics

    def as_mean(self, key: str) -> WeightedMean | None:
        """Gives the samples' own values, if the metric is their mean."""
        if (planned := self._metrics.get(key)) and isinstance(
            own := self._samples_of(planned), Samples
        ):
            return WeightedMean.of(planned, own, self.resampling)
        return None

    def p_value(self, key: str, other: _ResampleScorer, may_differ: Array) -> float:
        """Tests a difference of means. For other metrics, gives the least that a test could."""
        a, b = self.as_mean(key), other.as_mean(key)
        if a and b and (exact := a.paired_p_value(b)) is not None:
            return exact
        by_cluster = self.resampling.sums(np.bincount(self.sample_of_row, may_differ))
        return 2 * 0.5 ** int(np.count_nonzero(by_cluster))

    def _to_rename(
        self, planned: Planned, rows: Array, group: str | None, by: str | None
    ) -> Renamed:
        """Finds the columns that a user's metric may group by, less those whose values it needs."""
        if isinstance(samples := self._samples_of(planned), Undefined):
            return {}

        def score(some: Samples) -> Values:
            return Scores.of(reduce_all([planned], lambda _: some)).metrics

        renamed = {INDEX: (samples.index, False)}
        for name in (name for name in (group, by) if name and name != INDEX):
            keys = self._rescorer.key_columns[name].take(rows)
            renamed[name] = take_rows(keys.values, keys.codes), name == by
        known, shared = self._rescorer.needs_values, []
        for name, one in list(renamed.items()):
            if (key := (planned.key, name)) not in known:
                known[key] = self.resampling.needs_real_values(score, samples, {name: one})
            if known[key]:
                del renamed[name]
                shared += [name] if name != INDEX or self.resampling.ids is not None else []
        if shared and self.resampling.merges_copies(score, samples, renamed):
            raise Undefined(
                f"It depends on the values of `{shared[0]}`, and counts one that is drawn twice "
                "only once. Log what it looks up as a column."
            )
        return renamed
