"""Joins buffered batches into one shard's bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from writer.capture.batch import Batch, BatchValue
from writer.format import arrays
from writer.format.column_types import INTEGERS, ColumnType
from writer.format.columns import INDEX
from writer.format.records import Layout
from writer.format.rows.pieces import Piece, join, stack
from writer.format.shards import RawColumn, encode_shard


class EncodingFailed(Exception):
    """Raised when logged values cannot become a shard. Storage is not at fault."""


def encode_batches(batches: Sequence[Batch], layout: Layout) -> memoryview:
    batch_rows = [batch.rows for batch in batches]
    with _encoding("the index, whose integers must be below 2**63"):
        columns = {INDEX: join([batch.index for batch in batches], layout.index)}
    for name, column_type in layout.columns.items():
        with _encoding(f"column {name!r}"):
            columns[name] = _column([batch.columns[name] for batch in batches], column_type)
    for name in layout.batch_values:
        with _encoding(f"column {name!r}"):
            columns[name] = _on_every_row([one.batch_values[name] for one in batches], batch_rows)
    with _encoding("the logged values"):
        return encode_shard(columns, batch_rows, layout)


@contextmanager
def _encoding(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EncodingFailed(f"Could not encode {what}: {type(error).__name__}: {error}") from error


def _column(pieces: Sequence[Piece], column_type: ColumnType) -> pa.Array | RawColumn:
    stacked = stack(pieces)
    if stacked is None:
        return join(pieces, column_type)
    if len(stacked.shape) > 1 and all(stacked.shape):
        return _narrowed(RawColumn(stacked.values(), stacked.dtype))
    return join([stacked], column_type)


def _narrowed(column: RawColumn) -> RawColumn:
    """Stores integers in the narrowest type that holds them. Readers widen them to the layout's.

    Label maps from `argmax` are int64, on which zstd is slow and poor.
    """
    values = column.values
    if column.dtype not in INTEGERS or values.itemsize == 1:
        return column
    lowest, highest = int(values.min()), int(values.max())
    for dtype in ("uint8", "int8", "uint16", "int16", "int32"):
        limits = np.iinfo(dtype)
        if limits.min <= lowest and highest <= limits.max and limits.bits < 8 * values.itemsize:
            return RawColumn(values.astype(dtype), dtype)
    return column


def _on_every_row(values: Sequence[BatchValue], batch_rows: Sequence[int]) -> pa.Array:
    numbers = (
        join([one.value for one in values], "float"),
        join([one.weight for one in values], "float"),
    )
    repeated = [arrays.from_numpy(np.repeat(arrays.to_numpy(n), batch_rows)) for n in numbers]
    return pa.StructArray.from_arrays(repeated, ["value", "weight"])
