"""What the page shows of one evaluation, read from its samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aggregator.analysis.breakdown import Breakdown, numeric_metrics
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows, score_slices, sliceable
from aggregator.analysis.worst import extras_for
from aggregator.report.chart_data import charts_of, extras_for_charts
from aggregator.report.selection import slice_texts
from aggregator.report.summaries import MAX_RANKS, summarise
from aggregator.report.worst import worst_samples
from aggregator.settings import Execution, Settings
from writer.errors import EvaluationFailed, InputError
from writer.format.column_types import FLOATS, is_leaf
from writer.format.columns import Role, roles_along
from writer.format.result import Result

_SUGGESTED_SLICINGS, _SUGGESTED_VALUES, _SUGGESTED_METRICS = 3, 12, 4
_ROLES_TO_SLICE_BY = {Role.SPARE, Role.RANKING}


def describe(
    result: Result, settings: Settings, execution: Execution, breakdown: Breakdown
) -> tuple[dict[str, Any], Mapping[str, str]]:
    """Builds one evaluation's details, and says why it cannot be sliced by some columns.

    If the shards are gone or damaged, they have what the published result alone can tell.
    """
    refused: Mapping[str, str] = {}
    details: dict[str, Any] = {"pictures": [], "worst": None, "proof": None}
    try:
        rescorer = Rescorer(
            result,
            settings,
            execution,
            [*extras_for(result.tasks), *extras_for_charts(result.tasks)],
        )
        result, refused = breakdown.of_rescorer(rescorer)
        if not breakdown.by:
            result = dataclasses.replace(result, slices=_suggest_slices(rescorer))
        details = {
            "pictures": list(charts_of(rescorer)),
            "worst": worst_samples(rescorer, settings),
            "proof": _proof(rescorer),
        }
    except EvaluationFailed as failure:
        result = dataclasses.replace(result, notes={**result.notes, "pictures": str(failure)})
    ranks = result.health.get("ranks", [])
    slowest = sorted(ranks, key=lambda rank: -rank["wall_seconds"])[:MAX_RANKS]
    shown = summarise(result)["metrics"]
    notes = {k: v for k, v in result.notes.items() if k in shown or k not in result.metrics}
    return {
        **details,
        "notes": notes,
        "meta": result.meta,
        "intervals": {key: result.intervals.get(key) for key in shown},
        "slices": {
            by: [
                {
                    **one,
                    "text": text,
                    "notes": {},
                    "intervals": {k: v for k, v in one.get("intervals", {}).items() if k in shown},
                    "metrics": {k: v for k, v in one["metrics"].items() if k in shown},
                }
                for one, text in zip(
                    found, slice_texts([one["value"] for one in found]), strict=True
                )
            ]
            for by, found in result.slices.items()
        },
        "health": {**result.health, "ranks": sorted(slowest, key=lambda rank: rank["rank"])},
    }, refused


def _suggest_slices(rescorer: Rescorer) -> dict[str, list[dict[str, Any]]]:
    """Slices by the spare columns that have only a few values, such as a language or a site."""
    metrics = numeric_metrics(rescorer)[:_SUGGESTED_METRICS]
    found: dict[str, list[dict[str, Any]]] = {}
    paths = [path for path in sliceable(rescorer.layout) if roles_along(path) <= _ROLES_TO_SLICE_BY]
    for path in paths[: 4 * _SUGGESTED_SLICINGS] if metrics else ():
        with suppress(InputError):
            groups = group_rows(rescorer, path, _SUGGESTED_VALUES)
            if len(groups) > 1 and not is_leaf(rescorer.layout.columns.get(path, ""), FLOATS):
                found[path] = score_slices(rescorer, metrics, groups)
        if len(found) == _SUGGESTED_SLICINGS:
            break
    return found


def _proof(rescorer: Rescorer) -> dict[str, Any]:
    shards = [shard for segment in rescorer.evaluation.segments for shard in segment.shards]
    return {
        "markers": rescorer.evaluation.world_size,
        "shards": len(shards),
        "bytes": sum(shard.bytes for shard in shards),
        "rows": len(rescorer.kept) + (rescorer.result.duplicates or 0),
        "duplicates": rescorer.result.duplicates,
        "samples": rescorer.result.samples,
        "size": rescorer.evaluation.size,
    }
