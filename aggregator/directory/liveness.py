"""Follows an unfinished attempt: who is at work on it, and how long the others have been silent.

A rank's progress record is its heartbeat. No two hosts' clocks are compared unchecked: a rank or
worker is silent only once we have ourselves watched its heartbeat stand still.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aggregator.directory.discovery import Attempt
from aggregator.directory.tally import Tally, count_commits
from writer.format import paths
from writer.format.messages import name_ranks
from writer.format.progress import RankProgress, RankState, read_progress
from writer.format.records import AttemptRecord, Marker, Progress, Start, read_if_valid
from writer.format.resumable.records import Heartbeat
from writer.format.resumable.workers import Sighting, WorkerWatch, beat_seconds, gone_after
from writer.storage.folder import Folder

STALE_AFTER_SECONDS = 900.0
CONFIRM_SECONDS = 5.0
_SILENT_AFTER_SECONDS = 5.0  # a rank reports every 2 s
_SAMPLED_RANKS = 4
_RECORDS_A_SECOND = 16
# NFS may hide a commit for a minute after the last heartbeat.
_LATE_SECONDS = 120.0
WHAT_TO_DO = "Run the evaluation again, or score what there is with --allow-partial."


Clock = Callable[[], float]


@dataclass(frozen=True)
class Activity:
    """What an attempt's workers or unfinished ranks are doing.

    `may_be_writing` says that one of them has started, and that something has changed of late.
    `quiet_seconds` is the longest silence of a rank, or else how long nothing has changed.
    """

    ranks: Sequence[RankProgress] = ()
    may_be_writing: bool = False
    abandoned_because: str | None = None
    committed: Sequence[RankProgress] = ()
    quiet_seconds: float = 0.0


class AttemptWatch:
    """Watches the heartbeats of one attempt. Its methods raise `OSError`.

    A command that cannot watch for long passes `use_stamps`, to trust each heartbeat's own time.
    """

    def __init__(self, attempt: Folder, stale_after: float, clock: Clock = time.monotonic) -> None:
        self.stale_after, self._clock, self._began = stale_after, clock, clock()
        self._silent_after = min(stale_after, _SILENT_AFTER_SECONDS)
        self._beats = WorkerWatch(attempt, clock)
        self._leases = WorkerWatch(attempt, clock, folder=paths.LEASES)
        self._sampled: dict[int, float] = {}
        self._sampled_up_to = -1
        self.tally: Tally | None = None
        self._counted_at, self._were_all_gone = -math.inf, False

    def seconds_to_decide(self, attempt: Attempt) -> float:
        """Reads the heartbeats, and says when to read them again. It is 0 if nobody is in doubt."""
        seen, now = self._see(attempt), self._clock()
        if not attempt.is_resumable:  # a rank with a recent stamp needs no second look
            old = (one.since for one in seen if one.age >= self._silent_after)
            return max(0, max(old, default=-math.inf) + CONFIRM_SECONDS - now)
        beats = [one.heartbeat for one in seen if one.state == "unknown"]
        is_in_time = beats and now - self._began <= 2 * max(map(gone_after, beats)) + 1
        return min(map(beat_seconds, beats)) / 4 if is_in_time else 0

    def was_written_lately(self, attempt: Attempt) -> bool:
        """Guesses from the writers' own clocks whether an unfinished attempt is still going."""
        stamps = (one.heartbeat.written_at for one in self._see(attempt) if one.heartbeat)
        return time.time() - max(stamps, default=0) < self.stale_after

    def sample(self, attempt: Attempt) -> dict[int, float] | None:
        """Reads a few open ranks' stamps. Returns None if it takes a full look to tell more.

        A rank that stands still stays in the sample, and one that has moved gives way.
        """
        started, committed = (paths.ranks_with(k, attempt.files) for k in ("start", "marker"))
        ranks = set(started).difference(committed)
        still = [rank for rank in self._sampled if rank in ranks]
        others = sorted(ranks.difference(still), key=lambda r: (r <= self._sampled_up_to, r))
        added = others[: _SAMPLED_RANKS - len(still)]
        self._sampled_up_to = added[-1] if added else self._sampled_up_to
        read = {rank: _last_heard(attempt.folder, rank) for rank in still + added}
        stamps = {rank: stamp for rank, stamp in read.items() if stamp is not None}
        self._sampled = {r: at for r, at in stamps.items() if self._sampled.get(r, at) == at}
        silences = [self._silence(self._note(rank, at), False) for rank, at in stamps.items()]
        return stamps if silences and max(silences) < self.stale_after else None

    def look_at_ranks(self, attempt: Attempt, *, use_stamps: bool) -> Activity:
        ranks = _all_ranks(attempt.folder, attempt.files)
        committed = [rank for rank in ranks if rank.state == "committed"]
        if not (seen := self._see_ranks(attempt, ranks)):
            return Activity(committed=committed)
        silences = {rank: self._silence(one, use_stamps) for rank, one in seen.items()}
        quiet = min(silences.values())
        has_failed = any(rank.state == "aborted" for rank in ranks)

        def as_seen(rank: RankProgress) -> RankProgress:
            if rank.state != "running":
                return rank
            ended = replace(rank, idle_seconds=None)
            if (silence := silences[rank.rank]) >= self._silent_after:
                state: RankState = "stopped" if has_failed else "silent"
                return replace(ended, state=state, silent_seconds=round(silence, 1))
            is_old = self._age(seen[rank.rank]) >= _SILENT_AFTER_SECONDS
            return replace(ended, state="unknown") if is_old else rank

        unfinished = [as_seen(rank) for rank in ranks if rank.state != "committed"]
        some_started = any(rank.state == "running" for rank in ranks)
        return Activity(
            unfinished,
            some_started and not self.is_stale(quiet),
            self._explain(attempt, unfinished, quiet),
            committed,
            max([quiet, *(rank.silent_seconds or 0 for rank in unfinished)]),
        )

    def look_at_workers(self, attempt: Attempt, *, use_stamps: bool) -> tuple[Activity, Tally]:
        """Also raises `EvaluationFailed`."""
        seen = self._see_workers(attempt)
        are_all_gone = all(one.state == "gone" for one in seen.values())
        if self.tally is None or self._is_count_due(self.tally, seen, are_all_gone):
            began = self._clock()
            self.tally = count_commits(attempt, seen)
            self._counted_at, self._were_all_gone = began, are_all_gone
        beats = [(name, one, one.heartbeat) for name, one in seen.items() if one.heartbeat]
        beats.sort(key=lambda found: found[2].written_at - found[2].elapsed_seconds)
        workers: list[RankProgress] = []
        for name, one, beat in (found for found in beats if not found[0].startswith(".")):
            is_old = self._age(one) > gone_after(beat)
            worker = RankProgress(
                len(workers), "live", beat.host, beat.samples, beat.elapsed_seconds
            )
            if one.state == "gone" or (is_old and use_stamps):
                # A killed worker's last heartbeat may be older than its last commit.
                rows = max(beat.samples, self.tally.by_worker[name])
                worker = replace(worker, state="gone", rows=rows, reason=_why_gone(beat))
            elif is_old:
                worker = replace(worker, state="unknown")
            else:
                worker = replace(worker, idle_seconds=beat.idle_seconds)
            workers.append(replace(worker, written_at=beat.written_at))
        silences = (self._clock() - one.since + one.age * use_stamps for one in seen.values())
        quiet = min(silences, default=0) * are_all_gone
        is_live = any(one.may_be_at_work for one in workers)
        return Activity(workers, is_live, quiet_seconds=quiet), self.tally

    def is_stale(self, quiet_seconds: float) -> bool:
        return quiet_seconds > 0 and quiet_seconds >= self.stale_after

    def _is_count_due(self, last: Tally, seen: dict[str, Sighting], are_all_gone: bool) -> bool:
        """Commits come only with heartbeats. The more records there are, the rarer the counts."""
        moved_at = max((one.since for one in seen.values()), default=self._began)
        if are_all_gone and (moved_at > self._counted_at or not self._were_all_gone):
            return True
        has_waited = self._clock() - self._counted_at >= last.records // _RECORDS_A_SECOND
        return has_waited and self._counted_at < moved_at + _LATE_SECONDS

    def _see(self, attempt: Attempt) -> list[Sighting]:
        if attempt.is_resumable:
            return [*self._see_workers(attempt).values()] if attempt.can_be_resumed else []
        return [*self._see_ranks(attempt, _all_ranks(attempt.folder, attempt.files)).values()]

    def _see_workers(self, attempt: Attempt) -> dict[str, Sighting]:
        """Until a worker has a heartbeat, the opening and any copy for `reuse=` stand for one."""
        if seen := self._beats.look():
            return seen
        early = [*self._see_opening(attempt).values(), *self._leases.look().values()]
        return {f".{number}": one for number, one in enumerate(early)}

    def _see_ranks(self, attempt: Attempt, ranks: Sequence[RankProgress]) -> dict[int, Sighting]:
        if ranks and all(rank.state == "committed" for rank in ranks):
            return {}
        if started := [rank for rank in ranks if rank.state != "not started"]:
            return {rank.rank: self._note(rank.rank, rank.written_at) for rank in started}
        # What we cannot read may well be alive.
        is_unreadable = paths.is_attempt(set(attempt.files) - {paths.ATTEMPT})
        return {} if is_unreadable else self._see_opening(attempt)

    def _see_opening(self, attempt: Attempt) -> dict[int, Sighting]:
        opened = read_if_valid(attempt.folder, paths.ATTEMPT, AttemptRecord)
        return {-1: self._note(-1, opened.written_at)} if opened else {}

    def _note(self, rank: int, stamp: float) -> Sighting:
        return self._beats.note(f"rank {rank}", Heartbeat(host="", team="", written_at=stamp))

    def _age(self, one: Sighting) -> float:
        """How old a heartbeat is by its own stamp. It is 0 once we have seen it move."""
        return one.age and one.age + self._clock() - one.since

    def _silence(self, rank: Sighting, use_stamps: bool) -> float:
        watched = self._clock() - rank.since
        return watched + rank.age * use_stamps if watched >= CONFIRM_SECONDS else 0

    def _explain(
        self, attempt: Attempt, unfinished: Sequence[RankProgress], quiet: float
    ) -> str | None:
        if dead := [rank for rank in unfinished if self.is_stale(rank.silent_seconds or 0)]:
            first, others = dead[0], [rank.rank for rank in dead[1:]]
            also = f" So has {name_ranks(others)}." if others else ""
            return (
                f"Rank {first.rank} on {first.host} has been silent for "
                f"{first.silent_seconds:,.0f} s, after {first.rows:,} rows.{also} {WHAT_TO_DO}"
            )
        absent = [rank.rank for rank in unfinished if rank.state == "not started"]
        if self.is_stale(quiet) and (absent or not unfinished):
            who = name_ranks(absent) if absent else "any rank"
            still = f"nothing has changed for {quiet:,.0f} s"
            progress = read_progress(attempt.folder, attempt.files)
            split = progress.explain_split(attempt.folder)
            fix = split or f"{progress.explain_absence()} {WHAT_TO_DO}"
            return f"There is no trace of {who}, and {still}. {fix}"
        return None


def _why_gone(last: Heartbeat) -> str | None:
    """Says how a worker ended, unless it closed its Writer with nothing amiss."""
    if last.state == "open":
        return "Killed or cut off"
    return "Ended by an exception" if last.raised else None


def _all_ranks(attempt: Folder, files: Sequence[str]) -> list[RankProgress]:
    """The unfinished ranks, then those that have committed."""
    ranks = read_progress(attempt, files).unfinished
    for rank in paths.ranks_with("marker", files):
        if marker := read_if_valid(attempt, paths.record_file(rank, "marker"), Marker):
            rows, seconds = sum(one.rows for one in marker.shards), marker.seconds.get("wall", 0)
            ranks.append(
                RankProgress(
                    rank, "committed", marker.host, rows, seconds, written_at=marker.written_at
                )
            )
    return ranks


def _last_heard(attempt: Folder, rank: int) -> float | None:
    """Reads when an open rank last reported, by its own clock."""
    record = read_if_valid(attempt, paths.record_file(rank, "progress"), Progress)
    found = record or read_if_valid(attempt, paths.record_file(rank, "start"), Start)
    return found.written_at if found else None
