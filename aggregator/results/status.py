"""Works out what state an attempt is in. Nothing here reads a shard or writes a file."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from aggregator.directory import liveness
from aggregator.directory.discovery import Attempt, find_attempts
from aggregator.directory.liveness import Activity, SilenceTimer
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.markers import Unfinished, Withdrawn
from aggregator.shards.opening import open_evaluation
from aggregator.verdicts.reporting import without_outdated
from writer.errors import EvaluationFailed, GatherlessError
from writer.format import paths
from writer.format.messages import some_of, without_secrets
from writer.format.progress import all_ranks, explain_withdrawal
from writer.format.records import Marker, NewerFormat, Start, read_if_valid
from writer.format.result import Published, Result, State, identity_of, read_published, result_of
from writer.format.resumable.records import Seal
from writer.format.storage import Folder

_LARGE_ROWS, _LARGE_BYTES = 10**6, 64 << 20


class Phase(Enum):
    """How far an attempt has come, whether or not a newer one has superseded it."""

    WRITING = auto()  # some rank has not committed, and still may
    ABANDONED = auto()  # never stored, so a late marker revives the attempt
    COMMITTED = auto()  # and not yet scored
    COMPLETE = auto()
    PARTIAL = auto()  # scored on request from what there is, and never stored
    FAILED = auto()


_STATES: dict[Phase, State] = {
    Phase.WRITING: "waiting",
    Phase.ABANDONED: "abandoned",
    Phase.COMMITTED: "waiting",
    Phase.COMPLETE: "complete",
    Phase.PARTIAL: "partial",
    Phase.FAILED: "failed",
}


@dataclass(frozen=True)
class Status:
    """An attempt's phase, and `record`: its numbers, or why it has none.

    `evaluation` is there once the markers describe a whole job. `cause` is what failed it just now.
    `may_pass` says that its outcome may change although no file does.
    """

    attempt: Attempt
    phase: Phase
    record: Published
    evaluation: Evaluation | None = None
    cause: Exception | None = None
    may_pass: bool = False
    activity: Activity = field(default_factory=Activity)

    def without_numbers(self, phase: Phase, why: str, *, may_pass: bool = False) -> Status:
        """Returns this status in another phase, with `why` in place of any numbers."""
        world_size = self.evaluation.world_size if self.evaluation else self.record.world_size
        record = _record_without_numbers(self.attempt, phase, why, world_size)
        record = replace(record, resume=self.record.resume)
        return dataclasses.replace(self, phase=phase, record=record, may_pass=may_pass)

    def result(self) -> Result:
        """Describes the attempt to users, for whom being superseded is a state too."""
        attempt = self.attempt
        result = dataclasses.replace(
            result_of(self.record, attempt.folder, attempt.run),
            launch=attempt.place.launch,
            order=attempt.place.order,
            ties_for_newest=bool(attempt.tied_with),
            was_named=attempt.was_named,
        )
        if attempt.superseded:
            return dataclasses.replace(result, state="superseded")
        if attempt.tied_with:
            tie = (
                f"This attempt ties with {some_of(attempt.tied_with)} for newest, so separate "
                "jobs are sharing this root. Give each job its own root."
            )
            return dataclasses.replace(result, notes={**result.notes, "attempt": tie})
        return result


def read_status(attempt: Attempt, timer: SilenceTimer | None = None) -> Status:
    """Reads an attempt's records. Only with a `timer` can it be found abandoned."""
    if attempt.can_be_resumed:
        return _read_unsealed(attempt, timer)
    status = _read_records(attempt)
    if timer:
        timer.workers = None  # its ids take memory
    if timer is None or status.phase is Phase.COMPLETE or attempt.is_resumable:
        return status
    activity = timer.observe(attempt)
    if status.phase is Phase.WRITING and activity.abandoned_because:
        status = status.without_numbers(Phase.ABANDONED, activity.abandoned_because)
    return dataclasses.replace(status, activity=activity)


def read_all_statuses(top: Folder, stale_after: float, *, everything: bool) -> list[Status]:
    """Reads the statuses under `top`, after watching for a few seconds if a rank seems silent.

    Superseded attempts are left out, unless `everything` is asked for or one is `top` itself.
    """
    timers = defaultdict[Folder, SilenceTimer](lambda: SilenceTimer(stale_after, use_stamps=True))

    def attempts() -> list[Attempt]:
        found = find_attempts(top)
        return [one for one in found if everything or one.is_shown]

    for attempt in (undecided := attempts()):
        if not attempt.is_resumable:
            timers[attempt.folder].observe(attempt)
    began = time.monotonic()
    # A live worker's heartbeat moves within a second, and a gone one's takes a few to be sure of.
    undecided = [attempt for attempt in undecided if attempt.can_be_resumed]
    while undecided and time.monotonic() - began < 2 * liveness.CONFIRM_SECONDS + 1:
        undecided = [one for one in undecided if _has_undecided_workers(one, timers[one.folder])]
        time.sleep(0.25 * bool(undecided))
    if any(timer.needs_confirming for timer in timers.values()):
        time.sleep(max(0, liveness.CONFIRM_SECONDS - (time.monotonic() - began)))
    return [read_status(attempt, timers[attempt.folder]) for attempt in attempts()]


