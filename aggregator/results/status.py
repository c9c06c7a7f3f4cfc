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
from writer.storage.folder import Folder

_LARGE_ROWS, _LARGE_BYTES = 10**6, 64 << 20


class Phase(Enum):
    """How far an attempt has come, whether or not a newer one has superseded it."""

    WRITING = auto()  # some rank has not committed, and still may
    ABANDONED = auto()  # never stored, so a late marker revives the attempt
    COMMITTED = auto()  # and not yet scored
    COMPLETE = auto()
    PARTIAL = auto()  # scored on request from what there is, and never stored
    FAILED = auto()


# The state of an attempt with no numbers. In any other phase it is "waiting".
_STATES: dict[Phase, State] = {Phase.ABANDONED: "abandoned", Phase.FAILED: "failed"}


@dataclass(frozen=True)
class Status:
    """An attempt's phase, and `record`: its numbers, or why it has none.

    `evaluation` is set once the markers describe a whole job. `cause` is the error that has just
    failed it. `may_pass` marks a temporary problem, which is worth a retry even if no file changes.
    """

    attempt: Attempt
    phase: Phase
    record: Published
    evaluation: Evaluation | None = None
    cause: Exception | None = None
    may_pass: bool = False
    activity: Activity = field(default_factory=Activity)
    intervals: dict[str, list[float] | None] = field(default_factory=dict)  # of an estimate

    def without_numbers(self, phase: Phase, why: str, *, may_pass: bool = False) -> Status:
        """Returns this status in another phase, with `why` in place of any numbers."""
        world_size = self.evaluation.world_size if self.evaluation else self.record.world_size
        known = {"world_size": world_size, "resume": self.record.resume}
        record = status_without_numbers(self.attempt, phase, why, **known).record
        return dataclasses.replace(self, phase=phase, record=record, may_pass=may_pass)

    def with_record(self, **fields: Any) -> Status:
        """Returns this status with some fields of its record changed."""
        return dataclasses.replace(self, record=replace(self.record, **fields))

    def read_again(self) -> Status:
        """Lists the attempt's files and reads its records again."""
        files = self.attempt.folder.list().files
        return read_status(dataclasses.replace(self.attempt, files=files))

    def result(self) -> Result:
        """Converts it to the `Result` that users see, where `superseded` is one more state."""
        attempt = self.attempt
        result = dataclasses.replace(
            result_of(self.record, attempt.folder, attempt.run),
            launch=attempt.place.launch,
            order=attempt.place.order,
            ties_for_newest=bool(attempt.tied_with),
            was_named=attempt.was_named,
            intervals=self.intervals,
        )
        if attempt.superseded:
            return dataclasses.replace(result, state="superseded")
        if lost := self._lost_shards():
            gone = f"The metrics were computed before these went missing: {some_of(lost)}."
            result = dataclasses.replace(result, notes={**result.notes, "shards": gone})
        if attempt.tied_with:
            tie = (
                f"This attempt ties with {some_of(attempt.tied_with)} for newest, so separate "
                "jobs are sharing this root. Give each job its own root."
            )
            return dataclasses.replace(result, notes={**result.notes, "attempt": tie})
        return result

    def _lost_shards(self) -> list[str]:
        """Finds the ranks' shards that a published result was made from, and that are not there."""
        evaluation, files = self.evaluation, self.attempt.files
        is_published = self.phase is Phase.COMPLETE and paths.METRICS in files
        if not (is_published and evaluation and evaluation.has_ranks) or self.record.cleaned:
            return []
        listed = {shard.file for segment in evaluation.segments for shard in segment.shards}
        return sorted(listed.difference(files))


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
    elif status.phase is Phase.WRITING and (troubles := _troubles(activity.ranks, "rank")):
        status = status.with_record(error=" ".join([*troubles, status.record.error or ""]))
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
    """Computes a result's `progress`, assuming that those who are logging share the rest."""
    rate = sum(one.rate for one in ranks if one.is_logging) / draws
    return {
        "done": done,
        "size": size,
        "samples_per_second": rate,
        "seconds_left": max(0, size - done) / rate if rate and size is not None else None,
        "live": sum(one.is_at_work for one in ranks),
        "gone": sum(one.state in ("silent", "gone") for one in ranks),
    }


