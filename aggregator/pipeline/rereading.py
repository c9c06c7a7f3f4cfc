"""Reads logged columns at any rows and in any order, with one read of each shard.

The wanted rows go to the tasks that read their shards, and their values to windows of the order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aggregator.pipeline.footprint import logged_bytes
from aggregator.pipeline.tables import Table, divided, joined_tables, taken
from aggregator.pipeline.tasks import Tasks
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import rows_within
from aggregator.spilling.workspace import Piece, columns_of
from writer.format.arrays import Array

Output = TypeVar("Output")
# Where some rows begin in the order, and how a task gets their numbers.
Wanted: TypeAlias = tuple[int, Callable[[], Array]]

_ROW, _PLACE = 0, 1  # no column has such a name
_BYTES_PER_ROW = 16
_ACTIVITY = "Reading rows again"


def reread(
    tasks: Tasks,
    wanted: list[Wanted],
    total: int,
    names: Sequence[str],
    rows_per_chunk: int,
    work: Callable[[Array, Columns], Output],
) -> Iterator[Output]:
    """Calls `work` on chunks of exactly `rows_per_chunk` rows, but for the last."""
    evaluation = tasks.evaluation
    nbytes = logged_bytes(evaluation) + _BYTES_PER_ROW * evaluation.rows
    groups = tasks.shard_groups(nbytes)
    bounds = evaluation.shard_starts[[group.start for group in groups[1:]]]
    requests = tasks.scatter(_ACTIVITY, partial(_request, bounds), wanted, len(groups))
    by_group = [one for one in columns_of([pieces for _, pieces in requests], len(groups)) if one]
    del requests

    chunks = math.ceil(total / rows_per_chunk / tasks.count_for(nbytes * total / evaluation.rows))
    most = rows_within(evaluation, nbytes / tasks.count_for(nbytes))
    chunks = min(chunks, math.ceil(most / rows_per_chunk))
    bounds = np.arange(0, total, max(1, chunks) * rows_per_chunk)[1:]
    answer = partial(_answer, evaluation, names, bounds)
    answers = tasks.scatter(_ACTIVITY, answer, by_group, len(bounds) + 1)
    windows = [one for one in columns_of([pieces for _, pieces in answers], len(bounds) + 1) if one]
    in_chunks = partial(_in_chunks, names, rows_per_chunk, work)
    return chain.from_iterable(tasks.map(_ACTIVITY, in_chunks, windows))


def _request(bounds: Array, wanted: Wanted) -> tuple[None, list[Table | None]]:
    start, rows = wanted[0], wanted[1]()
    places = np.arange(start, start + len(rows), dtype=np.min_scalar_type(start + len(rows)))
    return None, divided({_ROW: rows, _PLACE: places}, rows, bounds)


def _answer(
    evaluation: Evaluation, names: Sequence[str], bounds: Array, requests: Sequence[Piece]
) -> tuple[None, list[Table | None]]:
    table: dict[Hashable, Any] = joined_tables([piece.load() for piece in requests])
    starts = evaluation.shard_starts
    shard_of = starts.searchsorted(table[_ROW], "right") - 1
    shards = np.flatnonzero(np.bincount(shard_of))
    # How far each shard's rows move up once those that are not wanted are left out.
    sizes, shifts = np.diff(starts)[shards], np.zeros(len(starts), np.int64)
    shifts[shards] = starts[shards] - (np.cumsum(sizes) - sizes)
    read: list[Any] = [evaluation.shards[at].read(evaluation.layout, names)[0] for at in shards]
    columns, rows = joined_tables(read), table[_ROW] - shifts[shard_of]
    del read
    table |= {name: taken(columns.pop(name), rows) for name in dict.fromkeys(names)}
    return None, divided(table, table[_PLACE].astype(np.int64), bounds)


def _in_chunks(
    names: Sequence[str],
    rows_per_chunk: int,
    work: Callable[[Array, Columns], Output],
    pieces: Sequence[Piece],
) -> list[Output]:
    table = joined_tables([piece.load() for piece in pieces])
    order = np.empty(len(table[_PLACE]), np.intp)
    order[(table[_PLACE] - table[_PLACE].min()).astype(np.intp)] = np.arange(len(order))
    chunks = np.split(order, range(rows_per_chunk, len(order), rows_per_chunk))
    return [work(table[_ROW][rows], {n: taken(table[n], rows) for n in names}) for rows in chunks]
