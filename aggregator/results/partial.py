"""`--allow-partial`: scores the rows that are committed. It is never published as a result."""

from __future__ import annotations

import dataclasses
from functools import partial

from msgspec.structs import replace

from aggregator.directory.liveness import WHAT_TO_DO
from aggregator.pipeline.run import Evaluated, evaluate
from aggregator.planning.plan import Plan
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from aggregator.shards.opening import open_evaluation
from aggregator.verdicts.named import Refused, scorers_of
from aggregator.verdicts.reporting import plan_with_verdicts
from aggregator.verdicts.update import make_tables, tables_due


def evaluate_partial(
    status: Status, settings: Settings, execution: Execution, plan: Plan | None = None
) -> Evaluated | None:
    """Evaluates what is committed. Returns None unless all that the attempt lacks is samples.

    With a `plan` of the caller's, no scorer is called. Otherwise it may raise `Refused`.
    """
    if status.phase is Phase.COMPLETE:
        return None
    run = partial(evaluate, execution=execution, repeats=settings.repeats, require_coverage=False)
    try:
        evaluation = open_evaluation(
            status.attempt.folder, status.attempt.files, allow_missing=True
        )
        scorers = [] if plan else scorers_of(evaluation, settings, is_new=False)
        if due := tables_due(evaluation, scorers):
            logged = run(evaluation.with_scored(()), Plan())
            if not _lacks_only_samples(status, logged):
                return None
            report = execution.on_progress
            evaluation = make_tables(evaluation, due, scorers, logged.selection, report)
        evaluated = run(evaluation, plan or plan_with_verdicts(evaluation, settings, lenient=False))
    except Refused:
        raise
    except Exception:  # it is wrong in some other way too, and its own error stands
        return None
    return evaluated if _lacks_only_samples(status, evaluated) else None


def _lacks_only_samples(status: Status, evaluated: Evaluated) -> bool:
    evaluation = evaluated.evaluation
    samples, size = evaluated.selection.samples, evaluation.size
    lacks_something = (
        len(evaluation.segments) < evaluation.world_size
        or status.attempt.can_be_resumed
        or samples < (size or 0)
        or len(evaluated.selection.kept) < samples * (evaluation.draws or 1)
    )
    return lacks_something and 0 < samples <= (size or samples)


def score_partial(status: Status, settings: Settings, execution: Execution) -> Status:
    """Scores what there is, if that was asked for and all that the attempt lacks is samples."""
    if not settings.allow_partial or status.attempt.superseded:
        return status
    try:
        if (evaluated := evaluate_partial(status, settings, execution)) is None:
            return status
        scores = evaluated.scores()
    except Refused as refusal:
        error = " ".join(dict.fromkeys([status.record.error or "", str(refusal)]))
        return dataclasses.replace(status, record=replace(status.record, error=error))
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
