"""Writes one column as a NumPy file, a block at a time and with no pickle."""

from __future__ import annotations

import io
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.column_arrays import ArrayColumn, Ragged


def write_npy(column: ArrayColumn, stream: BinaryIO, order: Array | None) -> None:
    """Writes the rows in index order, or row `order[i]` as the i-th."""
    try:
        _write(column, stream, None if order is None else np.argsort(order))
    except Ragged as ragged:
        raise InputError(
            f"A .npy file holds one shape, but {ragged}. Export it to .parquet, or take a list of "
            f"arrays from result.array({column.name!r})."
        ) from None


def _write(column: ArrayColumn, stream: BinaryIO, places: Array | None) -> None:
    first = next(column.blocks())
    dtype = _text_dtype(column) if first.dtype == object else first.dtype
    header = {"descr": dtype.str, "fortran_order": False, "shape": (column.rows, *first.shape[1:])}
    npy.write_array_header_1_0(stream, header)
    start, done = stream.tell(), 0
    # Text is padded to its longest value, so it goes in few rows at a time.
    step = max(1, (16 << 20) // max(1, dtype.itemsize * first[:1].size))
    for block in column.blocks():
        for at in range(0, len(block), step):
            rows = block[at : at + step].astype(dtype, copy=False)
            if places is None:
                stream.write(rows.tobytes())
                continue
            for row, place in enumerate(places[done : (done := done + len(rows))].tolist()):
                stream.seek(start + place * rows[:1].nbytes)
                stream.write(rows[row : row + 1].tobytes())
    stream.seek(0, io.SEEK_END)


def _text_dtype(column: ArrayColumn) -> np.dtype[np.str_]:
    longest = 1
    for text in (text for block in column.blocks() for text in block.flat):
        if not isinstance(text, str) or text.endswith("\0"):
            raise InputError(
                f"{column.name!r} holds {text!r:.40}. A .npy file has no exact form for bytes, for "
                "text that ends in NUL, or for numbers among text. Export it to .parquet."
            )
        longest = max(longest, len(text))
    return np.dtype(f"<U{longest}")
