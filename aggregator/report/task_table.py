"""The table of runs by tasks, as `aggregator table` gives it, for static/runs/tasks.js."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aggregator.analysis.table import Row, build_table
from aggregator.report.summaries import key_of
from aggregator.settings import Execution, Settings
from writer.format.result import Result

# Each cell's error takes a read of its samples.
_MOST_ROWS = 20
_OF_A_CELL = ("value", "stderr", "mark", "verdict")


def choose_cells(
    summaries: Sequence[Mapping[str, Any]], baseline: str | None = None
) -> tuple[dict[str, str], int]:
    """Gives the version of each evaluation in the table by its key, and counts the rows left out.

    If there are too many rows, a run keeps only its latest step of each name. A run's steps must
    come in order.
    """
    rows = [Row(one["run"], one["step"]) for one in summaries]
    every = kept = [*dict.fromkeys(rows)]
    if len(every) > _MOST_ROWS:
        latest = {(row.run, one["name"]): row for row, one in zip(rows, summaries, strict=True)}
        for row, one in zip(rows, summaries, strict=True):
            if one["state"] == "complete":
                latest[row.run, one["name"]] = row
        kept = [*dict.fromkeys([*(row for row in every if str(row) == baseline), *latest.values()])]
    shown = set(kept[:_MOST_ROWS])
    cells = (one for row, one in zip(rows, summaries, strict=True) if row in shown)
    return {one["key"]: one["version"] for one in cells}, len(every) - len(shown)


def describe_table(
    results: Sequence[Result],
    leading: Mapping[str, str | None],
    baseline: str | None,
    settings: Settings,
    execution: Execution,
) -> dict[str, Any]:
    """Raises `InputError` for a baseline that is no row."""
    # A count of the samples done would soon be out of date.
    results = [replace(one, error=None) if one.state == "waiting" else one for one in results]
    # The steps that are left out have a say in which metric leads.
    columns = {name: name for name in sorted(one.name for one in results)} | {
        one.name: f"{one.name}/{leading[one.name]}"
        for one in results
        if one.state == "complete" and leading.get(one.name) in one.metrics
    }
    asked = [] if "," in "".join(columns) else [*columns.values()]  # it would split such a name
    table = build_table(results, asked, baseline, settings, execution)
    keys = {
        (Row(one.run, one.step), one.name): key_of(one)
        for one in sorted(results, key=lambda one: one.state == "complete")
    }
    rows = [
        {
            **row._asdict(),
            "cells": [
                {
                    **{name: getattr(column.cells[row], name) for name in _OF_A_CELL},
                    "key": None if column is table.columns[-1] else keys.get((row, column.name)),
                }
                for column in table.columns
            ],
        }
        for row in table.rows
    ]
    titles = [column.title for column in table.columns]
    return {"titles": titles, "rows": rows, "notes": table.notes, "most": _MOST_ROWS}
