"""Scores the resamples of some rows, for the metrics that are resampled alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from aggregator.analysis.means import Terms
from aggregator.analysis.new_ids import Renamed, merges_copies, reads_values, resampled
from aggregator.analysis.resampling import Resample, Resampling, lies_within
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.groups import Keys
from aggregator.metrics.samples import Samples
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.planning.grouping import key_column
from aggregator.planning.plan import Planned
from writer.errors import InputError
from writer.format.arrays import Array, take_rows
from writer.format.columns import INDEX

# A share of the variance. Beyond it, most values of `per=` have one cluster, which shows no spread.
_MOST_LOST = 0.5


def resampled_alike(metrics: Iterable[Planned]) -> list[list[Planned]]:
    alike: dict[Hashable, list[Planned]] = {}
    for planned in metrics:
        # A user's metric may be refused an interval, which must not cost the others theirs.
        alone = planned.key if planned.metric.is_users else None
        group = planned.pooling and planned.pooling.group
        alike.setdefault((group, planned.per, alone), []).append(planned)
    return list(alike.values())


def column_to_resample_by(rescorer: Rescorer, name: str | None) -> str | None:
    """Checks what `--resample-by` names. Raises `InputError`."""
    try:
        if path := name and key_column(rescorer.layout, "--resample-by ", name):
            rescorer.key_columns[path]
    except BadGrouping as error:
        raise InputError(str(error)) from None
    return path


class ResampledScores:
    """Metrics with one `group` and `per`, on the rows at `positions`. Raises `Undefined`.

    `sample_of_row` says which of the samples each of those rows is part of.
    """

    def __init__(
        self, rescorer: Rescorer, metrics: Sequence[Planned], positions: Array, by: str | None
    ) -> None:
        self._rescorer = rescorer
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
        self.resampling = Resampling.of(len(rows), ids, by_keys, parts)
        if (by or group) and self.resampling.count < 2:
            raise Undefined(f"There is only one value of {by or group!r} to draw.")
        if round(self.resampling.variance_lost, 9) > _MOST_LOST:
            what = f"values of {by or group!r}" if by or group else "samples"
            raise Undefined(
                f"Some values of {per!r} have so few {what} that drawing within each would give "
                f"far too narrow an interval. --resample-by {per} draws the values themselves."
            )
        self._renamed = {
            one.key: self._names_to_replace(one, rows, group, by)
            for one in metrics
            if one.metric.is_users
        }

    def terms(self, planned: Planned) -> Terms | None:
        """Takes a metric apart, if it is a mean of the samples' own values."""
        samples = self._samples_of(planned)
        return (
            None if isinstance(samples, Undefined) else Terms.of(planned, samples, self.resampling)
        )

    def score(self, metrics: Sequence[Planned], drawn: Resample) -> dict[str, float | None]:
        def chosen(planned: Planned) -> Samples | Undefined:
            if isinstance(samples := self._samples_of(planned), Undefined):
                return samples
            return resampled(samples, drawn, self._renamed.get(planned.key, {}))

        return self._rescorer.score_selected(metrics, chosen).metrics

    def _names_to_replace(
        self, planned: Planned, rows: Array, group: str | None, by: str | None
    ) -> Renamed:
        """Finds the columns that a user's metric may group by, less those whose values it needs."""
        if isinstance(samples := self._samples_of(planned), Undefined):
            return {}
        candidates = {INDEX: (samples.index, False)}
        for name in (name for name in (group, by) if name and name != INDEX):
            keys = self._rescorer.key_columns[name].take(rows)
            candidates[name] = take_rows(keys.values, keys.codes), name == by
        score, known = partial(_score_one, planned), self._rescorer.needs_values
        shared = []
        for name, one in list(candidates.items()):
            if (key := (planned.key, name)) not in known:
                known[key] = reads_values(score, samples, self.resampling, {name: one})
            if known[key]:
                del candidates[name]
                shared += [name] if name != INDEX or self.resampling.ids is not None else []
        if shared and merges_copies(score, samples, self.resampling, candidates):
            raise Undefined(
                f"It depends on the values of `{shared[0]}`, and counts one that is drawn twice "
                "only once. Log what it looks up as a column."
            )
        return candidates


def _score_one(planned: Planned, samples: Samples) -> Scores:
    return Scores.of(reduce_all([planned], lambda _: samples))
