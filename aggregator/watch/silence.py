"""Decides when the daemon reads an unfinished attempt's heartbeats, since those add no file."""

from __future__ import annotations

import math

from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import AttemptWatch, Clock
from aggregator.results.status import Phase, Status, read_status

_RANKS_SECONDS, _WORKERS_SECONDS = 15.0, 10.0


class SilenceCheck:
    """Looks at one attempt often while it moves, and ever more rarely once it stands still."""

    def __init__(
        self, watch: AttemptWatch, tracker: ChangeTracker, shortest_pause: float, clock: Clock
    ) -> None:
        self.watch, self.due_at, self.has_just_moved = watch, math.inf, False
        self._tracker, self._shortest_pause, self._clock = tracker, shortest_pause, clock
        self._stamps: int | None = None
        self._moved_at = self._seal_at = 0.0
        self._is_abandoned = False  # and has not moved since

    def look_soon(self) -> None:
        self.due_at = min(self.due_at, self._clock() + _RANKS_SECONDS)

    def note_phase(self, attempt: Attempt, phase: Phase) -> None:
        """Starts or stops looking, now that the attempt's files have been read."""
        self._is_abandoned = phase is Phase.ABANDONED
        if not self._is_abandoned:
            self.watch.tally = None  # new terms, a reused copy or damage may have changed it
        # On a disk, a paused worker that goes on adds no file here and leaves no notice.
        may_go_on_unseen = attempt.can_be_resumed and not attempt.folder.is_in_bucket
        if phase in (Phase.WRITING, Phase.COMMITTED):
            if self.due_at == math.inf:
                self.due_at = self._clock()
            self.look_soon()
        elif not (self._is_abandoned and may_go_on_unseen):
            self.due_at = math.inf

    def look(self, attempt: Attempt) -> Status | None:
        """Reads the heartbeats. Returns the attempt's status, unless there is nothing to act on."""
        longest = _WORKERS_SECONDS if attempt.can_be_resumed else _RANKS_SECONDS
        pause = max(self._shortest_pause, min(self.watch.stale_after / 4, longest))
        self.due_at = self._clock() + pause
        if stamps := self.watch.sample(attempt):
            self._note_stamps(attempt, stamps)
            return None
        status = read_status(attempt, self.watch)
        self._note_stamps(attempt, {one.rank: one.written_at for one in status.activity.ranks})
        now = self._clock()
        if status.phase is Phase.ABANDONED and self._is_abandoned:
            self.due_at += (now - self._moved_at) / 4
            return None
        if status.phase is Phase.COMMITTED and attempt.can_be_resumed:
            if now < self._seal_at:  # each try at sealing reads every shard
                return None
            self._seal_at = now + (now - self._moved_at)
        elif status.phase in (Phase.COMPLETE, Phase.FAILED):
            self.due_at = math.inf
        return status

    def _note_stamps(self, attempt: Attempt, stamps: dict[int, float]) -> None:
        """Follows an attempt that moves. A still one waits for a notice, or until it is stale."""
        now, digest = self._clock(), hash(frozenset(stamps.items()))
        self.has_just_moved = self._stamps not in (None, digest)
        if digest != self._stamps:
            self._stamps, self._moved_at, self._is_abandoned = digest, now, False
            self._tracker.follow(attempt.folder)
        elif not self._tracker.is_following(attempt.folder):
            still, stale_after = now - self._moved_at, self.watch.stale_after
            pause = stale_after - still if still < stale_after else still
            self.due_at = max(self.due_at, now + pause)
