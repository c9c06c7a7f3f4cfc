"""`--allow-partial`: scores the ranks that have committed. It is never published as a result."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import WHAT_TO_DO
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.run import compute_scores, merge
from aggregator.settings import Settings
from aggregator.shards.markers import open_evaluation
from writer.format import paths
from writer.format.result import Result


def score_partial(attempt: Attempt, result: Result, settings: Settings) -> Result:
    """`result` as it is, unless all that it lacks is ranks or samples."""
    if result.state not in ("waiting", "abandoned", "failed"):
        return result
    try:
        declared = open_evaluation(attempt.folder, attempt.files, missing_as_empty=True)
        markers = [replace(marker, size=None) for marker in declared.markers]
        evaluation = dataclasses.replace(declared, markers=markers)
        named = (name for marker in markers for name in marker.metrics)
        plan = choose_metrics(result.name, named, evaluation.layout, settings, lenient=False)
        merged = merge(evaluation, plan, settings, {})
        scores = compute_scores(evaluation, merged, plan, settings)
    except Exception:  # it is wrong in some other way too, and its own error stands
        return result
    samples, size = merged.selection.samples, declared.size
    committed = len(paths.ranks_with("marker", attempt.files))
    lacks_samples = size is not None and samples < size
    if (
        not samples
        or samples > (size or samples)
        or not (lacks_samples or committed < len(markers))
    ):
        return result
    share = (
        f"{samples:,} of {size:,} samples ({samples / size:.1%})"
        if size
        else f"{samples:,} samples"
    )
    cause = (result.error or "").removesuffix(WHAT_TO_DO).rstrip()
    note = f"PARTIAL: only {share}, from {committed} of {len(markers)} ranks. {cause}"
    notes = {key: text for key, text in scores.notes.items() if key != "coverage"}
    return dataclasses.replace(
        result,
        state="partial",
        world_size=len(markers),
        samples=samples,
        duplicates=len(merged.selection.dropped),
        coverage="unverified",
        metrics=scores.metrics,
        tables=scores.tables,
        notes={"partial": note, **notes},
        error=None,
    )
