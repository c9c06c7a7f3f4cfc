"""Rewrites a record every few seconds from a thread of its own, to show that a process is alive."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue


class Pulse:
    """Calls `write` every `seconds` until `stop`, and never two calls at once.

    The caller takes no lock, so a signal handler may interrupt one method and call another.
    """

    def __init__(self, write: Callable[[], None], seconds: float) -> None:
        self.seconds, self.is_stopped, self._write = seconds, False, write
        self._requests = SimpleQueue[SimpleQueue[None]]()
        self._thread = threading.Thread(target=self._run, name="gatherless-heartbeat", daemon=True)
        with suppress(RuntimeError):  # no thread can start while Python exits
            self._thread.start()

    def beat(self) -> None:
        """Writes now, and waits for that."""
        self._requests.put(reply := SimpleQueue[None]())
        while self._thread.is_alive():
            with suppress(Empty):
                return reply.get(timeout=0.05)
        if reply.empty():
            self._try_to_write()
        return None

    def stop(self) -> None:
        """Ends the beats, without waiting. A later `beat` still writes."""
        self.is_stopped = True
        self._requests.put(SimpleQueue())

    def _run(self) -> None:
        while True:
            try:
                reply = self._requests.get(timeout=self.seconds)
            except Empty:
                reply = SimpleQueue()
            if self.is_stopped:
                return
            self._try_to_write()
            reply.put(None)

    def _try_to_write(self) -> None:
        with suppress(OSError):  # others then take us for gone, which costs only time
            self._write()
