"""Adds the slices and intervals that were asked for to a result. They are not published."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.resampling import Interval
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import add_intervals, group_rows, score_slices
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.result import Result


@dataclass(frozen=True)
class Breakdown:
    """The columns to slice by, and the bootstrap if intervals are wanted."""

    by: Sequence[str] = ()
    bootstrap: Bootstrap | None = None

    def of(self, result: Result, settings: Settings, execution: Execution) -> Result:
        """Analyses one result. It never raises: what could not be done is in the notes."""
        if not result.has_numbers or not (self.by or self.bootstrap):
            return result
        if result.state == "partial":  # an estimate brings its own intervals
            unsliced = {"breakdown": "It is sliced once it is complete."} if self.by else {}
            return replace(result, notes={**result.notes, **unsliced})
        try:
            return self.of_rescorer(Rescorer(result, settings, execution))
        except Exception as failure:  # such as shards that `clean` has just removed
            return replace(result, notes={**result.notes, "breakdown": str(failure)})

    def of_all(
        self, results: Sequence[Result], settings: Settings, execution: Execution
    ) -> list[Result]:
        """Analyses each result, and raises as `check_columns` does."""
        found = [self.of(result, settings, execution) for result in results]
        self.check_columns(found)
        return found

    def check_columns(self, analysed: Sequence[Result]) -> None:
        """Raises `InputError` for a column that some results refused and none could use."""
        unused = [f"by:{by}" for by in self.by if not any(by in one.slices for one in analysed)]
        if self.bootstrap and self.bootstrap.by and not any(one.intervals for one in analysed):
            unused.append("intervals")
        for key in unused:
            if refusals := [one.notes[key] for one in analysed if key in one.notes]:
                raise InputError(refusals[-1])

    def of_rescorer(self, rescorer: Rescorer) -> Result:
        metrics, notes = rescorer.numeric_metrics, dict(rescorer.result.notes)
        bootstrap, slices, intervals = self.bootstrap, {}, dict[str, Interval]()
        if bootstrap:
            try:
                bootstrap.column_in(rescorer)
            except InputError as error:
                bootstrap, notes["intervals"] = None, str(error)
        for by in self.by:
            try:
                groups = group_rows(rescorer, by)
            except InputError as error:
                notes[f"by:{by}"] = str(error)
                continue
            slices[by] = score_slices(rescorer, metrics, groups)
            for one, (_, positions) in zip(slices[by], groups, strict=True):
                if bootstrap:
                    add_intervals(one, bootstrap, Subset(rescorer, metrics, positions))
        if bootstrap and len(rescorer.kept):
            intervals, said = bootstrap.of_values(Subset(rescorer, metrics, rescorer.everything))
            notes |= said
        if unsure := ", ".join([key for key, ends in intervals.items() if ends is None][:8]):
            notes["intervals"] = f"Undefined on some resamples, so none for {unsure}."
        return replace(rescorer.result, notes=notes, slices=slices, intervals=intervals)
