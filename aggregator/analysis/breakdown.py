"""Adds the slices and intervals that were asked for to a result. They are not published."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from aggregator.analysis.intervals import Bootstrap, Interval
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows, score_slices
from aggregator.planning.plan import Planned
from aggregator.settings import Settings
from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.result import Result

_TABLES = ("confusion_matrix", "per_class")


@dataclass(frozen=True)
class Breakdown:
    by: Sequence[str] = ()
    bootstrap: Bootstrap | None = None

    def of(self, result: Result, settings: Settings) -> Result:
        """Never raises over one evaluation: what could not be done is in its notes."""
        if result.samples is None or result.state == "partial" or not (self.by or self.bootstrap):
            return result
        try:
            return self.of_rescorer(Rescorer(result, settings))
        except Exception as failure:  # such as shards that `clean` has just removed
            return dataclasses.replace(result, notes={**result.notes, "breakdown": str(failure)})

    def of_all(self, results: Sequence[Result], settings: Settings) -> list[Result]:
        """Raises `InputError` for a column that no evaluation can be sliced by."""
        found = [self.of(result, settings) for result in results]
        for by in self.by:
            refusals = [one.notes[f"by:{by}"] for one in found if f"by:{by}" in one.notes]
            if refusals and not any(by in one.slices for one in found):
                raise InputError(refusals[-1])
        return found

    def of_rescorer(self, rescorer: Rescorer) -> Result:
        metrics, notes, slices = numeric_metrics(rescorer), dict(rescorer.result.notes), {}
        for by in self.by:
            try:
                groups = group_rows(rescorer, by)
            except InputError as error:
                notes[f"by:{by}"] = str(error)
                continue
            slices[by] = score_slices(rescorer, metrics, groups)
            for one, (_, positions) in zip(slices[by], groups, strict=True):
                one["intervals"] = self._intervals(rescorer, metrics, positions)
        intervals = self._intervals(rescorer, metrics, rescorer.everything)
        if unsure := [key for key, interval in intervals.items() if interval is None]:
            notes["intervals"] = (
                f"Undefined on some resamples, so none for {', '.join(unsure[:8])}."
            )
        return dataclasses.replace(rescorer.result, notes=notes, slices=slices, intervals=intervals)

    def _intervals(
        self, rescorer: Rescorer, metrics: Sequence[Planned], positions: Array
    ) -> dict[str, Interval]:
        if self.bootstrap is None:
            return {}
        defined = rescorer.score(metrics, positions).metrics
        # A metric that is null on all the samples needs no resamples to say so.
        metrics = [one for one in metrics if defined.get(one.key, 0) is not None]
        return self.bootstrap.intervals(
            lambda drawn, units: rescorer.score(metrics, positions[drawn], units).metrics,
            len(positions),
            rescorer.units(positions),
        )


def numeric_metrics(rescorer: Rescorer) -> list[Planned]:
    """Less those that give only a table, such as the confusion matrix."""
    return [one for one in rescorer.metrics if one.metric.name not in _TABLES]
