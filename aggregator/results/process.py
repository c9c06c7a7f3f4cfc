"""Brings one attempt's result up to date: decides what is due, computes it and publishes it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from contextlib import ExitStack

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import Clock
from aggregator.pipeline.run import evaluate
from aggregator.pipeline.summarise import ShardSummary, SummaryKey
from aggregator.planning.plan import Plan
from aggregator.results.due import Work, work_due
from aggregator.results.publish import Replaced, announced, publish, publish_failure, publish_order
from aggregator.results.record import (
    score_as_record,
    with_mistyped,
    with_removed_samples,
    without_mistyped,
)
from aggregator.results.scoring import with_verdicts
from aggregator.results.status import Phase, Status, read_status, status_without_numbers
from aggregator.settings import IN_THREADS, Execution, Settings
from aggregator.shards.markers import Withdrawn
from aggregator.shards.shard_file import TransientFailure
from writer.errors import EvaluationFailed, InputError
from writer.format import paths
from writer.format.messages import without_secrets
from writer.format.progress import explain_withdrawal
from writer.format.records import NewerFormat
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.seal import seal
from writer.format.resumable.terms import terms_of
from writer.storage.buckets.limits import StoreUnavailable, is_outage

# NFS caches a listing, or a file's absence, for up to 60 s.
SHARD_GRACE_SECONDS = 120.0


class GracePeriod:
    """Times how long one attempt has lacked a file that its markers list."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._since: float | None = None

    def start(self) -> None:
        """Starts the period, unless it has been started."""
        self._since = self._clock() if self._since is None else self._since

    def reset(self) -> None:
        self._since = None

    @property
    def is_running(self) -> bool:
        return self._since is not None and self._clock() - self._since < SHARD_GRACE_SECONDS


def process_attempt(
    attempt: Attempt,
    settings: Settings,
    execution: Execution = IN_THREADS,
    *,
    grace: GracePeriod | None = None,
    ready: Mapping[SummaryKey, ShardSummary] | None = None,
) -> Status:
    """Computes and publishes whatever is due. A bad attempt gives a failed status, never an error.

    While `grace` runs, a missing shard counts as late, and is no failure.
    """
    status = status_without_numbers(attempt, Phase.WRITING, "")
    try:
        status = read_status(attempt)
        if status.phase is Phase.COMMITTED and attempt.can_be_resumed:
            status = _seal(status)
        if status.evaluation:
            status = with_verdicts(status, settings, execution)
        if paths.PREDICTIONS in attempt.files and paths.PREDICTIONS not in status.attempt.files:
            settings = dataclasses.replace(settings, predictions=True)  # it lacked new verdicts
        if status.evaluation:
            status = _update(status, settings, execution, ready)
    except Exception as error:
        return _fail(status, error, grace)
    if status.cause:
        return _fail(status, status.cause, grace)
    if grace and status.phase is Phase.COMPLETE:
        grace.reset()
    return status


def _seal(status: Status) -> Status:
    """Seals an attempt whose last worker was killed before it could, or says why it cannot."""
    ledger = Ledger(status.attempt.folder)
    why = "Some committed shards are missing. Run the job again with the same resume= to redo them."
    try:
        ledger.refresh()
        if terms := terms_of(ledger):
            seal(ledger, terms)
    except OSError as error:
        why = f"Sealing failed: {error}. {status.record.error}"
    now = status.read_again()
    if now.phase is Phase.COMMITTED and now.attempt.can_be_resumed:
        return now.with_record(error=without_secrets(why))
    return now


def _update(
    status: Status,
    settings: Settings,
    execution: Execution,
    ready: Mapping[SummaryKey, ShardSummary] | None,
) -> Status:
    evaluation = status.evaluation
    before = status.record if status.phase is Phase.COMPLETE else None
    assert evaluation is not None
    work = work_due(evaluation, before, status.attempt.files, settings)
    has_objects = bool(settings.job_objects)
    # The job waits to hear that its objects were applied, even if they add no metric.
    is_awaited = has_objects and before and before.left_to_job
    if work is None and is_awaited:
        work = Work(Plan(), predictions=False, repeats="first")
    if work is None:
        return status
    asked = work.plan
    if any(one.failure for one in evaluation.scored):  # the column may be that scorer's
        asked = dataclasses.replace(asked, mistyped={})
    plan = without_mistyped(asked)
    if before and (before.cleaned or not (plan.keys or work.predictions or is_awaited)):
        too_late = [
            key
            for key in plan.keys
            if settings.metrics and (key not in before.recipes or not settings.recompute)
        ]
        if settings.config.was_given and before.named and not too_late:
            before = publish_order(evaluation, before, [*plan.named])
        record = with_removed_samples(before, too_late)
        return dataclasses.replace(status, record=with_mistyped(record, asked))
    with ExitStack() as stack:
        with announced(evaluation):
            evaluated = evaluate(evaluation, plan, execution, repeats=work.repeats, ready=ready)
            stack.callback(evaluated.rows.tasks.close)
            record = score_as_record(evaluated)
        kept = evaluated.rows.without_columns() if work.predictions else None
        del evaluated  # the statistics are no longer needed, and can be large
        record = publish(evaluation, record, kept, execution.on_progress, has_objects)
    if explain_withdrawal(evaluation.folder.list().files):  # while it was being scored
        return status.read_again()
    return dataclasses.replace(status, phase=Phase.COMPLETE, record=with_mistyped(record, asked))


def _fail(status: Status, error: Exception, grace: GracePeriod | None) -> Status:
    if is_outage(error):
        why = f"Cannot be scored just now: {error}"
        return status.without_numbers(Phase.COMMITTED, why, may_pass=True)
    if isinstance(error, StoreUnavailable) or isinstance(error.__cause__, StoreUnavailable):
        why = f"The store refused: {error}. If it may only be read, use --output."
        return status.without_numbers(Phase.FAILED, why, may_pass=True)
    if isinstance(error, Replaced) or (
        status.evaluation and not status.evaluation.is_still_stored()
    ):
        why = "Its files were deleted or replaced while it was being scored. Aggregate again."
        return status.without_numbers(Phase.COMMITTED, why, may_pass=True)
    if grace and isinstance(error, TransientFailure):
        grace.start()
        if grace.is_running:
            return status.without_numbers(Phase.COMMITTED, str(error), may_pass=True)
    if isinstance(error, OSError):
        fix = "Check the space and permissions, or use --output."
        why = f"Cannot publish the result: {error}. {fix}"
        return status.without_numbers(Phase.FAILED, why, may_pass=True)
    why = str(error)
    if not isinstance(error, EvaluationFailed | InputError):
        why = f"Unexpected {type(error).__name__}: {error}. The shards are untouched."
    failed = status if isinstance(error, Withdrawn) else status.without_numbers(Phase.FAILED, why)
    if not isinstance(error, NewerFormat):  # a newer aggregator may yet score it
        publish_failure(status.attempt.folder, failed.record)
    return failed
