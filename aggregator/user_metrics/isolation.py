"""Runs users' metrics in child processes, so that a hang or a crash costs only that metric.

The commands never import such a metric themselves. They get a `Metric` whose two functions send
their arguments to a process that has.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aggregator.metrics.definition import Context, Metric, Raised, Stopped, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, no_statistics
from aggregator.parallel import Cancelled
from aggregator.process_pool import SHARED_PROCESSES, Killed, ProcessPool, TaskLost, TimedOut
from aggregator.user_metrics import server
from aggregator.user_metrics.importing import ImportPath, Source
from aggregator.user_metrics.scorers.calls import Answer, CallFailed, Sample
from aggregator.user_metrics.scorers.definition import ScorerMetric, Terms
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
    """Gives each metric a pool of processes, and ends them all on `close`.

    One call may take `timeout` seconds, or with None any time.
    """

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout or math.inf
        self._pools: list[ProcessPool] = []
        self._is_closed = False

    def import_metric(self, path: str, folder: Path) -> Metric:
        """Imports a metric in a child, and returns its stand-in. Raises `InputError`."""
        return self.load(ImportPath(path, folder))

    def load(self, source: Source) -> Metric:
        """Loads a metric in a child, and returns its stand-in. Raises `InputError`."""
        self._pools.append(pool := ProcessPool(partial(server.load, source), self.timeout))
        if self._is_closed:
            raise Cancelled
        try:
            found: server.Description = pool.run(server.describe, seconds=self.timeout)
        except TaskLost as lost:
            why = _explain(lost)
            raise InputError(f"Cannot import the metric {source.name!r}. It {why}.") from None
        pool.load = partial(server.load, source, found.checksum)
        if terms := found.scorer:
            call = partial(_call_scorer, pool, terms, self.timeout)
            return ScorerMetric.of(terms, call, is_here=False)
        statistics, reduce = (
            _Call(pool, self.timeout, source, name) for name in ("statistics", "reduce")
        )
        return Metric(
            statistics=statistics if found.has_statistics else no_statistics,
            reduce=reduce,
            code=found.checksum if found.checksum_is_all else random_code(),
            **found.fields,
        )

    def close(self) -> None:
        """Ends the processes. Idle ones get a moment to tidy up."""
        self._is_closed = True
        for pool in self._pools:
            pool.close()
        for pool in self._pools:
            pool.join()


def _explain(lost: TaskLost, setting: str = "--metric-timeout") -> str:
    return f"{lost} ({setting})" if isinstance(lost, TimedOut) else str(lost)


def _call_scorer(pool: ProcessPool, terms: Terms, limit: float, sample: Sample) -> Answer:
    """Raises `CallFailed`. `limit` is for a scorer that has no timeout of its own."""
    seconds, may_share = terms.timeout or limit, terms.concurrency > SHARED_PROCESSES
    try:
        answer: Answer = pool.run(server.score, sample, seconds=seconds, may_share=may_share)
    except TaskLost as lost:
        raise CallFailed(_explain(lost, "timeout") if terms.timeout else _explain(lost)) from None
    except (Undefined, InputError, OSError) as why:
        raise CallFailed(f"could not be loaded. {why}") from None
    return answer


def _no_rows(*_: object) -> Iterator[Rows]:
    return iter(())


class _Call:
    """Stands in for one function of a metric. Unpickled on Ray, it imports the real one."""

    def __init__(self, pool: ProcessPool, seconds: float, source: Source, name: str) -> None:
        self._pool, self._seconds, self._source, self._name = pool, seconds, source, name

    def __call__(self, data: Rows | Samples, context: Context) -> Any:
        """Raises `Undefined`."""
        _calling_since[threading.current_thread()] = time.monotonic()
        try:
            if isinstance(data, Rows):
                return self._pool.run(server.statistics, data, context, seconds=self._seconds)
            return self._reduce(data.detached(), context)
        except Killed as lost:
            raise Raised(f"It {lost}.") from None
        except TaskLost as lost:
            raise Stopped(f"It {_explain(lost)}. {_TRY_AGAIN}") from None
        finally:
            del _calling_since[threading.current_thread()]

    def _reduce(self, samples: Samples, context: Context) -> Any:
        passes: dict[int, Iterator[Rows]] = {}

        def next_rows(asked: server.NextRows) -> Rows | None:
            if asked.begin:
                passes[asked.key] = samples.source.reread(*asked.begin)
            return next(passes[asked.key], None)

        sent = copy.copy(samples)
        sent.source = dataclasses.replace(samples.source, reread=_no_rows)
        return self._pool.run(server.reduce, sent, context, seconds=self._seconds, reply=next_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_function, (self._source, self._name)


def _import_function(source: Source, name: str) -> Any:
    return getattr(as_metric(source.load()), name)