def is_plainly_writing(attempt: Attempt) -> bool:
    """Checks, by reading at most one record, whether ranks are still writing."""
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


def status_without_numbers(attempt: Attempt, phase: Phase, why: str, **known: Any) -> Status:
    """Makes a status whose record has the error `why`, and the fields that are `known`."""
    name, step, attempt_id = identity_of(attempt.folder)
    state, error = _STATES.get(phase, "waiting"), without_secrets(why)
    record = Published(name=name, step=step, attempt=attempt_id, state=state, error=error, **known)
    return Status(attempt, phase, record)


def _read_unsealed(attempt: Attempt, watch: AttemptWatch, use_stamps: bool) -> Status:
    """Reads an unfinished resumable attempt. Only a newer format makes it failed."""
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
    why = _describe(totals, activity.ranks, tally.suspects)
    if tally.is_covered:
        phase = Phase.COMMITTED
        why = "Every sample is done. To seal it, run the job or `aggregator run` without --output."
    status = status_without_numbers(attempt, phase, why, progress=totals, resume=tally.key)
    return dataclasses.replace(status, activity=activity)


def _describe(totals: dict[str, Any], workers: Sequence[RankProgress], suspects: str | None) -> str:
    done, size, rate, left, live, gone = totals.values()
    share = f" of {size:,} samples ({100 * done // size}%)" if size else " samples"
    pace = ""
    if left is not None:
        pace = f", at {rate:,.3g} a second, with about {timedelta(seconds=round(left))} left"
    unknown = f", {count} not known yet" if (count := len(workers) - live - gone) else ""
    text = f"{done:,}{share} are done{pace}. Workers: {live} live, {gone} gone{unknown}."
    rerun = "Run the job again with the same resume= to do the rest." * (0 < gone == len(workers))
    return " ".join(filter(None, [text, *_troubles(workers, "worker"), suspects, rerun]))


def _troubles(ranks: Sequence[RankProgress], who: str) -> list[str]:
    """Says which ranks or workers have died, and which are alive but log nothing."""
    found: dict[str, list[int]] = {}
    shortest = min((one.idle_seconds for one in ranks if one.idle_seconds), default=0)
    idle = f"Nothing logged for {shortest:,.0f} s"
    for one in ranks:
        silent = one.state == "silent" and "No heartbeat"
        if trouble := one.reason or silent or (one.idle_seconds and idle):
            found.setdefault(trouble, []).append(one.rank)
    return [f"{why}: {who}{'s' * (len(some) > 1)} {some_of(some)}." for why, some in found.items()]


def _read_records(attempt: Attempt) -> Status:
    try:
        evaluation = open_evaluation(attempt.folder, attempt.files)
    except Unfinished as why:
        return status_without_numbers(attempt, Phase.WRITING, str(why), world_size=why.world_size)
    except EvaluationFailed as failure:
        withdrawn = isinstance(failure, Withdrawn)
        status = status_without_numbers(attempt, Phase.FAILED, str(failure), withdrawn=withdrawn)
        return dataclasses.replace(status, cause=failure)
    published = read_published(attempt.folder)
    if published and evaluation.is_source_of(published):
        status = Status(attempt, Phase.COMPLETE, without_outdated(published, evaluation))
    elif published and published.state == "failed" and not published.withdrawn:
        status = Status(attempt, Phase.FAILED, published)
    else:
        state = "Every rank has committed" if evaluation.has_ranks else "Every sample is done"
        todo = f"{state}. Run `aggregator run` or `aggregator watch` to score it."
        ranks = evaluation.world_size
        status = status_without_numbers(attempt, Phase.COMMITTED, todo, world_size=ranks)
    return dataclasses.replace(status.with_record(resume=evaluation.resume), evaluation=evaluation)
