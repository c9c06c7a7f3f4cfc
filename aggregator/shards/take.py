"""Reads chosen rows back from the shards, in a chosen order and in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from aggregator.parallel import map_in_threads
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns
from aggregator.spilling.files import SpillFile
from aggregator.spilling.workspace import Piece
from writer.format.arrays import Array, take_rows

WINDOW_BYTES = 96 << 20
# Past this many reads of each shard, one read and a temporary file are cheaper.
_MAX_READS_PER_SHARD = 3
_MOST_EXCESS = 1.1
# Threads put the next blocks in order while the caller uses one.
_BLOCKS_PER_WINDOW = 8

# For one window: each shard that it needs, and the rows that it takes from that shard.
_Takes = list[tuple[int, Array]]


def rows_within(evaluation: Evaluation, nbytes: float) -> int:
    """About how many rows fit in `nbytes`. The heaviest shards' rows take little more."""
    sizes = np.array([shard.memory_bytes for shard in evaluation.shards], np.float64)
    rows = np.diff(evaluation.shard_starts)
    usual = rows.sum() * nbytes // max(sizes.sum(), 1)
    if sizes.sum() > _MOST_EXCESS * nbytes:
        order = np.argsort(rows / sizes.clip(1))
        bytes_up_to, rows_up_to = (np.append(0, np.cumsum(one[order])) for one in (sizes, rows))
        usual = min(usual, np.interp(_MOST_EXCESS * nbytes, bytes_up_to, rows_up_to))
    return max(1, int(usual))


def read_rows_at(
    evaluation: Evaluation, rows: Array, names: Sequence[str], rows_per_chunk: int
) -> Iterator[Columns]:
    """Reads the named columns at `rows`, in chunks of exactly `rows_per_chunk` but for the last."""
    window_rows = max(1, rows_within(evaluation, WINDOW_BYTES) // rows_per_chunk) * rows_per_chunk
    block_rows = max(1, window_rows // rows_per_chunk // _BLOCKS_PER_WINDOW) * rows_per_chunk
    windows = [rows[start : start + window_rows] for start in range(0, len(rows), window_rows)]

    def read(shard: int) -> pa.RecordBatch:
        columns, _ = evaluation.shards[shard].read(evaluation.layout, names)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def read_rows(take: tuple[int, Array]) -> pa.RecordBatch:
        batch = read(take[0])
        taken = _take(batch, take[1])
        # A few rows, as a view, would keep the whole shard in memory.
        return pa.concat_batches([taken]) if 2 * len(taken) < len(batch) else taken

    spilled = None
    if len(windows) > _MAX_READS_PER_SHARD and _rereads_too_much(evaluation, windows):
        spilled = _spill(read, [_plan(evaluation, window)[0] for window in windows])
    for number, window in enumerate(windows):
        takes, places = _plan(evaluation, window)
        pieces = (
            (one.load() for one in spilled[number]) if spilled else map_in_threads(read_rows, takes)
        )
        arrange = partial(_arrange, list(pieces), places, block_rows, rows_per_chunk)
        for chunks in map_in_threads(arrange, range(0, len(window), block_rows)):
            yield from (dict(zip(names, chunk.columns, strict=True)) for chunk in chunks)
        del arrange


def _arrange(
    pieces: Sequence[pa.RecordBatch],
    places: Sequence[Array],
    block_rows: int,
    rows_per_chunk: int,
    start: int,
) -> list[pa.RecordBatch]:
    """Puts one block of a window's rows in order, as chunks."""
    spans = [slice(*one.searchsorted([start, start + block_rows])) for one in places]
    joined = pa.concat_batches([piece[span] for piece, span in zip(pieces, spans, strict=True)])
    found = np.concatenate([one[span] for one, span in zip(places, spans, strict=True)])
    order = np.empty_like(found)
    order[found - start] = np.arange(len(found))
    chunks = np.split(order, range(rows_per_chunk, len(order), rows_per_chunk))
    return [_take(joined, rows) for rows in chunks]


def _take(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    columns = [take_rows(column, rows) for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _plan(evaluation: Evaluation, window: Array) -> tuple[_Takes, list[Array]]:
    """What to take from each shard, and the ascending places of those rows in the window."""
    starts = evaluation.shard_starts
    shards = (starts.searchsorted(window, "right") - 1).astype(np.min_scalar_type(len(starts)))
    sizes = np.bincount(shards)
    needed = np.flatnonzero(sizes).tolist()
    places = np.split(np.argsort(shards, kind="stable"), np.cumsum(sizes[needed])[:-1])
    takes = [(shard, window[at] - starts[shard]) for shard, at in zip(needed, places, strict=True)]
    return takes, places


def _rereads_too_much(evaluation: Evaluation, windows: Sequence[Array]) -> bool:
    starts = evaluation.shard_starts
    reads = sum(np.count_nonzero(np.diff(np.searchsorted(np.sort(w), starts))) for w in windows)
    return bool(reads > _MAX_READS_PER_SHARD * len(evaluation.shards))


def _spill(read: Callable[[int], pa.RecordBatch], windows: Sequence[_Takes]) -> list[list[Piece]]:
    """Reads each shard once, and puts its rows aside by window."""
    wanted: dict[int, list[tuple[int, Array]]] = {}
    for window, takes in enumerate(windows):
        for shard, rows in takes:
            wanted.setdefault(shard, []).append((window, rows))
    file, shards, pieces = SpillFile(), sorted(wanted), [list[Piece]() for _ in windows]
    for shard, batch in zip(shards, map_in_threads(read, shards), strict=True):
        for window, rows in wanted[shard]:
            pieces[window].append(file.put(pa.concat_batches([_take(batch, rows)])))
    return pieces
