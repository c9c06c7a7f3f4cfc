"""Tells a slow rank from a silent one. A live rank rewrites its progress record every 2 s.

No two hosts' clocks are compared unchecked: a rank is silent only once we have ourselves watched
its record stand still.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aggregator.directory.discovery import Attempt
from writer.format import paths
from writer.format.messages import name_ranks
from writer.format.progress import RankProgress, all_ranks
from writer.format.records import AttemptRecord, read_if_valid
from writer.format.result import Result
from writer.format.storage import Folder

STALE_AFTER_SECONDS = 900.0
CONFIRM_SECONDS = 5.0
_SILENT_AFTER_SECONDS = 30.0
WHAT_TO_DO = "Run the evaluation again, or score what there is with --allow-partial."


@dataclass(frozen=True)
class Pulse:
    """`ranks` are the unfinished ones. `quiet_seconds` is since anything at all happened."""

    ranks: Sequence[RankProgress]
    quiet_seconds: float
    abandoned_because: str | None


@dataclass(frozen=True)
class _Sighting:
    stamp: float
    at: float
    age_then: float


class Liveness:
    """Commands that cannot watch for long `use_stamps`, for a record's age at first sight."""

    def __init__(self, stale_after: float = STALE_AFTER_SECONDS, *, use_stamps: bool) -> None:
        self.stale_after, self._use_stamps = stale_after, use_stamps
        self._silent_after = min(stale_after, _SILENT_AFTER_SECONDS)
        self._seen: dict[Folder, dict[int, _Sighting]] = {}

    def confirm(self, attempts: Iterable[Attempt]) -> None:
        """Looks at each, and waits a few seconds if some rank would seem silent."""
        for attempt in attempts:
            self.pulse(attempt)
        ages = (one.age_then for ranks in self._seen.values() for one in ranks.values())
        if max(ages, default=0) >= self._silent_after:
            time.sleep(CONFIRM_SECONDS)

    def pulse(self, attempt: Attempt) -> Pulse:
        ranks = all_ranks(attempt.folder, attempt.files)
        if ranks and all(rank.state == "committed" for rank in ranks):
            self.forget(attempt.folder)
            return Pulse([], float("inf"), None)
        stamps = {rank.rank: rank.written_at for rank in ranks if rank.state != "not started"}
        if not stamps:
            opened = read_if_valid(attempt.folder, paths.ATTEMPT, AttemptRecord)
            if opened is None or paths.is_attempt(set(attempt.files) - {paths.ATTEMPT}):
                return Pulse([], 0, None)  # what we cannot read may well be alive
            stamps = {-1: opened.written_at}
        silences = {rank: self._silence(attempt.folder, rank, at) for rank, at in stamps.items()}
        quiet = min(silences.values())
        unfinished = [
            dataclasses.replace(rank, state="silent", silent_seconds=round(silences[rank.rank], 1))
            if rank.state == "running" and silences[rank.rank] >= self._silent_after
            else rank
            for rank in ranks
            if rank.state != "committed"
        ]
        return Pulse(unfinished, quiet, self._explain(unfinished, quiet))

    def judge(self, attempt: Attempt, result: Result) -> tuple[Result, Sequence[RankProgress]]:
        """Being abandoned is never stored, so a late marker revives the evaluation."""
        if result.samples is not None:
            return result, []
        pulse = self.pulse(attempt)
        if result.state == "waiting" and pulse.abandoned_because:
            result = dataclasses.replace(result, state="abandoned", error=pulse.abandoned_because)
        return result, pulse.ranks

    def forget(self, attempt: Folder) -> None:
        self._seen.pop(attempt, None)

    def _silence(self, attempt: Folder, rank: int, stamp: float) -> float:
        seen, now = self._seen.setdefault(attempt, {}), time.monotonic()
        if rank not in seen or seen[rank].stamp != stamp:
            first_sight = self._use_stamps and rank not in seen
            seen[rank] = _Sighting(stamp, now, max(0, time.time() - stamp) if first_sight else 0)
        watched = now - seen[rank].at
        return seen[rank].age_then + watched if watched >= CONFIRM_SECONDS else 0

    def _explain(self, unfinished: Sequence[RankProgress], quiet: float) -> str | None:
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
            return f"There is no trace of {who}, and {still}. {WHAT_TO_DO}"
        return None
