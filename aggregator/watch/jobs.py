"""Scores attempts in threads, so that a slow one holds up neither the others nor the daemon."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from aggregator.custom.isolation import is_waiting_for_scorer, seconds_in_metric
from aggregator.parallel import Cancelled
from writer.background import BackgroundCall

Output = TypeVar("Output")

MAX_JOBS = 8
# Jobs that only wait for a scorer's calls may take hours, so this many do not count.
_MAX_WAITING_JOBS = 32
# A job is waited for this long, so that quick ones run one at a time and end in order.
WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class _Job:
    thread: threading.Thread
    future: Future[Any]
    is_large: bool


class Jobs:
    """Runs work in threads. With `wait_seconds` None, it runs on the calling thread instead."""

    def __init__(self, wait_seconds: float | None = WAIT_SECONDS) -> None:
        self._wait_seconds = wait_seconds
        self._running: list[_Job] = []
        self._is_cancelled = False

    def has_room(self, *, is_large: bool) -> bool:
        """Tells whether a job may start now.

        Large ones take turns, since each holds its statistics in memory. One that is only waiting
        for a user's metric does not count.
        """
        self._running = [job for job in self._running if not job.future.done()]
        busy = [job for job in self._running if not is_waiting_for_scorer(job.thread)]
        at_work = (job for job in busy if seconds_in_metric(job.thread) < WAIT_SECONDS)
        is_blocked = is_large and any(job.is_large for job in at_work)
        is_full = len(busy) >= MAX_JOBS or len(self._running) >= MAX_JOBS + _MAX_WAITING_JOBS
        return not (is_full or is_blocked)

    def start(self, work: Callable[[], Output], *, is_large: bool = False) -> Future[Output]:
        """Starts `work`, and waits a little for it to end."""
        if self._wait_seconds is None:
            (done := Future[Output]()).set_result(work())
            return done
        future = BackgroundCall(work, "job")
        self._running.append(_Job(future.thread, future, is_large))
        wait([future], self._wait_seconds)
        return future

    def raise_if_cancelled(self) -> None:
        """Ends the job that calls it, once `cancel` has been called."""
        if self._is_cancelled:
            raise Cancelled

    def cancel(self, seconds: float) -> bool:
        """Asks the jobs to end, waits for that, and tells whether they all did."""
        self._is_cancelled = True
        return not wait([job.future for job in self._running], seconds).not_done
