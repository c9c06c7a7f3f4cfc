"""Reads chosen rows back from the shards, in a chosen order and in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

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
        takes, order = _plan(evaluation, window)
        pieces = (
            (one.load() for one in spilled[number]) if spilled else map_in_threads(read_rows, takes)
        )
        joined = pa.concat_batches(list(pieces))
        for start in range(0, len(window), rows_per_chunk):
            chunk = _take(joined, order[start : start + rows_per_chunk])
            yield dict(zip(names, chunk.columns, strict=True))
        del joined


def _take(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    columns = [take_rows(column, rows) for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _plan(evaluation: Evaluation, window: Array) -> tuple[_Takes, Array]:
    """What to take from each shard, and where each of the window's rows then lies."""
    by_row = np.argsort(window, kind="stable")
    ordered, starts = window[by_row], evaluation.shard_starts
    cuts = np.searchsorted(ordered, starts)
    takes = [
        (shard, ordered[cuts[shard] : cuts[shard + 1]] - starts[shard])
        for shard in np.flatnonzero(np.diff(cuts)).tolist()
    ]
    order = np.empty_like(by_row)
    order[by_row] = np.arange(len(window))
    return takes, order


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
