"""Turns logged columns back into the tensors, lists and dicts that the job had."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from writer.format import arrays
from writer.format.arrays import Array, regular_array, sum_by_row, unwrap
from writer.format.rows.run_lengths import decode_mask


def to_tensor(values: Array) -> torch.Tensor:
    """Copies an array, since a metric may keep or change what it is given."""
    lacks_operators = values.dtype.kind == "u" and values.itemsize > 1
    return torch.from_numpy(np.array(values, np.int64 if lacks_operators else values.dtype))


def to_batch(column: pa.Array) -> Any:
    """Makes one tensor of rows of one shape, and of anything else a list with an item a row."""
    if (array := regular_array(column)) is not None:
        return to_tensor(array)
    if pa.types.is_list(column.type):
        return [to_batch(row.values) if row.is_valid else None for row in column]
    if _holds_masks(column):
        masks = [decode_mask(**mask) for mask in column.to_pylist()]
        return torch.from_numpy(np.stack(masks) if masks else np.zeros((0, 0, 0), bool))
    if not pa.types.is_struct(column.type):
        return column.to_pylist()
    dicts: list[dict[str, Any]] = [{} for _ in range(len(column))]
    for key, field in zip(column.type.names, column.flatten(), strict=True):
        present = np.flatnonzero(arrays.to_numpy(field.is_valid()))  # keys may come and go
        for row, value in zip(present, to_batch(field.drop_null()), strict=True):
            dicts[row][key] = value
    return dicts


def runs_of_one_shape(columns: Iterable[pa.Array], rows: int) -> list[tuple[int, int]]:
    """Cuts the rows wherever a column of numbers changes shape. Returns starts and lengths."""
    changes = np.zeros(rows - 1, bool)
    for column in filter(_holds_numbers, columns):
        counts = np.ones(rows, np.int64)
        while pa.types.is_list(column.type):
            column, lengths = unwrap(column)
            counts = sum_by_row(lengths, counts)
            changes |= counts[1:] != counts[:-1]
    cuts = [0, *(np.flatnonzero(changes) + 1).tolist(), rows]
    return [(start, end - start) for start, end in pairwise(cuts)]


def count_values(column: pa.Array) -> Array:
    """Counts the numbers that each row becomes."""

    def count(values: pa.Array) -> Array:
        if _holds_masks(values):
            sizes, lengths = unwrap(arrays.field_of(values, "size"))
            if (lengths == 2).all():
                return np.asarray(arrays.to_numpy(sizes).reshape(-1, 2).prod(axis=1))
        return np.ones(len(values), bool)

    return _sum_over_rows(column, count)


def has_missing(column: pa.Array) -> Array:
    """Tells which rows are None, or hold NaN or None. A dict may lack a key, though."""

    def is_nan(values: pa.Array) -> Array:
        if _holds_masks(values):  # the writer stores no runs for a mask that held NaN
            return arrays.to_numpy(arrays.field_of(values, "counts").is_null())
        if pa.types.is_floating(values.type):
            return arrays.to_numpy(values.is_nan().fill_null(False))
        return np.zeros(len(values), bool)

    items, counts = arrays.flatten(column)
    found = _sum_over_rows(column, is_nan) > 0
    if items.null_count or column.null_count:
        found |= sum_by_row(arrays.to_numpy(items.is_null()), counts) > 0
        found |= arrays.to_numpy(column.is_null())
    return found


def _sum_over_rows(column: pa.Array, measure: Callable[[pa.Array], Array]) -> Array:
    items, counts = arrays.flatten(column)
    if pa.types.is_struct(items.type) and not _holds_masks(items):
        return sum_by_row(np.sum([_sum_over_rows(f, measure) for f in items.flatten()], 0), counts)
    return sum_by_row(measure(items), counts)


def _holds_numbers(column: pa.Array) -> bool:
    return bool(pa.types.is_primitive(arrays.flatten(column)[0].type))


def _holds_masks(column: pa.Array) -> bool:
    return bool(
        pa.types.is_struct(column.type)
        and column.type.names == ["size", "counts"]
        and pa.types.is_string(column.type.field("counts").type)
    )
