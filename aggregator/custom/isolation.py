"""Runs users' metrics in child processes, so that a hang or a crash costs only that metric.

The commands never import such a metric themselves. They get a `Metric` whose two functions send
their arguments to a process that has.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aggregator.custom.importing import ImportPath, Source
from aggregator.custom.scorers.calls import Answer, CallFailed, Sample, call_here
from aggregator.custom.scorers.definition import ScorerMetric
from aggregator.custom.wrapping import as_metric
from aggregator.metrics.definition import Context, Raised, Stopped, Undefined
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics, concatenate_statistics, no_statistics
from aggregator.parallel import Cancelled
from aggregator.process_pool import (
    SHARED_PROCESSES,
    Killed,
    ProcessPool,
    TaskLost,
    TimedOut,
    ask_parent,
)
from writer.errors import InputError
from writer.format.arrays import Array

_FUNCTIONS = ("statistics", "reduce")
_ROWS_PER_CHUNK = 1 << 10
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
        self._pools.append(pool := ProcessPool(partial(_load, source), self.timeout))
        if self._is_closed:
            raise Cancelled
        try:
            kind, fields, checksum = pool.run(_describe, seconds=self.timeout)
        except TaskLost as lost:
            why = _explain(lost)
            raise InputError(f"Cannot import the metric {source.name!r}. It {why}.") from None
        pool.load = partial(_load, source, checksum)
        if kind is ScorerMetric:
            call = partial(
                _call_scorer, pool, self.timeout, fields["timeout"], fields["concurrency"]
            )
            fields |= {"call": call, "on_calling_thread": False}
        stand_ins = {name: _StandIn(pool, self.timeout, source, name) for name in _FUNCTIONS}
        metric: Metric = kind(**stand_ins | fields)
        return metric

    def close(self) -> None:
        """Ends the processes. Idle ones get a moment to tidy up."""
        self._is_closed = True
        for pool in self._pools:
            pool.close()
        for pool in self._pools:
            pool.join()


def _explain(lost: TaskLost, setting: str = "--metric-timeout") -> str:
    return f"{lost} ({setting})" if isinstance(lost, TimedOut) else str(lost)


def _call_scorer(
    pool: ProcessPool, limit: float, timeout: float | None, concurrency: int, sample: Sample
) -> Answer:
    """Raises `CallFailed`. `limit` is for a scorer that has no `timeout` of its own."""
    seconds, may_share = timeout or limit, concurrency > SHARED_PROCESSES
    try:
        answer: Answer = pool.run(_score, sample, seconds=seconds, may_share=may_share)
    except TaskLost as lost:
        raise CallFailed(_explain(lost, "timeout") if timeout else _explain(lost)) from None
    except (Undefined, InputError, OSError) as why:
        raise CallFailed(f"could not be loaded. {why}") from None
    return answer


class _StandIn:
    """Stands in for one function of a metric. Unpickled on Ray, it imports the real one."""

    def __init__(self, pool: ProcessPool, seconds: float, source: Source, name: str) -> None:
        self._pool, self._seconds, self._source, self._name = pool, seconds, source, name

    def __call__(self, data: Rows | Samples, context: Context) -> Any:
        """Raises `Undefined`."""
        _calling_since[threading.current_thread()] = time.monotonic()
        try:
            if isinstance(data, Rows):
                return self._pool.run(_statistics, data, context, seconds=self._seconds)
            return self._reduce(data.detached(), context)
        except Killed as lost:
            raise Raised(f"It {lost}.") from None
        except TaskLost as lost:
            raise Stopped(f"It {_explain(lost)}. {_TRY_AGAIN}") from None
        finally:
            del _calling_since[threading.current_thread()]

    def _reduce(self, samples: Samples, context: Context) -> Any:
        passes: dict[int, Iterator[Rows]] = {}

        def next_rows(key: int, *begin: Any) -> Rows | None:
            if begin:
                passes[key] = samples.source.reread(*begin)
            return next(passes[key], None)

        sent = copy.copy(samples)
        sent.source = dataclasses.replace(samples.source, reread=_reread_from_parent)
        return self._pool.run(_reduce, sent, context, seconds=self._seconds, reply=next_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_function, (self._source, self._name)


def _import_function(source: Source, name: str) -> Any:
    return getattr(as_metric(source.load()), name)


# The rest runs in the child.
_passes = itertools.count()


class _Loaded(NamedTuple):
    """A user's metric, as this process has imported it."""

    definition: Any
    metric: Metric
    checksum: str


