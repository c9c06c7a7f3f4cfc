"""Adds the slices and intervals that were asked for to a result. They are not published."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from aggregator.analysis.intervals import Bootstrap, Interval
from aggregator.analysis.resampled_scores import (
    ResampledScores,
    column_to_resample_by,
    resampled_alike,
)
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows, score_slices
from aggregator.metrics.definition import Undefined
from aggregator.planning.plan import Planned
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.recipes import owner_of
from writer.format.result import Result

_RESAMPLE_BY = "--resample-by"
_NO_SPREAD = "A value that is the same in every resample has no interval. That needs more samples."


class Analysed(NamedTuple):
    """A result with its slices and intervals, and why it cannot be sliced by some columns."""

    result: Result
    refused: Mapping[str, str]


@dataclass(frozen=True)
class Breakdown:
    """The columns to slice by, and the bootstrap if intervals are wanted."""

    by: Sequence[str] = ()
    bootstrap: Bootstrap | None = None

    def of(self, result: Result, settings: Settings, execution: Execution) -> Analysed:
        """Analyses one result. It never raises: what could not be done is in the notes."""
        if not result.has_numbers or result.state == "partial" or not (self.by or self.bootstrap):
            return Analysed(result, {})
        try:
            return self.of_rescorer(Rescorer(result, settings, execution))
        except Exception as failure:  # such as shards that `clean` has just removed
            notes = {**result.notes, "breakdown": str(failure)}
            return Analysed(dataclasses.replace(result, notes=notes), {})

    def of_all(
        self, results: Sequence[Result], settings: Settings, execution: Execution
    ) -> list[Result]:
        """Analyses each result. Raises `InputError` for a column that none can be sliced by."""
        found = [self.of(result, settings, execution) for result in results]
        for by in self.by:
            refusals = [one.refused[by] for one in found if by in one.refused]
            if refusals and not any(by in one.result.slices for one in found):
                raise InputError(refusals[-1])
        refusals = [one.refused[_RESAMPLE_BY] for one in found if _RESAMPLE_BY in one.refused]
        if refusals and not any(one.result.intervals for one in found):
            raise InputError(refusals[-1])
        return [one.result for one in found]

    def of_rescorer(self, rescorer: Rescorer) -> Analysed:
        metrics, notes = numeric_metrics(rescorer), dict(rescorer.result.notes)
        try:
            clusters = column_to_resample_by(
                rescorer, self.bootstrap.by if self.bootstrap else None
            )
        except InputError as error:
            result, refused = dataclasses.replace(self, bootstrap=None).of_rescorer(rescorer)
            notes = {**result.notes, "intervals": str(error)}
            refused = {**refused, _RESAMPLE_BY: str(error)}
            return Analysed(dataclasses.replace(result, notes=notes), refused)
        slices, refused = {}, {}
        for by in self.by:
            try:
                groups = group_rows(rescorer, by)
            except InputError as error:
                notes[f"by:{by}"] = refused[by] = str(error)
                continue
            slices[by] = score_slices(rescorer, metrics, groups)
            for one, (_, positions) in zip(slices[by], groups, strict=True):
                one["intervals"], said = self.intervals(rescorer, metrics, positions, clusters)
                one["notes"] = {**one["notes"], **said}
        intervals, said = self.intervals(rescorer, metrics, rescorer.everything, clusters)
        notes |= said
        if unsure := [key for key, interval in intervals.items() if interval is None]:
            notes["intervals"] = (
                f"Undefined on some resamples, so none for {', '.join(unsure[:8])}."
            )
        result = dataclasses.replace(
            rescorer.result, notes=notes, slices=slices, intervals=intervals
        )
        return Analysed(result, refused)

    def intervals(
        self, rescorer: Rescorer, metrics: Sequence[Planned], positions: Array, by: str | None
    ) -> tuple[dict[str, Interval], dict[str, str]]:
        """Computes the intervals of some rows, with notes on those that are absent."""
        notes: dict[str, str] = {}
        if self.bootstrap is None or not len(positions):
            return {}, notes
        defined, found = rescorer.score(metrics, positions).metrics, dict[str, Interval]()
        # A metric that is null on all the samples needs no resamples to say so.
        for alike in resampled_alike(one for one in metrics if defined.get(one.key, 0) is not None):
            try:
                scores = ResampledScores(rescorer, alike, positions, by)
            except Undefined as why:
                notes |= {f"intervals:{one.key}": f"It has no interval. {why}" for one in alike}
                continue
            for one in alike:
                if (terms := scores.terms(one)) and (interval := terms.wilson_interval()):
                    found[one.key] = interval
            if rest := [one for one in alike if one.key not in found]:
                found |= self.bootstrap.intervals(
                    partial(scores.score, rest),
                    scores.resampling,
                    in_threads=rescorer.can_resample_in_threads(rest),
                )
        # An AUROC of 1 on ten samples is not certain. A column's median or sum may well be.
        of_task = {one.key for one in metrics if one.metric.tasks and not one.metric.is_users}
        for key, ends in list(found.items()):
            if ends and ends[0] == ends[1] and (owner := owner_of(key, of_task)):
                del found[key]
                notes[f"intervals:{owner}"] = _NO_SPREAD
        return {key: found[key] for key in {**defined, **found} if key in found}, notes


def numeric_metrics(rescorer: Rescorer) -> list[Planned]:
    """Returns the metrics, less those that give only a table, such as the confusion matrix."""
    return [one for one in rescorer.metrics if not one.metric.is_table]
