"""Runs users' metrics in child processes, so that a hang or a crash costs only that metric.

The commands never import such a metric themselves. They get a `Metric` whose two functions send
their arguments to a process that has.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from aggregator.child_process import ChildProcess
from aggregator.metrics.definition import Context, Metric, Raised, Stopped, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, no_statistics
from aggregator.parallel import Cancelled
from aggregator.user_metrics.importing import ImportPath, Source
from aggregator.user_metrics.scorers.definition import ScorerMetric
from aggregator.user_metrics.scorers.processes import ScorerProcesses
from aggregator.user_metrics.server import Loaded, NextRows, serve
from aggregator.user_metrics.wrapping import as_metric, random_code
from writer.errors import InputError

_TRY_AGAIN = "It is tried again once its file changes, or with --recompute."
_calling_since: dict[threading.Thread, float] = {}
_waiting_for_scorers: set[threading.Thread] = set()


def seconds_in_metric(thread: threading.Thread) -> float:
    """Tells how long a thread has been waiting for one call of a user's metric."""
    now = time.monotonic()
    return now - _calling_since.get(thread, now)


def is_waiting_for_scorer(thread: threading.Thread) -> bool:
    return thread in _waiting_for_scorers


@contextmanager
def waiting_for_scorer() -> Iterator[None]:
    """Marks this thread as one that only waits for calls, so that it holds up no other job."""
    _waiting_for_scorers.add(threading.current_thread())
    try:
        yield
    finally:
        _waiting_for_scorers.discard(threading.current_thread())


class MetricProcesses:
    """Starts the processes, lends each to one call at a time, and ends them all on `close`.

    One call may take `timeout` seconds, or with None any time.
    """

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout or math.inf
        self._lock = threading.Lock()
        self._all: set[ChildProcess] = set()
        self._idle: dict[Source, list[ChildProcess]] = {}
        self._checksums: dict[Source, str] = {}
        self._is_closed = False

    def import_metric(self, path: str, folder: Path) -> Metric:
        """Imports a metric in a child, and returns its stand-in. Raises `InputError`."""
        return self.load(ImportPath(path, folder))

    def load(self, source: Source) -> Metric:
        """Loads a metric in a child, and returns its stand-in. Raises `InputError`."""
        try:
            child, loaded = self._start(source)
        except Undefined as why:
            raise InputError(f"Cannot import the metric {source.name!r}. {why}") from None
        self._checksums[source] = loaded.checksum
        self._idle.setdefault(source, []).append(child)
        if terms := loaded.scorer:
            start = partial(self._borrow, source)
            processes = ScorerProcesses(terms, self.timeout, start, self._end_unless_closed)
            return ScorerMetric.of(terms, processes.call, is_here=False)
        statistics, reduce = (_Call(self, source, name) for name in ("statistics", "reduce"))
        return Metric(
            statistics=statistics if loaded.has_statistics else no_statistics,
            reduce=reduce,
            code=loaded.checksum if loaded.checksum_is_all else random_code(),
            **loaded.fields,
        )

    def call(self, source: Source, data: Rows | Samples, context: Context) -> Any:
        """Calls `statistics` on rows, or `reduce` on samples. Raises `Undefined`."""
        child = self._borrow(source)
        _calling_since[threading.current_thread()] = time.monotonic()
        try:
            answer = self._exchange(child, data, context)
        except BaseException:
            self._end(child, 0)
            raise
        finally:
            del _calling_since[threading.current_thread()]
        with self._lock:
            self._idle[source].append(child)
        if isinstance(answer, Undefined):
            raise answer
        return answer

    def close(self) -> None:
        """Ends the processes. Idle ones get a moment to tidy up."""
        with self._lock:
            self._is_closed = True
            idle = [child for children in self._idle.values() for child in children]
            self._idle = {source: [] for source in self._idle}
            busy = self._all - {*idle}
        for child in busy:
            child.kill()
        deadline = time.monotonic() + 1
        for child in idle:
            child.close(max(0, deadline - time.monotonic()))

    def _borrow(self, source: Source) -> ChildProcess:
        with self._lock:
            child = self._idle[source].pop() if self._idle[source] else None
        if child and child.is_running:
            return child
        if child:
            self._end(child, 0)
        child, loaded = self._start(source)
        if loaded.checksum != self._checksums[source]:
            self._end(child, 0)
            raise Raised("Its code has changed since this command started. Start it again.")
        return child

    def _start(self, source: Source) -> tuple[ChildProcess, Loaded]:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            self._all.add(child := ChildProcess(serve))
        child.send(source)
        loaded = self._receive(child, self.timeout)
        if isinstance(loaded, InputError):
            self._end(child, 1)
            raise loaded
        return child, loaded

    def _exchange(self, child: ChildProcess, data: Rows | Samples, context: Context) -> Any:
        if isinstance(data, Rows):
            child.send((data, context))
            return self._receive(child, self.timeout)
        sent = copy.copy(samples := data.detached())
        sent.source = dataclasses.replace(samples.source, reread=_no_rows)
        child.send((sent, context))
        passes: dict[int, Iterator[Rows]] = {}
        seconds_left = self.timeout
        while True:
            began = time.monotonic()
            message = self._receive(child, seconds_left)
            seconds_left -= time.monotonic() - began  # our own reading is not the metric's time
            if not isinstance(message, NextRows):
                return message
            if message.begin:
                passes[message.key] = samples.source.reread(*message.begin)
            child.send(next(passes[message.key], None))

    def _receive(self, child: ChildProcess, seconds: float) -> Any:
        try:
            return child.receive(seconds)
        except TimeoutError:
            self._end(child, 0)
            limit = f"{self.timeout:g} s (--metric-timeout)"
            raise Stopped(f"It did not finish in {limit}, and was stopped. {_TRY_AGAIN}") from None
        except EOFError:
            status = self._end_unless_closed(child)
        raise _explain_end(status)

    def _end_unless_closed(self, child: ChildProcess) -> int:
        """Returns the exit status of a child that has gone. Raises `Cancelled` if we ended it."""
        status = self._end(child, 1)
        if self._is_closed:
            raise Cancelled
        return status

    def _end(self, child: ChildProcess, seconds: float) -> int:
        with self._lock:
            self._all.discard(child)
        return child.close(seconds)


def _explain_end(status: int) -> Undefined:
    if status >= 0:
        return Stopped(f"It ended its process with status {status}. {_TRY_AGAIN}")
    name = f"signal {-status}"
    with suppress(ValueError):
        name = signal.Signals(-status).name
    if -status in (signal.SIGTERM, signal.SIGKILL):  # a scheduler's or the kernel's doing
        return Raised(f"Its process was killed by {name}, perhaps for want of memory.")
    return Stopped(f"Its process crashed with {name}. {_TRY_AGAIN}")


def _no_rows(*_: object) -> Iterator[Rows]:
    return iter(())


class _Call:
    """Stands in for one function of a metric. Unpickled on Ray, it imports the real one."""

    def __init__(self, processes: MetricProcesses, source: Source, name: str) -> None:
        self._processes, self._source, self._name = processes, source, name

    def __call__(self, data: Rows | Samples, context: Context) -> Any:
        return self._processes.call(self._source, data, context)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_function, (self._source, self._name)


def _import_function(source: Source, name: str) -> Any:
    return getattr(as_metric(source.load()), name)
