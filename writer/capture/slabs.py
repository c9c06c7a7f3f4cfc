"""Hands out pinned memory from a few slabs that the process keeps, so that a loop allocates none.

A slab is lent as one NumPy array, and every part that is handed out is a view of it. So the slab is
free exactly when nothing refers to that array, whether its batches were written or dropped.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from writer.format.arrays import Array

# A power of two, since torch's pinned allocator rounds up to one.
SLAB_BYTES = 4 << 20
_ALIGNMENT = 16


class Event(Protocol):
    """A place in one stream's queue of work."""

    def record(self) -> None: ...

    def wait(self) -> None: ...


class Slab:
    """A block of pinned memory, with one event for each stream that has copied into it."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory  # a tensor of bytes
        self._loan: Callable[[], Array | None] = lambda: None
        self._events: dict[Any, Event] = {}
        self._recorded = self._arrived = 0

    @property
    def is_free(self) -> bool:
        return self._loan() is None

    def lend(self) -> Array:
        self.wait(self._recorded)  # returns at once, unless a dropped batch is still arriving
        loan: Array = self.memory.numpy()
        self._loan = weakref.ref(loan)
        return loan

    def record(self, stream: Any, new_event: Callable[[Any], Event]) -> int:
        """Marks the copies that `stream` has queued so far, and returns a number for `wait`."""
        if stream not in self._events:
            self._events[stream] = new_event(stream)
        self._events[stream].record()
        self._recorded += 1
        return self._recorded

    def wait(self, number: int) -> None:
        """Blocks until the copies that `record` gave this number have arrived."""
        if self._arrived < number:
            # The events are at the newest batch by now, so one wait serves all before it.
            recorded = self._recorded
            for event in [*self._events.values()]:
                event.wait()
            self._arrived = max(self._arrived, recorded)


class Part(NamedTuple):
    """Some consecutive bytes of a slab, which stays lent while `values` lives."""

    slab: Slab
    start: int
    values: Array


_slabs: list[Slab] = []
_lock = threading.RLock()


class PinnedBuffer:
    """One Writer's share of the slabs.

    Writers never share a slab, or one that seldom writes a shard would hold all of another's.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._max_slabs = limit_bytes // SLAB_BYTES
        self._loans: list[weakref.ref[Array]] = []
        self._rest: Part | None = None  # of the slab that is being filled

    def take(self, nbytes: int, allocate: Callable[[int], Any]) -> list[Part] | None:
        """Returns aligned parts that add up to `nbytes`, or None if they would pass the limit."""
        rest, parts = self._rest, []
        if (lacking := nbytes - (len(rest.values) if rest else 0)) > 0:
            self._loans = [loan for loan in self._loans if loan() is not None]
            if lacking > (self._max_slabs - len(self._loans)) * SLAB_BYTES:
                return None
        while nbytes:
            slab, start, values = rest or self._borrow(allocate)
            parts.append(Part(slab, start, values[:nbytes]))
            used = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
            rest = Part(slab, start + used, values[used:]) if used < len(values) else None
            nbytes -= len(parts[-1].values)
        self._rest = rest
        return parts

    def close(self) -> None:
        """Gives up the slab that is being filled, for the next Writer to use."""
        self._rest = None

    def _borrow(self, allocate: Callable[[int], Any]) -> Part:
        with _lock:
            slab = next((one for one in _slabs if one.is_free), None)
            if slab is None:
                _slabs.append(slab := Slab(allocate(SLAB_BYTES)))
            loan = slab.lend()
        self._loans.append(weakref.ref(loan))
        return Part(slab, 0, loan)
