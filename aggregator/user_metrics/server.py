"""The child process's side of `isolation`: imports one metric, and calls it on request."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from aggregator.metrics.definition import Context, Metric, Raised, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics, concatenate_statistics, no_statistics
from aggregator.process_pool import ask_parent
from aggregator.user_metrics.importing import Source
from aggregator.user_metrics.scorers.calls import Answer, CallFailed, Sample, call_here
from aggregator.user_metrics.scorers.definition import ScorerMetric, Terms
from aggregator.user_metrics.wrapping import as_metric
from writer.errors import InputError
from writer.format.arrays import Array


class Description(NamedTuple):
    """A metric's fields other than its functions, and what `Source.checksum` says of it."""

    fields: dict[str, Any]
    has_statistics: bool
    checksum: str
    checksum_is_all: bool
    scorer: Terms | None


class Loaded(NamedTuple):
    """A user's metric, as this process has imported it."""

    definition: Any
    metric: Metric
    checksum: tuple[str, bool]


class NextRows(NamedTuple):
    """Asks for the next chunk of a second pass. `begin` starts one: positions and rows a chunk."""

    key: int
    begin: tuple[Array, int] | None


_keys = itertools.count()
_ROWS_PER_CHUNK = 1 << 10


def load(source: Source, expected: str | None = None) -> Loaded:
    """Raises `InputError`, or `Raised` if the code's checksum is not the `expected` one."""
    before = set(sys.modules)
    try:
        metric = as_metric(definition := source.load())
    except InputError as error:
        raise InputError(str(error)) from None
    except Exception as error:  # its class may be the user's, which the parent must not import
        raise InputError(f"Cannot load {source.name!r}. {Undefined.from_error(error)}") from None
    imported = [sys.modules[name] for name in sys.modules.keys() - before if sys.modules[name]]
    checksum = source.checksum(definition, imported)
    if expected not in (None, checksum[0]):
        raise Raised("Its code has changed since this command started. Start it again.")
    return Loaded(definition, metric, checksum)


def describe(loaded: Loaded) -> Description:
    if isinstance(metric := loaded.metric, ScorerMetric):
        return Description({}, False, *loaded.checksum, metric.terms)
    fields = {k: v for k, v in vars(metric).items() if k not in ("statistics", "reduce", "code")}
    return Description(fields, metric.statistics is not no_statistics, *loaded.checksum, None)


def score(loaded: Loaded, sample: Sample) -> Answer:
    try:
        return call_here(loaded.definition.function, None, sample)
    except KeyboardInterrupt:
        raise CallFailed("raised KeyboardInterrupt") from None


def statistics(loaded: Loaded, rows: Rows, context: Context) -> Statistics:
    with _raising_only_undefined():
        return _convert_objects(_pack, loaded.metric.statistics(rows, context))


def reduce(loaded: Loaded, samples: Samples, context: Context) -> Any:
    with _raising_only_undefined():
        samples.source = dataclasses.replace(samples.source, reread=_reread)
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


def _reread(positions: Array, rows_per_chunk: int) -> Iterator[Rows]:
    asked = NextRows(next(_keys), (positions, rows_per_chunk))
    while (rows := ask_parent(asked)) is not None:
        yield rows
        asked = NextRows(asked.key, None)
