"""Whether two copies of a sample's value are the same, padding and rounding aside."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from writer.format.arrays import Array, regular_array
from writer.format.column_types import ColumnType, unnest
from writer.format.columns import is_target

# Kernels sum in an order that depends on the batch, and TF32 keeps 10 bits of mantissa.
_ROUNDING, _HALF_PRECISION_ROUNDING, _TARGET_ROUNDING = 2e-3, 3e-2, 1e-6
# A masked logit, such as -1e9, says nothing about the rounding of the rest of its row.
_MASK_SIZE = 5e3

IsPadding = Callable[[Array], bool]


def one_value_repeated(excess: Array) -> bool:
    return len(np.unique(excess)) == 1


def any_output(excess: Array) -> bool:
    """Accepts any floats as padding, since a model's outputs there may be anything."""
    return excess.dtype.kind == "f" or one_value_repeated(excess)


def differing_copies(
    name: str, kind: ColumnType, first: pa.Array, second: pa.Array, *, may_be_half: bool = False
) -> Array:
    """For each pair of a column's values, whether rounding and padding leave a difference."""
    if is_target(name):
        return differing(first, second, _TARGET_ROUNDING, one_value_repeated)
    is_half = may_be_half or unnest(kind)[0] in ("bfloat16", "float16")
    return differing(first, second, _HALF_PRECISION_ROUNDING if is_half else _ROUNDING, any_output)


def differing(first: pa.Array, second: pa.Array, tolerance: float, is_padding: IsPadding) -> Array:
    """For each pair of values, whether they differ. NaN equals NaN.

    Numbers may differ by `tolerance`, relative to the largest in their row. Numeric lists may
    differ in length, as those from batches padded to different lengths do, if the excess
    `is_padding`.
    """
    if first.equals(second):
        return np.zeros(len(first), bool)
    left, right = regular_array(first), regular_array(second)
    if left is not None and right is not None and left.shape == right.shape:
        return _rows_differ(left, right, tolerance)
    pairs = zip(first.to_pylist(), second.to_pylist(), strict=True)
    return np.array([not _same(a, b, tolerance, is_padding) for a, b in pairs])


def _rows_differ(left: Array, right: Array, tolerance: float) -> Array:
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    same = left == right
    if left.dtype.kind == "f":
        with np.errstate(invalid="ignore", over="ignore"):
            sizes = np.abs(left)
            row_size = np.where(sizes < _MASK_SIZE, sizes, 0).max(axis=1, initial=0)
            allowed = tolerance * np.maximum(sizes, row_size[:, None])
            same |= (np.abs(left - right) <= allowed) & np.isfinite(left)
        same |= np.isnan(left) & np.isnan(right)
    return np.asarray(~same.all(axis=1))


def _same(first: Any, second: Any, tolerance: float, is_padding: IsPadding) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        both_nan = math.isnan(first) and math.isnan(second)
        return both_nan or math.isclose(first, second, rel_tol=tolerance)
    if isinstance(first, dict) and isinstance(second, dict):
        return all(
            _same(first.get(key), second.get(key), tolerance, is_padding)
            for key in first.keys() | second.keys()
        )
    if not (isinstance(first, list) and isinstance(second, list)):
        return bool(first == second)
    left, right = _as_numbers(first), _as_numbers(second)
    if left is not None and right is not None and left.ndim == right.ndim:
        return any(
            _same_but_padding(a, b, tolerance, is_padding)
            for a, b in ((left, right), (left[::-1], right[::-1]))  # padded after, or before
        )
    return len(first) == len(second) and all(
        _same(a, b, tolerance, is_padding) for a, b in zip(first, second, strict=True)
    )


def _as_numbers(values: list[Any]) -> Array | None:
    try:
        array = np.array(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _same_but_padding(left: Array, right: Array, tolerance: float, is_padding: IsPadding) -> bool:
    common = tuple(slice(min(a, b)) for a, b in zip(left.shape, right.shape, strict=True))
    if left[common].size and _rows_differ(left[common][None], right[common][None], tolerance)[0]:
        return False
    excess = []
    for array in (left, right):
        outside = np.ones(array.shape, bool)
        outside[common] = False
        excess.append(array[outside])
    excess = [part for part in excess if part.size]
    return not excess or is_padding(np.concatenate(excess))
