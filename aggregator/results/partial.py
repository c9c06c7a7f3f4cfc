"""`--allow-partial`: scores the rows that are committed. It is never published as a result."""

from __future__ import annotations

import dataclasses

from aggregator.directory.liveness import WHAT_TO_DO
from aggregator.pipeline.kept_rows import Counts
from aggregator.pipeline.run import Evaluated, evaluate
from aggregator.planning.plan import Plan
from aggregator.results.scoring import rows_to_score
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.opening import open_evaluation
from aggregator.spilling.files import SpillFailed
from aggregator.spilling.memory import TooLarge
from aggregator.verdicts.named import Refused, scorers_of
from aggregator.verdicts.reporting import plan_with_verdicts
from aggregator.verdicts.so_far import judged_so_far
from aggregator.verdicts.update import make_tables, tables_due
from writer.errors import EvaluationFailed, InputError

# These are added to the attempt's own error.
_SETUP_ERRORS = Refused, SpillFailed, TooLarge


def evaluate_partial(
    status: Status,
    settings: Settings,
    execution: Execution,
    plan: Plan | None = None,
    *,
    may_call: bool = True,
) -> Evaluated | None:
    """Evaluates what is committed. Returns None unless missing samples are the only problem.

    With a `plan` of the caller's, no scorer is called. Unless it `may_call` them, the evaluation is
    `JudgedSoFar`. Raises `Refused`, `SpillFailed` or `TooLarge`.
    """
    if status.phase is Phase.COMPLETE:
        return None
    repeats = settings.repeats
    try:
        evaluation = open_evaluation(
            status.attempt.folder, status.attempt.files, allow_missing=True
        )
        scorers = [] if plan else scorers_of(evaluation.name, settings)
        if due := tables_due(evaluation, scorers):
            logged = rows_to_score(evaluation, execution, repeats, require_coverage=False)
            if not _lacks_only_samples(status, evaluation, logged.counts):
                return None
            if may_call:
                report = execution.on_progress
                evaluation = make_tables(evaluation, due, scorers, logged.selection, report)
            else:
                evaluation = judged_so_far(evaluation, scorers, logged.selection)
        try:
            plan = plan or plan_with_verdicts(evaluation, settings, lenient=False)
        except (EvaluationFailed, InputError) as error:  # such as a mistyped name
            raise Refused(str(error)) from None
        evaluated = evaluate(evaluation, plan, execution, repeats=repeats, require_coverage=False)
    except _SETUP_ERRORS:
        raise
    except Exception:  # it is wrong in some other way too, and its own error stands
        return None
    return evaluated if _lacks_only_samples(status, evaluation, evaluated.rows.counts) else None


def _lacks_only_samples(status: Status, evaluation: Evaluation, counts: Counts) -> bool:
    samples, size = counts.samples, evaluation.size
    lacks_something = (
        len(evaluation.segments) < evaluation.world_size
        or status.attempt.can_be_resumed
        or samples < (size or 0)
        or counts.kept < samples * (evaluation.draws or 1)
    )
    return lacks_something and 0 < samples <= (size or samples)


def score_partial(
    status: Status, settings: Settings, execution: Execution, *, may_call: bool = True
) -> Status:
    """Scores the committed rows, if `--allow-partial` was given and only samples are missing."""
    if not settings.allow_partial or status.attempt.superseded:
        return status
    try:
        if (evaluated := evaluate_partial(status, settings, execution, may_call=may_call)) is None:
            return status
        scores = evaluated.scores()
    except _SETUP_ERRORS as refusal:
        error = " ".join(dict.fromkeys([status.record.error or "", str(refusal)]))
        return status.with_record(error=error)
    except Exception:
        return status
    evaluation, counts = evaluated.evaluation, evaluated.rows.counts
    notes = {**scores.notes, **evaluated.plan.mistyped}
    cause = (status.record.error or "").removesuffix(WHAT_TO_DO).rstrip()
    if status.record.progress:  # its first sentence counts the samples too
        cause = cause.partition(". ")[2]
    elif not status.attempt.can_be_resumed:
        cause = f"They are not a random share, so the numbers are no estimate. {cause}"
    return dataclasses.replace(status, phase=Phase.PARTIAL, evaluation=evaluation).with_record(
        state="partial",
        world_size=evaluation.world_size,
        workers=evaluation.workers,
        redone=evaluation.redone,
        samples=counts.samples,
        duplicates=counts.dropped,
        coverage="unverified",
        metrics=scores.metrics,
        recipes=evaluated.plan.recipes(),
        tables=scores.tables,
        notes={"partial": f"{describe_partial(evaluated)} {cause}", **notes},
        error=None,
    )


def describe_partial(evaluated: Evaluated) -> str:
    """Says how much of the evaluation was scored."""
    evaluation, counts = evaluated.evaluation, evaluated.rows.counts
    samples, size = counts.samples, evaluation.size
    rows, due = counts.kept, samples * (evaluation.draws or 1)
    share = (
        f"{samples:,} of {size:,} samples ({samples / size:.1%})"
        if size
        else f"{samples:,} samples"
    )
    share += f" with {rows:,} of their {due:,} draws" * (rows < due)
    ranks = f"{len(evaluation.segments)} of {evaluation.world_size} ranks"
    return f"PARTIAL: only {share}, from {ranks if evaluation.has_ranks else 'the commits so far'}."