def _load(source: Source, expected: str | None = None) -> _Loaded:
    """Raises `InputError`, or `Raised` if the code's checksum is not the `expected` one."""
    before = set(sys.modules)
    try:
        metric = as_metric(definition := source.load())
    except InputError as error:
        raise InputError(str(error)) from None
    except Exception as error:  # its class may be the user's, which the parent must not import
        raise InputError(f"Cannot load {source.name!r}. {Undefined.from_error(error)}") from None
    imported = [sys.modules[name] for name in sys.modules.keys() - before if sys.modules[name]]
    checksum, is_whole = source.checksum(definition, imported)
    if expected not in (None, checksum):
        raise Raised("Its code has changed since this command started. Start it again.")
    if is_whole and not isinstance(metric, ScorerMetric):
        metric = dataclasses.replace(metric, code=checksum)
    return _Loaded(definition, metric, checksum)


def _describe(loaded: _Loaded) -> tuple[type[Metric], dict[str, Any], str]:
    """Returns the metric's class, its fields less the user's functions, and its checksum."""
    fields = {
        name: value
        for name, value in vars(loaded.metric).items()
        if name not in (*_FUNCTIONS, "call") or value is no_statistics
    }
    kind = ScorerMetric if isinstance(loaded.metric, ScorerMetric) else Metric
    return kind, fields, loaded.checksum


def _score(loaded: _Loaded, sample: Sample) -> Answer:
    try:
        return call_here(loaded.definition.function, None, sample)
    except KeyboardInterrupt:
        raise CallFailed("raised KeyboardInterrupt") from None


def _statistics(loaded: _Loaded, rows: Rows, context: Context) -> Statistics:
    with _raising_only_undefined():
        return _convert_objects(_pack, loaded.metric.statistics(rows, context))


def _reduce(loaded: _Loaded, samples: Samples, context: Context) -> Any:
    with _raising_only_undefined():
        unpacked = _unpacked(loaded.metric, samples, context)
        samples.source = dataclasses.replace(samples.source, statistics=unpacked)
        return loaded.metric.reduce(samples, context)


@contextmanager
def _raising_only_undefined() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        undefined = Undefined.from_error(error)
        raise (Raised if isinstance(undefined, Raised) else Undefined)(str(undefined)) from None


def _pack(values: Array) -> Any:
    """Pickles each object. If one refuses, all become None, and `_unpacked` makes them anew."""
    try:
        return np.frompyfunc(pickle.dumps, 1, 1)(values)
    except Exception:
        return np.full(values.shape, None)


def _unpacked(metric: Metric, samples: Samples, context: Any) -> Statistics:
    try:
        return _convert_objects(np.frompyfunc(pickle.loads, 1, 1), samples.source.statistics)
    except Exception:
        chunks = samples.reread(_ROWS_PER_CHUNK)
        again = concatenate_statistics([metric.statistics(rows, context) for rows, _ in chunks])
        return {**samples.source.statistics, **again}


def _convert_objects(convert: Any, statistics: Statistics) -> Statistics:
    """Pickles or unpickles Python objects, whose classes the parent must not have to import."""
    return {
        name: convert(values)
        if isinstance(values, np.ndarray) and values.dtype == object
        else values
        for name, values in statistics.items()
    }


def _reread_from_parent(positions: Array, rows_per_chunk: int) -> Iterator[Rows]:
    rows = ask_parent(key := next(_passes), positions, rows_per_chunk)
    while rows is not None:
        yield rows
        rows = ask_parent(key)
