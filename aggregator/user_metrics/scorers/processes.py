"""Makes a scorer's calls in child processes, so that a hang or a crash costs only one try.

Each call has a process to itself, and runs on its main thread. Past `MAX_PROCESSES`, the calls
share the processes as threads. If a shared one dies, nothing says which call was at fault, so each
is made again alone.
"""

from __future__ import annotations

import itertools
import math
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from aggregator.child_process import ChildProcess
from aggregator.metrics.definition import Undefined
from aggregator.parallel import Cancelled
from aggregator.user_metrics.scorers.calls import Answer, CallFailed, Sample, call_here, timed_out
from aggregator.user_metrics.scorers.definition import Terms
from writer.errors import InputError

MAX_PROCESSES = 8
_PING_SECONDS = 5.0


class _SharedFate(Exception):
    """The process ended while it was making several calls."""


def serve_calls(connection: Connection, function: Callable[[Sample], Any]) -> None:
    """The child's side. A message with no sample only asks whether the process still answers."""
    lock = threading.Lock()

    def answer(number: int, sample: Sample | None) -> None:
        try:
            outcome: Answer | CallFailed = sample and call_here(function, None, sample)
        except CallFailed as failure:
            outcome = failure
        except KeyboardInterrupt:
            outcome = CallFailed("raised KeyboardInterrupt")
        with lock:
            connection.send((number, outcome))

    while True:
        number, sample, is_alone = connection.recv()
        if is_alone:
            answer(number, sample)
        else:
            threading.Thread(target=answer, args=(number, sample), daemon=True).start()


class ScorerProcesses:
    """Sends each call to a process. `start` gives a loaded one, and `end` its exit status.

    `limit` is for each call of a scorer that has no timeout of its own.
    """

    def __init__(
        self,
        terms: Terms,
        limit: float,
        start: Callable[[], ChildProcess],
        end: Callable[[ChildProcess], int],
    ) -> None:
        self._start, self._end = start, end
        self._seconds = terms.timeout or limit
        self._setting = "timeout" if terms.timeout else "--metric-timeout"
        self._shares = terms.concurrency > MAX_PROCESSES
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []

    def call(self, sample: Sample) -> Answer:
        """Raises `CallFailed`."""
        with suppress(_SharedFate):
            return self._call(sample, is_alone=not self._shares)
        return self._call(sample, is_alone=True)

    def _call(self, sample: Sample, *, is_alone: bool) -> Answer:
        worker = self._borrow(is_alone=is_alone)
        try:
            future = worker.ask(sample, is_alone=is_alone)
            if wait([future], None if math.isinf(self._seconds) else self._seconds).done:
                return future.result()
            worker.is_spent = True  # it is killed once its other calls have ended
            if is_alone or wait([worker.ask(None, is_alone=True)], _PING_SECONDS).done:
                if future.done():
                    return future.result()
                raise timed_out(self._seconds, self._setting)
            worker.kill()  # some call holds the interpreter, and it may not be this one
            if worker.is_shared:
                raise _SharedFate
            raise timed_out(self._seconds, self._setting)
        finally:
            self._give_back(worker)

    def _borrow(self, *, is_alone: bool) -> _Worker:
        with self._lock:
            self._workers = [one for one in self._workers if not one.is_spent]
            usable = (one for one in self._workers if not one.is_reserved)
            worker = min(usable, key=lambda one: one.calls, default=None)
            if not worker or (worker.calls and (is_alone or len(self._workers) < MAX_PROCESSES)):
                self._workers.append(worker := _Worker(self._start, self._end))
            worker.calls, worker.is_reserved = worker.calls + 1, is_alone
            return worker

    def _give_back(self, worker: _Worker) -> None:
        with self._lock:
            worker.calls, worker.is_reserved = worker.calls - 1, False
            is_spare = sum(not one.is_spent for one in self._workers) > MAX_PROCESSES
            if not worker.calls and (worker.is_spent or is_spare):
                worker.kill()


class _Worker:
    """One process, which starts with its first call, and a thread that takes its answers."""

    def __init__(
        self, start: Callable[[], ChildProcess], end: Callable[[ChildProcess], int]
    ) -> None:
        self.calls, self.is_reserved, self.is_spent = 0, False, False
        self._start, self._end = start, end
        self._child: ChildProcess | None = None
        self._starting, self._sending = threading.Lock(), threading.Lock()
        self._numbers = itertools.count()
        self._asked: dict[int, Future[Answer]] = {}
        self._failure: BaseException | None = None
        self._unanswered: set[Future[Answer]] = set()

    @property
    def is_shared(self) -> bool:
        """Whether it has several calls under way, counting those that nobody waits for now."""
        return len(self._unanswered) > 1

    def ask(self, sample: Sample | None, *, is_alone: bool) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._starting:
            if not (self._child or self._failure):
                self._begin()
        if sample:
            self._unanswered.add(future)
        # A process that is stuck takes nothing in, and the caller must still see the time pass.
        message = (future, sample, is_alone)
        threading.Thread(target=self._send, args=message, daemon=True).start()
        return future

    def kill(self) -> None:
        self.is_spent = True
        if self._child:
            self._child.kill()

    def _begin(self) -> None:
        try:
            self._child = self._start()
        except (Undefined, InputError, OSError) as why:
            self.is_spent, self._failure = True, CallFailed(f"could not be loaded. {why}")
        else:
            threading.Thread(target=self._receive, args=(self._child,), daemon=True).start()

    def _send(self, future: Future[Answer], sample: Sample | None, is_alone: bool) -> None:
        with self._sending:
            if self._failure or not self._child:
                future.set_exception(self._failure)
                return
            self._asked[number := next(self._numbers)] = future
            self._child.send((number, sample, is_alone))

    def _receive(self, child: ChildProcess) -> None:
        with suppress(Exception):
            while True:
                number, outcome = child.receive(math.inf)
                self._unanswered.discard(future := self._asked.pop(number))
                if isinstance(outcome, CallFailed):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
        self.is_spent, is_shared = True, self.is_shared
        # An interpreter that is shutting down closes the pipe before it has a status.
        child.wait(1)
        child.kill()
        with self._sending:
            try:
                status = self._end(child)
                self._failure = _SharedFate() if is_shared else CallFailed(_explain_end(status))
            except Cancelled as cancelled:
                self._failure = cancelled
            for future in self._asked.values():
                future.set_exception(self._failure)


def _explain_end(status: int) -> str:
    if status >= 0:
        return f"ended its process with status {status}"
    name = f"signal {-status}"
    with suppress(ValueError):
        name = signal.Signals(-status).name
    return f"lost its process to {name}"
