"""Tells a slow rank from a silent one. A live rank rewrites its progress record every 2 s.

No two hosts' clocks are compared unchecked: a rank is silent only once we have ourselves watched
its record stand still.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aggregator.directory.discovery import Attempt
from aggregator.directory.workers import Advance, WorkerFollower
from writer.format import paths
from writer.format.messages import name_ranks
from writer.format.progress import RankProgress, all_ranks, last_heard, read_progress
from writer.format.records import AttemptRecord, read_if_valid

STALE_AFTER_SECONDS = 900.0
CONFIRM_SECONDS = 5.0
_SILENT_AFTER_SECONDS = 30.0
_SAMPLED_RANKS = 4
WHAT_TO_DO = "Run the evaluation again, or score what there is with --allow-partial."


Clock = Callable[[], float]


@dataclass(frozen=True)
class Activity:
    """What an attempt's unfinished ranks are doing.

    `may_be_writing` says that one of them has started, and that something has changed of late.
    `quiet_seconds` is the longest silence of a rank, or else how long nothing has changed.
    """

    ranks: Sequence[RankProgress] = ()
    may_be_writing: bool = False
    abandoned_because: str | None = None
    committed: Sequence[RankProgress] = ()
    quiet_seconds: float = 0.0


@dataclass(frozen=True)
class _Sighting:
    stamp: float
    at: float
    age_then: float


class SilenceTimer:
    """Times how long each rank of one attempt has left its record unchanged.

    Commands that cannot watch for long `use_stamps`, for a record's age at first sight.
    """

    def __init__(
        self, stale_after: float, *, use_stamps: bool = False, clock: Clock = time.monotonic
    ) -> None:
        self.stale_after, self._use_stamps, self._clock = stale_after, use_stamps, clock
        self._silent_after = min(stale_after, _SILENT_AFTER_SECONDS)
        self._seen: dict[int, _Sighting] = {}
        self._still: list[int] = []
        self._sampled_up_to = -1
        self.workers: WorkerFollower | None = None

    @property
    def needs_confirming(self) -> bool:
        """Whether some rank's stamp is so old that a second look could find it silent."""
        return any(one.age_then >= self._silent_after for one in self._seen.values())

    def observe_workers(self, attempt: Attempt) -> Advance:
        """Reads what is new of an unsealed resumable attempt."""
        if self.workers is None:
            self.workers = WorkerFollower(
                attempt.folder, use_stamps=self._use_stamps, clock=self._clock
            )
        return self.workers.look(attempt)

    def sample(self, attempt: Attempt) -> dict[int, float] | None:
        """Reads a few open ranks' stamps. Returns None if it takes `observe` to tell more.

        A rank that stands still stays in the sample, and one that has moved gives way.
        """
        started, committed = (paths.ranks_with(k, attempt.files) for k in ("start", "marker"))
        ranks = set(started).difference(committed)
        still = [rank for rank in self._still if rank in ranks]
        others = sorted(ranks.difference(still), key=lambda r: (r <= self._sampled_up_to, r))
        added = others[: _SAMPLED_RANKS - len(still)]
        self._sampled_up_to = added[-1] if added else self._sampled_up_to
        read = {rank: last_heard(attempt.folder, rank) for rank in still + added}
        stamps = {rank: stamp for rank, stamp in read.items() if stamp is not None}
        self._still = [
            rank
            for rank, stamp in stamps.items()
            if rank in added or self._seen[rank].stamp == stamp
        ]
        silences = [self._silence(rank, stamp) for rank, stamp in stamps.items()]
        return stamps if silences and max(silences) < self.stale_after else None

    def observe(self, attempt: Attempt) -> Activity:
        """Reads the ranks' records, and compares them with those seen before."""
        ranks = all_ranks(attempt.folder, attempt.files)
        committed = [rank for rank in ranks if rank.state == "committed"]
        if ranks and len(committed) == len(ranks):
            return Activity(committed=committed)
        stamps = {rank.rank: rank.written_at for rank in ranks if rank.state != "not started"}
        if not stamps:
            opened = read_if_valid(attempt.folder, paths.ATTEMPT, AttemptRecord)
            if opened is None or paths.is_attempt(set(attempt.files) - {paths.ATTEMPT}):
                return Activity()  # what we cannot read may well be alive
            stamps = {-1: opened.written_at}
        silences = {rank: self._silence(rank, at) for rank, at in stamps.items()}
        quiet = min(silences.values())
        unfinished = [
            dataclasses.replace(rank, state="silent", silent_seconds=round(silences[rank.rank], 1))
            if rank.state == "running" and silences[rank.rank] >= self._silent_after
            else rank
            for rank in ranks
            if rank.state != "committed"
        ]
        some_started = any(rank.state in ("running", "silent") for rank in unfinished)
        is_stale = quiet > 0 and quiet >= self.stale_after
        return Activity(
            unfinished,
            some_started and not is_stale,
            self._explain(attempt, unfinished, quiet),
            committed,
            max([quiet, *(rank.silent_seconds or 0 for rank in unfinished)]),
        )

    def _silence(self, rank: int, stamp: float) -> float:
        seen, now = self._seen, self._clock()
        if rank not in seen or seen[rank].stamp != stamp:
            first_sight = self._use_stamps and rank not in seen
            seen[rank] = _Sighting(stamp, now, max(0, time.time() - stamp) if first_sight else 0)
        watched = now - seen[rank].at
        return seen[rank].age_then + watched if watched >= CONFIRM_SECONDS else 0

    def _explain(
        self, attempt: Attempt, unfinished: Sequence[RankProgress], quiet: float
    ) -> str | None:
        if dead := [
            r for r in unfinished if r.silent_seconds and r.silent_seconds >= self.stale_after
        ]:
            first, others = dead[0], [rank.rank for rank in dead[1:]]
            also = f" So has {name_ranks(others)}." if others else ""
            return (
                f"Rank {first.rank} on {first.host} has been silent for "
                f"{first.silent_seconds:,.0f} s, after {first.rows:,} rows.{also} {WHAT_TO_DO}"
            )
        absent = [rank.rank for rank in unfinished if rank.state == "not started"]
        if quiet and quiet >= self.stale_after and (absent or not unfinished):
            who = name_ranks(absent) if absent else "any rank"
            still = f"nothing has changed for {quiet:,.0f} s"
            progress = read_progress(attempt.folder, attempt.files)
            split = progress.explain_split(attempt.folder)
            fix = split or f"{progress.explain_absence()} {WHAT_TO_DO}"
            return f"There is no trace of {who}, and {still}. {fix}"
        return None
