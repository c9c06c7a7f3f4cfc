"""Shares a scorer's `concurrency` among the evaluations that are being scored at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable

# Once every call is this old they may all be hung, so a waiting evaluation gets one call more.
STUCK_SECONDS = 10.0


class Slots:
    """Gives leave to make a call, to each evaluation in turn."""

    def __init__(self, count: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._count, self._clock = count, clock
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, None] = {}
        self._held: dict[object, tuple[Hashable, float]] = {}

    def take(self, owner: Hashable) -> object | None:
        """Returns a slot, or None after keeping the owner's place in the queue."""
        with self._lock:
            now, held = self._clock(), self._held.values()
            self._waiting.setdefault(owner)
            is_due = len(held) < self._count and next(iter(self._waiting)) == owner
            if not is_due and not (
                len(held) >= self._count
                and all(who != owner and now - since > STUCK_SECONDS for who, since in held)
            ):
                return None
            del self._waiting[owner]
            self._held[slot := object()] = owner, now
            return slot

    def give_back(self, slot: object) -> None:
        with self._lock:
            del self._held[slot]

    def stop_waiting(self, owner: Hashable) -> None:
        with self._lock:
            self._waiting.pop(owner, None)

    def leave(self, owner: Hashable) -> None:
        """Gives up the owner's place and all its slots."""
        with self._lock:
            self._waiting.pop(owner, None)
            self._held = {slot: held for slot, held in self._held.items() if held[0] != owner}
