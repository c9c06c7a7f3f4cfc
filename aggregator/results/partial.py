"""`--allow-partial`: scores the rows that are committed. It is never published as a result."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from aggregator.directory.liveness import WHAT_TO_DO
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.run import Evaluated, evaluate
from aggregator.planning.plan import Plan
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from aggregator.shards.opening import open_evaluation


def evaluate_partial(
    status: Status, settings: Settings, execution: Execution, plan: Plan | None = None
) -> Evaluated | None:
    """Evaluates what is committed. Returns None unless all that the attempt lacks is samples."""
    if status.phase is Phase.COMPLETE:
        return None
    try:
        evaluation = open_evaluation(
            status.attempt.folder, status.attempt.files, allow_missing=True
        )
        plan = plan or choose_metrics(
            evaluation.name, evaluation.named_metrics, evaluation.layout, settings, lenient=False
        )
        evaluated = evaluate(
            evaluation, plan, execution, repeats=settings.repeats, require_coverage=False
        )
    except Exception:  # it is wrong in some other way too, and its own error stands
        return None
    samples, size = evaluated.selection.samples, evaluation.size
    lacks_something = (
        len(evaluation.segments) < evaluation.world_size
        or status.attempt.can_be_resumed
        or samples < (size or 0)
        or len(evaluated.selection.kept) < samples * (evaluation.draws or 1)
    )
    return evaluated if lacks_something and 0 < samples <= (size or samples) else None


def score_partial(status: Status, settings: Settings, execution: Execution) -> Status:
    """Scores what there is, if that was asked for and all that the attempt lacks is samples."""
    if not settings.allow_partial or status.attempt.superseded:
        return status
    if (evaluated := evaluate_partial(status, settings, execution)) is None:
        return status
    try:
        scores = evaluated.scores()
    except Exception:
        return status
    evaluation, selection = evaluated.evaluation, evaluated.selection
    cause = (status.record.error or "").removesuffix(WHAT_TO_DO).rstrip()
    record = replace(
        status.record,
        state="partial",
        world_size=evaluation.world_size,
        workers=evaluation.seal.took_part if evaluation.seal else None,
        redone=evaluation.seal.redone if evaluation.seal else None,
        samples=selection.samples,
        duplicates=len(selection.dropped),
        coverage="unverified",
        metrics=scores.metrics,
        tables=scores.tables,
        notes={"partial": f"{describe_partial(evaluated)} {cause}", **scores.notes},
        error=None,
    )
    return dataclasses.replace(status, phase=Phase.PARTIAL, record=record)


def describe_partial(evaluated: Evaluated) -> str:
    evaluation, samples, size = (
        evaluated.evaluation,
        evaluated.selection.samples,
        evaluated.evaluation.size,
    )
    rows, due = len(evaluated.selection.kept), samples * (evaluation.draws or 1)
    share = (
        f"{samples:,} of {size:,} samples ({samples / size:.1%})"
        if size
        else f"{samples:,} samples"
    )
    share += f" with {rows:,} of their {due:,} draws" * (rows < due)
    if evaluation.seal:
        return f"PARTIAL: only {share}, which are not a random share."
    return (
        f"PARTIAL: only {share}, from {len(evaluation.segments)} of {evaluation.world_size} ranks."
    )
