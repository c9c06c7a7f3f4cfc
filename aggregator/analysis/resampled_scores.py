"""Scores the resamples of some rows, for the metrics that are resampled alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from aggregator.analysis.new_ids import Renamed, reads_values, resampled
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

# Shares of the variance. An interval that lacks them is a tenth, and three tenths, too narrow.
_LOST_TO_NOTE, _LOST_TO_REFUSE = 0.2, 0.5


def resampled_alike(metrics: Iterable[Planned]) -> list[list[Planned]]:
    alike: dict[Hashable, list[Planned]] = {}
    for planned in metrics:
        alike.setdefault((planned.pooling and planned.pooling.group, planned.per), []).append(
            planned
        )
    return list(alike.values())


def column_to_resample_by(rescorer: Rescorer, name: str | None) -> str | None:
    """Checks what `--resample-by` names. Raises `InputError`."""
    try:
        if path := name and key_column(rescorer.layout, "--resample-by ", name):
            rescorer.key_columns[path]
    except BadGrouping as error:
        raise InputError(str(error)) from None
    return path


def _check_strata(resampling: Resampling, per: str | None, drawn: str | None) -> str | None:
    """Words a note if `per=` leaves few clusters in each value. Raises `Undefined` if too few."""
    lost = round(resampling.variance_lost, 9)
    if lost <= _LOST_TO_NOTE:
        return None
    what = f"values of {drawn!r}" if drawn else "samples"
    problem = f"Some values of {per!r} have so few {what} that drawing within each"
    advice = f"--resample-by {per} draws the values themselves."
    if lost > _LOST_TO_REFUSE:
        raise Undefined(f"{problem} would give far too narrow an interval. {advice}")
    return f"{problem} gives an interval about {1 - (1 - lost) ** 0.5:.0%} too narrow. {advice}"


class ResampledScores:
    """Metrics with one `group` and `per`, on the rows at `positions`. Raises `Undefined`.

    `sample_of_row` says which of the samples each of those rows is part of, and `caveat` why
    the intervals are too narrow.
    """

    def __init__(
        self, rescorer: Rescorer, metrics: Sequence[Planned], positions: Array, by: str | None
    ) -> None:
        self._rescorer, self._metrics = rescorer, metrics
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
        self.caveat = _check_strata(self.resampling, per, by or group)
        self._renamed = {
            one.key: self._names_to_replace(one, rows, group, by)
            for one in metrics
            if one.metric.is_users
        }

    def score(self, drawn: Resample) -> dict[str, float | None]:
        def chosen(planned: Planned) -> Samples | Undefined:
            if isinstance(samples := self._samples_of(planned), Undefined):
                return samples
            return resampled(samples, drawn, self._renamed.get(planned.key, {}))

        return self._rescorer.score_selected(self._metrics, chosen).metrics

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
        for name, one in list(candidates.items()):
            if self._needs_values(planned, samples, {name: one}):
                del candidates[name]
                if name != INDEX or self.resampling.ids is not None:
                    self._rescorer.notes[f"intervals:{planned.key}"] = (
                        f"It depends on the values of `{name}`, so one that is drawn twice keeps "
                        "its value. If it also groups by that column, the copies merge and the "
                        "interval is too narrow. Log what it looks up as a column."
                    )
        return candidates

    def _needs_values(self, planned: Planned, samples: Samples, renamed: Renamed) -> bool:
        def score(some: Samples) -> Scores:
            return Scores.of(reduce_all([planned], lambda _: some))

        known, key = self._rescorer.needs_values, (planned.key, *renamed)
        if key not in known:
            known[key] = reads_values(score, samples, self.resampling, renamed)
        return known[key]
