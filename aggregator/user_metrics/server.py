"""The child process's side of `isolation`: imports one metric, and calls it on request."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from aggregator.metrics.definition import Metric, Raised, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics, concatenate_statistics, no_statistics
from aggregator.user_metrics.importing import Source
from aggregator.user_metrics.scorers.definition import Scorer, ScorerMetric, Terms
from aggregator.user_metrics.scorers.processes import serve_calls
from aggregator.user_metrics.wrapping import as_metric
from writer.errors import InputError
from writer.format.arrays import Array


class Loaded(NamedTuple):
    """A metric's fields other than its functions, and what `Source.checksum` says of it."""

    fields: dict[str, Any]
    has_statistics: bool
    checksum: str
    checksum_is_all: bool
    scorer: Terms | None = None


class NextRows(NamedTuple):
    """Asks for the next chunk of a second pass. `begin` starts one: positions and rows a chunk."""

    key: int
    begin: tuple[Array, int] | None


_keys = itertools.count()
_ROWS_PER_CHUNK = 1 << 10


def serve(connection: Connection) -> None:
    source: Source = connection.recv()
    before = set(sys.modules)
    try:
        metric = as_metric(definition := source.load())
    except InputError as error:
        connection.send(InputError(str(error)))
        return
    imported = [sys.modules[name] for name in sys.modules.keys() - before if sys.modules[name]]
    if isinstance(definition, Scorer) and isinstance(metric, ScorerMetric):
        connection.send(Loaded({}, False, *source.checksum(definition, imported), metric.terms))
        serve_calls(connection, definition.function)
    fields = {k: v for k, v in vars(metric).items() if k not in ("statistics", "reduce", "code")}
    has_statistics = metric.statistics is not no_statistics
    connection.send(Loaded(fields, has_statistics, *source.checksum(definition, imported)))
    while True:
        connection.send(_answer(connection, metric, *connection.recv()))


def _answer(connection: Connection, metric: Metric, data: Rows | Samples, context: Any) -> Any:
    try:
        if isinstance(data, Rows):
            return _convert_objects(_pack, metric.statistics(data, context))
        data.source = dataclasses.replace(data.source, reread=partial(_reread, connection))
        data.source = dataclasses.replace(data.source, statistics=_unpacked(metric, data, context))
        return metric.reduce(data, context)
    except Exception as error:
        undefined = Undefined.from_error(error)
        return (Raised if isinstance(undefined, Raised) else Undefined)(str(undefined))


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


def _reread(connection: Connection, positions: Array, rows_per_chunk: int) -> Iterator[Rows]:
    key = next(_keys)
    connection.send(NextRows(key, (positions, rows_per_chunk)))
    while (rows := connection.recv()) is not None:
        yield rows
        connection.send(NextRows(key, None))
