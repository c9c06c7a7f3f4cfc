"""Works out what state an attempt is in. Nothing here reads a shard or writes a file."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from aggregator.directory.discovery import Attempt, find_attempts
from aggregator.directory.liveness import Activity, AttemptWatch
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.markers import Unfinished, Withdrawn
from aggregator.shards.opening import open_evaluation
from aggregator.verdicts.reporting import without_outdated
from writer.errors import EvaluationFailed, GatherlessError
from writer.format import paths
from writer.format.messages import some_of, without_secrets
from writer.format.progress import RankProgress, explain_withdrawal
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


def read_status(
    attempt: Attempt, watch: AttemptWatch | None = None, *, use_stamps: bool = False
) -> Status:
    """Reads an attempt's records. Only with a `watch` can it be found abandoned."""
    if attempt.can_be_resumed:
        glance = AttemptWatch(attempt.folder, math.inf)
        return _read_unsealed(attempt, watch or glance, use_stamps or not watch)
    status = _read_records(attempt)
    if watch is None or status.phase is Phase.COMPLETE or attempt.is_resumable:
        return status
    activity = watch.look_at_ranks(attempt, use_stamps=use_stamps)
    if status.phase is Phase.WRITING and activity.abandoned_because:
        status = status.without_numbers(Phase.ABANDONED, activity.abandoned_because)
    return dataclasses.replace(status, activity=activity)


def read_all_statuses(top: Folder, stale_after: float, *, everything: bool) -> list[Status]:
    """Reads the statuses under `top`, after watching for a while if anyone seems silent.

    Superseded attempts are left out, unless `everything` is asked for or one is `top` itself.
    """
    watches: dict[Folder, AttemptWatch] = {}

    def watched() -> list[tuple[Attempt, AttemptWatch]]:
        found = (one for one in find_attempts(top) if everything or one.is_shown)
        return [
            (one, watches.setdefault(one.folder, AttemptWatch(one.folder, stale_after)))
            for one in found
        ]

    def pause_for(attempt: Attempt, watch: AttemptWatch) -> float:
        with suppress(OSError):  # `read_status` meets the same error
            return watch.seconds_to_decide(attempt)
        return 0

    undecided = watched()
    while pauses := [(pause, pair) for pair in undecided if (pause := pause_for(*pair))]:
        time.sleep(max(pause for pause, _ in pauses))
        undecided = [pair for _, pair in pauses]
    return [read_status(*pair, use_stamps=True) for pair in watched()]


def totals_of(
    ranks: Sequence[RankProgress], done: int, size: int | None, draws: int = 1
) -> dict[str, Any]:
    """Gives a result's `progress`, as if those at work shared what is left."""
    at_work = [one for one in ranks if one.is_at_work]
    rate = sum(one.rate for one in at_work) / draws
    return {
        "done": done,
        "size": size,
        "samples_per_second": rate,
        "seconds_left": max(0, size - done) / rate if rate and size is not None else None,
        "live": len(at_work),
        "gone": sum(one.state in ("silent", "gone") for one in ranks),
    }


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


def _read_unsealed(attempt: Attempt, watch: AttemptWatch, use_stamps: bool) -> Status:
    """Reads a resumable attempt that may go on. Nothing but a newer format fails it."""
    try:
        activity, tally = watch.look_at_workers(attempt, use_stamps=use_stamps)
    except NewerFormat as failure:
        status = status_without_numbers(attempt, Phase.FAILED, str(failure))
        return dataclasses.replace(status, cause=failure)
    except (OSError, GatherlessError) as error:
        status = status_without_numbers(attempt, Phase.WRITING, f"Cannot read it just now: {error}")
        return dataclasses.replace(status, activity=Activity(may_be_writing=True))
    totals = totals_of(activity.ranks, tally.done, tally.size)
    phase = Phase.ABANDONED if watch.is_stale(activity.quiet_seconds) else Phase.WRITING
    why = _describe(totals, tally.suspects)
    if tally.is_covered:
        phase = Phase.COMMITTED
        why = "Every sample is done. To seal it, run the job or `aggregator run` without --output."
    record = _record_without_numbers(attempt, phase, why, None)
    record = replace(record, progress=totals, resume=tally.key)
    return Status(attempt, phase, record, activity=activity)


def _describe(totals: dict[str, Any], suspects: str | None) -> str:
    done, size, rate, left, live, gone = totals.values()
    share = f" of {size:,} samples ({100 * done // size}%)" if size else " samples"
    pace = ""
    if left is not None:
        pace = f", at {rate:,.3g} a second, with about {timedelta(seconds=round(left))} left"
    text = f"{done:,}{share} are done{pace}. Workers: {live} live, {gone} gone."
    rerun = "Run the job again with the same resume= to do the rest." * bool(gone and not live)
    return " ".join(filter(None, [text, suspects, rerun]))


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
        return Status(
            attempt, Phase.FAILED, replace(published, resume=evaluation.resume), evaluation
        )
    state = "Every rank has committed" if evaluation.has_ranks else "Every sample is done"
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
