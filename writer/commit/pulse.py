"""Rewrites a record every few seconds from a thread of its own, to show that a process is alive."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

IDLE_AFTER_SECONDS, _IDLE_AFTER_USUAL_GAPS = 5.0, 3


class Idleness:
    """Tells a hung loop from a slow one, by its count at each beat. So `log` pays nothing."""

    def __init__(self) -> None:
        self._began = self._moved_at = time.monotonic()
        self._count = self._moves = 0

    def seconds(self, count: int) -> float | None:
        """Says how long `count` has stood still, if that is much longer than usual."""
        now = time.monotonic()
        if count != self._count:
            self._count, self._moves, self._moved_at = count, self._moves + 1, now
        still, usual = now - self._moved_at, (self._moved_at - self._began) / max(1, self._moves)
        is_idle = still >= max(IDLE_AFTER_SECONDS, _IDLE_AFTER_USUAL_GAPS * usual)
        return round(still, 1) if is_idle else None


class Reply:
    """Wakes one thread, once.

    An `Event` takes a lock that a signal handler could find held, and `SimpleQueue.get` forgets its
    timeout if a handler outlasts it.
    """

    def __init__(self) -> None:
        self._unsent = threading.Lock()
        self._unsent.acquire()

    def send(self) -> None:
        self._unsent.release()

    def wait(self, seconds: float) -> bool:
        return self._unsent.acquire(timeout=seconds)


class Pulse:
    """Calls `write` every `seconds` until `stop`, and never two calls at once.

    The caller takes no lock, so a signal handler may interrupt one method and call another.
    """

    def __init__(self, write: Callable[[], None], seconds: float) -> None:
        self.seconds, self.is_stopped, self._write = seconds, False, write
        self._requests = SimpleQueue[Reply]()
        self._thread = threading.Thread(target=self._run, name="gatherless-heartbeat", daemon=True)
        with suppress(RuntimeError):  # no thread can start while Python exits
            self._thread.start()

    def beat(self) -> None:
        """Writes now, and waits for that."""
        self._requests.put(reply := Reply())
        while self._thread.is_alive():
            if reply.wait(0.05):
                return
        if not reply.wait(0):
            self._try_to_write()

    def stop(self) -> None:
        """Ends the beats, without waiting. A later `beat` still writes."""
        self.is_stopped = True
        self._requests.put(Reply())

    def _run(self) -> None:
        while True:
            try:
                reply = self._requests.get(timeout=self.seconds)
            except Empty:
                reply = Reply()
            if self.is_stopped:
                return
            self._try_to_write()
            reply.send()

    def _try_to_write(self) -> None:
        with suppress(OSError):  # others then take us for gone, which costs only time
            self._write()
