"""`--allow-partial`: scores the ranks that have committed. It is never published as a result."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from aggregator.directory.liveness import WHAT_TO_DO
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.run import evaluate
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from aggregator.shards.markers import open_evaluation


def score_partial(status: Status, settings: Settings, execution: Execution) -> Status:
    """Scores what there is, if that was asked for and all that the attempt lacks is samples."""
    attempt = status.attempt
    if not settings.allow_partial or attempt.superseded or status.phase is Phase.COMPLETE:
        return status
    try:
        evaluation = open_evaluation(attempt.folder, attempt.files, allow_missing=True)
        plan = choose_metrics(
            evaluation.name, evaluation.named_metrics, evaluation.layout, settings, lenient=False
        )
        evaluated = evaluate(
            evaluation, plan, execution, repeats=settings.repeats, require_coverage=False
        )
        scores = evaluated.scores()
    except Exception:  # it is wrong in some other way too, and its own error stands
        return status
    samples, size = evaluated.selection.samples, evaluation.size
    committed, ranks = len(evaluation.segments), evaluation.world_size
    rows, due = len(evaluated.selection.kept), samples * (evaluation.draws or 1)
    lacks_something = committed < ranks or (size is not None and samples < size) or rows < due
    if not samples or samples > (size or samples) or not lacks_something:
        return status
    share = (
        f"{samples:,} of {size:,} samples ({samples / size:.1%})"
        if size
        else f"{samples:,} samples"
    )
    share += f" with {rows:,} of their {due:,} draws" * (rows < due)
    cause = (status.record.error or "").removesuffix(WHAT_TO_DO).rstrip()
    note = f"PARTIAL: only {share}, from {committed} of {ranks} ranks. {cause}"
    record = replace(
        status.record,
        state="partial",
        world_size=ranks,
        samples=samples,
        duplicates=len(evaluated.selection.dropped),
        coverage="unverified",
        metrics=scores.metrics,
        tables=scores.tables,
        notes={"partial": note, **scores.notes},
        error=None,
    )
    return dataclasses.replace(status, phase=Phase.PARTIAL, record=record)
