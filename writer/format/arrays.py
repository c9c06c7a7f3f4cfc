"""Moves between NumPy and Arrow, and takes nested Arrow arrays apart.

`pyarrow.array` and `to_numpy` import pandas, which takes longer than most evaluations do, so
numbers and text go by their buffers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def widen(values: Array, dtype: str) -> Array:
    """16-bit floats as float32, which holds them exactly. bfloat16 arrives as its bits."""
    if dtype == "bfloat16":
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32) if dtype == "float16" else values


def from_numpy(values: Array) -> pa.Array:
    """One Arrow value for each row of `values`, with further dimensions as nested lists."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    array = pa.Array.from_buffers(
        pa.from_numpy_dtype(flat.dtype), flat.size, [None, pa.py_buffer(data)]
    )
    for axis in range(values.ndim - 1, 0, -1):
        array = lists_of(array, np.full(math.prod(values.shape[:axis]), values.shape[axis]))
    return array


def from_text(values: Sequence[str | None]) -> pa.Array:
    encoded = [b"" if value is None else value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded)])
    if offsets[-1] >= 2**31:
        raise OverflowError("over 2 GiB of text in one batch")
    valid = None
    if b"" in encoded:
        valid = from_numpy(np.array([value is not None for value in values])).buffers()[1]
    buffers = [valid, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


def to_numpy(array: pa.Array) -> Array:
    """A flat array of numbers, perhaps read-only. Nulls become NaN."""
    if array.null_count or not len(array):
        if array.null_count or pa.types.is_null(array.type):
            array = array.cast(pa.float64(), safe=False)
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    dtype = np.dtype({"float": "float32", "double": "float64"}.get(name := str(array.type), name))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def lists_of(items: pa.Array, lengths: Array, missing: pa.Array | None = None) -> pa.Array:
    """`items` cut into consecutive lists. `missing` marks the lists that are None."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    if offsets[-1] >= 2**31:
        raise OverflowError("over 2**31 values in one array")
    return pa.ListArray.from_arrays(from_numpy(offsets.astype(np.int32)), items, mask=missing)


def lengths_of(lists: pa.Array) -> Array:
    return np.diff(to_numpy(lists.offsets))


def single(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def conform(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """`array` in a type that was unified from its own. Absent dict keys become null."""
    if array.type == wanted:
        return array
    if pa.types.is_null(array.type) or pa.types.is_null(wanted):
        return pa.nulls(len(array), wanted)
    missing = array.is_null() if array.null_count else None
    if pa.types.is_list(wanted) and pa.types.is_string(array.type):
        return lists_of(array, np.ones(len(array), np.int32))
    if pa.types.is_list(wanted):
        if not pa.types.is_list(array.type):
            raise TypeError(f"{array.type} is not {wanted}")
        items, lengths = unwrap(array)
        return lists_of(conform(items, wanted.value_type), lengths, missing)
    if pa.types.is_struct(wanted):
        have = dict(zip(array.type.names, array.flatten(), strict=True))
        absent = pa.nulls(len(array))
        fields = [conform(have.get(field.name, absent), field.type) for field in wanted]
        return pa.StructArray.from_arrays(fields, fields=list(wanted), mask=missing)
    if missing is None and pa.types.is_integer(array.type) and pa.types.is_integer(wanted):
        values = to_numpy(array)
        if np.can_cast(values.dtype, str(wanted)):  # `cast` would import pyarrow.compute
            return from_numpy(values.astype(str(wanted)))
    return array.cast(wanted, safe=not pa.types.is_floating(wanted))


def field_of(structs: pa.Array, key: str) -> pa.Array:
    """One key's values from an array of dicts: all null if no dict has that key."""
    if not pa.types.is_struct(structs.type) or key not in structs.type.names:
        return pa.nulls(len(structs))
    return structs.flatten()[structs.type.get_field_index(key)]


def flatten(column: pa.Array) -> tuple[pa.Array, Array]:
    """What lies inside all the lists, and how much of it belongs to each row."""
    counts = np.ones(len(column), np.int64)
    while pa.types.is_list(column.type):
        column, lengths = unwrap(column)
        counts = sum_by_row(lengths, counts)
    return column, counts


def regular_array(column: pa.Array, *, allow_null: bool = True) -> Array | None:
    """The column as one NumPy array, or None if it is ragged or not numeric."""
    shape = [len(column)]
    while pa.types.is_list(column.type):
        if column.null_count and not allow_null:
            return None
        column, lengths = unwrap(column)
        if (lengths != lengths[:1]).any():
            return None
        shape.append(int(lengths[0]) if len(lengths) else 0)
    if (column.null_count or pa.types.is_null(column.type)) and not allow_null:
        return None
    if not (pa.types.is_primitive(column.type) or pa.types.is_null(column.type)):
        return None
    return to_numpy(column).reshape(shape)


def sum_by_row(values: Array, counts: Array) -> Array:
    """Each row's sum, which depends on that row's values alone. Booleans are counted."""
    sums = np.zeros(len(counts), np.float64 if values.dtype.kind == "f" else np.int64)
    filled = counts > 0
    starts = np.cumsum(counts) - counts
    sums[filled] = np.add.reduceat(values.astype(sums.dtype, copy=False), starts[filled])
    return sums


def owner_of(position: int | np.integer[Any], counts: Array) -> int:
    """The row that a position in flattened values belongs to."""
    return int(np.searchsorted(np.cumsum(counts), position, "right"))


def take_rows(column: pa.Array, rows: Array) -> pa.Array:
    """The given rows of a column.

    Arrow's `take` copies a list's items one by one, and its import takes a tenth of a second.
    """
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return column.slice(int(rows[0]), len(rows))
    if (array := regular_array(column, allow_null=False)) is not None:
        return from_numpy(array.take(rows, axis=0))
    return column.take(from_numpy(rows))


def ids_at(index: pa.Array, rows: Array) -> list[Any]:
    """The ids as they were logged: integers, strings or tuples."""
    ids = take_rows(index, rows).to_pylist()
    return [tuple(one.values()) if isinstance(one, dict) else one for one in ids]


def unwrap(column: pa.Array) -> tuple[pa.Array, Array]:
    """What lies inside the outermost lists, and each list's length."""
    if pa.types.is_list(column.type):
        offsets = to_numpy(column.offsets)
        if column.null_count or not len(column):
            return column.flatten(), np.diff(offsets)
        # The same as `flatten`, which would import pyarrow.compute.
        return column.values.slice(offsets[0], offsets[-1] - offsets[0]), np.diff(offsets)
    return column, np.ones(len(column), np.int32)
