"""The table of runs by tasks, as `aggregator table` gives it, for static/runs/tasks.js."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aggregator.analysis.intervals import Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.table import Row, build_table
from aggregator.files.table_formats import as_grid, footnotes
from aggregator.report.slice_data import MATCHED_TASKS, is_arithmetic
from aggregator.report.summaries import key_of
from aggregator.settings import Execution, Settings
from writer.format.messages import some_of
from writer.format.recipes import owner_of
from writer.format.result import Result

_ROWS_OF_EVERY_STEP, _MOST_ROWS = 20, 100
# The work is counted in samples and not in seconds, so that one directory always gives one page.
_SAMPLES_READ, _SAMPLES_RESAMPLED = 5_000_000, 500_000
_SAMPLES_PER_CELL, _SAMPLES_PER_IMAGE = 5000, 200


@dataclass(frozen=True)
class _Share:
    """One column's share of the work that a table gets when nobody has asked for tests."""

    columns: int

    def may_read(self, results: Sequence[Result]) -> bool:
        def work(one: Result) -> int:
            is_matched = any(task in MATCHED_TASKS for task in one.tasks.values())
            return (one.samples or 0) * (_SAMPLES_PER_IMAGE if is_matched else 1)

        return self.columns * sum(work(one) + _SAMPLES_PER_CELL for one in results) <= _SAMPLES_READ

    def may_resample(self, rescorer: Rescorer, key: str, cells: int) -> bool:
        planned = {one.key: one for one in rescorer.metrics}
        if (owner := owner_of(key, planned)) is None:
            return True  # the table says why it has no error
        work = self.columns * cells * (len(rescorer.kept) + _SAMPLES_PER_CELL)
        if is_arithmetic(planned[owner]) and work <= _SAMPLES_RESAMPLED:
            return True
        scorer = Subset(rescorer, [planned[owner]], rescorer.everything).resampled(owner)
        return scorer.as_mean(key) is not None  # which needs no resamples


def choose_cells(
    summaries: Sequence[Mapping[str, Any]], baseline: str | None = None
) -> tuple[dict[str, str], str | None]:
    """Gives the version of each evaluation in the table by its key, and says what is left out.

    If there are too many rows, a run keeps only its latest step of each name. A run's steps must
    come in order.
    """
    rows = [Row(one["run"], one["step"]) for one in summaries]
    every = kept = [*dict.fromkeys(rows)]
    if len(every) > _ROWS_OF_EVERY_STEP:
        latest = {(row.run, one["name"]): row for row, one in zip(rows, summaries, strict=True)}
        for row, one in zip(rows, summaries, strict=True):
            if one["state"] == "complete":
                latest[row.run, one["name"]] = row
        kept = [*dict.fromkeys([*(row for row in every if str(row) == baseline), *latest.values()])]
    shown = set(kept[:_MOST_ROWS])
    cells = (one for row, one in zip(rows, summaries, strict=True) if row in shown)
    versions = {one["key"]: one["version"] for one in cells}
    if len(shown) == len(every):
        return versions, None
    cut = [*dict.fromkeys(row.run for row in kept[_MOST_ROWS:])]
    return versions, (
        f"This has {len(shown):,} of {len(every):,} rows: each run's latest step of each task"
        f"{f', with no room for {some_of(cut)}' if cut else ''}. "
        "`aggregator table` prints them all."
    )


def describe_table(
    results: Sequence[Result],
    leading: Mapping[str, str | None],
    baseline: str | None,
    settings: Settings,
    execution: Execution,
) -> dict[str, Any]:
    """A baseline that has been removed costs only the tests."""
    gone = []
    if baseline and not any(baseline in (one.run, f"{one.run}:{one.step}") for one in results):
        gone, baseline = [f"The baseline {baseline} is not here, so nothing is tested."], None
    # A count of the samples done would soon be out of date.
    results = [replace(one, error=None) if one.state == "waiting" else one for one in results]
    # The steps that are left out have a say in which metric leads.
    columns = {name: name for name in sorted(one.name for one in results)} | {
        one.name: f"{one.name}/{leading[one.name]}"
        for one in results
        if one.state == "complete" and leading.get(one.name) in one.metrics
    }
    budget = None if baseline else _Share(len(columns))
    table = build_table(results, [*columns.values()], baseline, settings, execution, budget)
    (_, _, *titles), *lines = as_grid(table)
    keys = {
        (Row(one.run, one.step), one.name): key_of(one)
        for one in sorted(results, key=lambda one: one.state == "complete")
    }
    rows = [
        {
            **row._asdict(),
            "cells": [
                {
                    "text": text,
                    "verdict": column.cells[row].verdict,
                    "key": None if column is table.columns[-1] else keys.get((row, column.name)),
                }
                for column, text in zip(table.columns, texts, strict=True)
            ],
        }
        for row, (_, _, *texts) in zip(table.rows, lines, strict=True)
    ]
    notes = [*gone, *footnotes(table)]
    return {"titles": titles, "rows": rows, "notes": notes, "damage": table.is_damaged}
