"""Decides how long to wait for a store that does not answer. A moving transfer is never cut."""

from __future__ import annotations

import errno
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from writer.errors import ResultTimeout, WriteError

# Long enough to ride out a server's restart.
RETRY_SECONDS = 60.0
# Past a deadline a request still gets this long, or a time-out of 0 could read nothing.
GRACE_SECONDS = 2.0
# An `OutageBudget` pays for what each silence lasts beyond the brief. Their sum is under 30 s.
BRIEF_SECONDS, BUDGET_SECONDS = 5.0, 20.0


class StoreUnavailable(WriteError):
    """The store did not answer, or refused us. That says nothing of the file that was asked for."""


def is_outage(error: BaseException | None) -> bool:
    """Tells whether `error`, or its cause, is a store that did not answer."""
    if isinstance(error, StoreUnavailable):
        return error.errno == errno.ETIMEDOUT
    return error is not None and is_outage(error.__cause__)


@dataclass
class _Deadline:
    at: float
    was_missed: bool = False


_callers_deadline = ContextVar[_Deadline | None]("deadline", default=None)
_process_deadline = _Deadline(math.inf)


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Has this block's requests wait for a silent store until `seconds` are up, or for ever."""
    at = math.inf if seconds is None else time.monotonic() + seconds
    token = _callers_deadline.set(_Deadline(at))
    try:
        yield
    finally:
        _callers_deadline.reset(token)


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
    _process_deadline.at = time.monotonic()


class OutageBudget:
    """The time that one evaluation's requests may lose together. Once it is spent, all fail."""

    def __init__(self) -> None:
        self.seconds_left = BUDGET_SECONDS
        self._lock, self._paid_until = threading.Lock(), -math.inf

    def pay_for_last(self, seconds: float) -> None:
        """Threads that wait at the same time pay only once."""
        with self._lock:
            now = time.monotonic()
            self.seconds_left -= min(seconds, now - self._paid_until)
            self._paid_until = now


class Silence:
    """Times how long one request has gone without a sign of life, and says when to give up.

    A caller's `deadline` takes the place of `budget` and of `RETRY_SECONDS`.
    """

    def __init__(self, budget: OutageBudget | None) -> None:
        self._deadline = _callers_deadline.get()
        self._budget = None if self._deadline else budget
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
        for one in filter(None, (self._deadline, _process_deadline)):
            if one.was_missed or (now >= one.at and self.seconds >= GRACE_SECONDS):
                one.was_missed = True
                return True
        if self._budget:
            if self.seconds > BRIEF_SECONDS:
                self._budget.pay_for_last(passed)
            return self._budget.seconds_left <= 0
        return self._deadline is None and self.seconds > RETRY_SECONDS