def _has_undecided_workers(attempt: Attempt, timer: SilenceTimer) -> bool:
    _read_unsealed(attempt, timer)
    return timer.workers is not None and timer.workers.has_undecided


def is_plainly_writing(attempt: Attempt) -> bool:
    """Tells from one record, however many ranks there are, that `read_status` can wait."""
    files = attempt.files
    if attempt.is_resumable:
        return attempt.can_be_resumed
    if paths.ranks_with("abort", files) or explain_withdrawal(files):
        return False
    committed = paths.ranks_with("marker", files)
    if not committed:
        return True
    first = read_if_valid(attempt.folder, paths.record_file(committed[0], "marker"), Start)
    some_still_open = not set(committed) >= set(paths.ranks_with("start", files))
    return first is not None and len(committed) < first.world_size and some_still_open


def was_written_lately(attempt: Attempt, seconds: float) -> bool:
    """Guesses from the writers' own clocks whether an unfinished attempt is still going."""
    if attempt.is_resumable:
        return read_status(attempt).activity.may_be_writing
    ranks = all_ranks(attempt.folder, attempt.files)
    return any(
        one.state != "not started" and time.time() - one.written_at < seconds for one in ranks
    )


def is_large(attempt: Attempt) -> bool:
    """Estimates, from one marker, whether scoring the attempt takes much time or memory."""
    if seal := attempt.is_resumable and read_if_valid(attempt.folder, paths.SEAL, Seal):
        nbytes = sum(shard.memory_bytes for worker in seal.workers for shard in worker.shards)
        return seal.terms.size > _LARGE_ROWS or nbytes > _LARGE_BYTES
    ranks = paths.ranks_with("marker", attempt.files)
    first = ranks and read_if_valid(attempt.folder, paths.record_file(ranks[0], "marker"), Marker)
    if not first:
        return False
    rows = max(first.size or 0, len(ranks) * sum(shard.rows for shard in first.shards))
    nbytes = len(ranks) * sum(shard.memory_bytes for shard in first.shards)
    return rows > _LARGE_ROWS or nbytes > _LARGE_BYTES


def status_without_numbers(
    attempt: Attempt, phase: Phase, why: str, world_size: int | None = None
) -> Status:
    return Status(attempt, phase, _record_without_numbers(attempt, phase, why, world_size))


def _read_unsealed(attempt: Attempt, timer: SilenceTimer | None) -> Status:
    """Reads a resumable attempt that may go on. Nothing but a newer format fails it."""
    try:
        advance = (timer or SilenceTimer(math.inf, use_stamps=True)).observe_workers(attempt)
    except NewerFormat as failure:
        status = status_without_numbers(attempt, Phase.FAILED, str(failure))
        return dataclasses.replace(status, cause=failure)
    except (OSError, GatherlessError) as error:
        status = status_without_numbers(attempt, Phase.WRITING, f"Cannot read it just now: {error}")
        return dataclasses.replace(status, activity=Activity(may_be_writing=True))
    phase, why = Phase.WRITING, advance.describe()
    if advance.is_covered:
        phase = Phase.COMMITTED
        why = "Every sample is done. To seal it, run the job or `aggregator run` without --output."
    elif timer and advance.quiet_seconds and advance.quiet_seconds >= timer.stale_after:
        phase = Phase.ABANDONED
    status = status_without_numbers(attempt, phase, why)
    return dataclasses.replace(
        status,
        record=replace(status.record, progress=advance.to_dict(), resume=advance.key),
        activity=Activity(
            advance.workers, may_be_writing=bool(advance.live), quiet_seconds=advance.quiet_seconds
        ),
    )


def _read_records(attempt: Attempt) -> Status:
    try:
        evaluation = open_evaluation(attempt.folder, attempt.files)
    except Unfinished as unfinished:
        return status_without_numbers(
            attempt, Phase.WRITING, str(unfinished), unfinished.world_size
        )
    except EvaluationFailed as failure:
        status = status_without_numbers(attempt, Phase.FAILED, str(failure))
        record = replace(status.record, withdrawn=isinstance(failure, Withdrawn))
        return dataclasses.replace(status, record=record, cause=failure)
    published = read_published(attempt.folder)
    if published and evaluation.is_source_of(published):
        record = replace(without_outdated(published, evaluation), resume=evaluation.resume)
        return Status(attempt, Phase.COMPLETE, record, evaluation)
    if published and published.state == "failed" and not published.withdrawn:
        return Status(attempt, Phase.FAILED, published, evaluation)
    state = "Every sample is done" if evaluation.seal else "Every rank has committed"
    why = f"{state}. Run `aggregator run` or `aggregator watch` to score it."
    record = _record_without_numbers(attempt, Phase.COMMITTED, why, evaluation.world_size)
    return Status(attempt, Phase.COMMITTED, replace(record, resume=evaluation.resume), evaluation)


def _record_without_numbers(
    attempt: Attempt, phase: Phase, why: str, world_size: int | None
) -> Published:
    name, step, attempt_id = identity_of(attempt.folder)
    state = _STATES[phase]
    return Published(
        name=name,
        step=step,
        attempt=attempt_id,
        state=state,
        world_size=world_size,
        error=without_secrets(why),
    )
