"""Decides how long to wait for a store that does not answer. A moving transfer is never cut."""

from __future__ import annotations

import errno
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from writer.errors import ResultTimeout, WriteError

# Long enough to ride out a server's restart.
RETRY_SECONDS = 60.0
# Past a deadline a request still gets this long, or a time-out of 0 could read nothing.
GRACE_SECONDS = 2.0
# Under an `OutageBudget` a brief silence is free, and longer ones share the budget.
# The two add up to under 30 s.
BRIEF_SECONDS, BUDGET_SECONDS = 5.0, 20.0


class StoreUnavailable(WriteError):
    """The store did not answer, or refused us. That says nothing of the file that was asked for."""


def is_outage(error: BaseException | None) -> bool:
    """Tells whether `error`, or its cause, is a store that did not answer."""
    if isinstance(error, StoreUnavailable):
        return error.errno == errno.ETIMEDOUT
    return error is not None and is_outage(error.__cause__)


class WaitLimit:
    """When the requests that share this limit give up on a silent store. Then all fail at once.

    Each silence may last `free_seconds`, and beyond that they draw on `seconds_left` together.
    Nothing is left once a request is still silent after `ends_at`.
    """

    def __init__(
        self, free_seconds: float = math.inf, seconds_left: float = 0, ends_at: float = math.inf
    ) -> None:
        self.free_seconds, self.seconds_left, self.ends_at = free_seconds, seconds_left, ends_at
        self._lock, self._paid_until = threading.Lock(), -math.inf

    def is_passed(self, silent_seconds: float, new_seconds: float) -> bool:
        """Counts the last `new_seconds` of a silence, and tells whether to give up."""
        if time.monotonic() >= self.ends_at and silent_seconds >= GRACE_SECONDS:
            self.seconds_left = -math.inf
        elif silent_seconds > self.free_seconds:
            with self._lock:  # threads that wait at the same time pay only once
                now = time.monotonic()
                self.seconds_left -= min(new_seconds, now - self._paid_until)
                self._paid_until = now
        return self.seconds_left < 0


class OutageBudget(WaitLimit):
    """The time that one evaluation's requests may lose together."""

    def __init__(self) -> None:
        super().__init__(BRIEF_SECONDS, BUDGET_SECONDS)


_callers_limit = ContextVar[WaitLimit | None]("deadline", default=None)
_process_limit = WaitLimit()


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Limits how long this block's requests wait for a silent store. None means for ever."""
    ends_at = math.inf if seconds is None else time.monotonic() + seconds
    token = _callers_limit.set(WaitLimit(ends_at=ends_at))
    try:
        yield
    finally:
        _callers_limit.reset(token)


@contextmanager
def within(seconds: float | None, path: str) -> Iterator[None]:
    """A `deadline` for reading the result at `path`. Raises `ResultTimeout` if it is missed."""
    try:
        with deadline(seconds):
            yield
    except OSError as error:
        if not is_outage(error):
            raise
        raise ResultTimeout(f"Could not read {path} in time: {error}") from error


def stop_waiting() -> None:
    """Makes every thread give up on a silent store, since the process is about to exit."""
    _process_limit.ends_at = time.monotonic()


class Silence:
    """Times how long one request has gone without a sign of life, and says when to give up.

    A caller's `deadline` takes the place of `budget` and of `RETRY_SECONDS`.
    """

    def __init__(self, budget: OutageBudget | None) -> None:
        self._limit = _callers_limit.get() or budget or WaitLimit(RETRY_SECONDS)
        self.seconds = self._paused = 0.0
        self._counted_at = time.monotonic()

    def end(self) -> None:
        """Notes a sign of life. Pauses still count, so that endless failures end."""
        self.seconds = self._paused

    def note_pause(self, seconds: float) -> None:
        self._paused += seconds

    def is_too_long(self) -> bool:
        """Counts the time since the last call, so call it several times a second."""
        now = time.monotonic()
        # A longer gap means that this process was stopped, which is not the store's fault.
        passed, self._counted_at = min(now - self._counted_at, 1.0), now
        self.seconds += passed
        return any(one.is_passed(self.seconds, passed) for one in (self._limit, _process_limit))
