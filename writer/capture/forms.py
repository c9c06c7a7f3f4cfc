"""Recognises the forms in which a column can arrive, other than a tensor or a plain list."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from writer.capture.columns import is_tensor
from writer.format.rows.values import is_sequence

_AS_THEY_ARE = (list, tuple, range)


def is_plain_array(values: Any) -> bool:
    """Whether it is a tensor, or a NumPy array that holds no Python objects."""
    return not values.dtype.hasobject if type(values) is np.ndarray else is_tensor(values)


def as_list_or_array(values: Any) -> Any:
    """Turns any sized sequence into a list, unless it is an array of numbers."""
    if isinstance(values, _AS_THEY_ARE) or is_plain_array(values):
        return values
    if hasattr(values, "toarray"):  # one of SciPy's sparse matrices
        return values.toarray()
    if hasattr(values, "to_pylist"):  # Arrow's items are not Python's
        if not _holds_narrow_floats(getattr(values, "type", None)):
            return values.to_pylist()
        values = np.asarray(values)
    if not (hasattr(values, "__array__") and getattr(values, "ndim", 0) > 0):
        return list(values) if is_sequence(type(values)) else values
    array = np.asanyarray(values)
    if hasattr(values, "isna") and (pandas := sys.modules.get("pandas")):
        if array.dtype.kind == "f" and getattr(values, "dtype", array.dtype).kind != "f":
            array = np.asarray(values.astype(object))  # integers, made floats by a missing one
        if array.dtype == object:  # pandas marks what is missing with NaN or NA
            array = np.where(pandas.isna(array), np.array(None), array)
    return array.tolist() if array.dtype == object else array


def _holds_narrow_floats(arrow_type: Any) -> bool:
    """Whether Python's floats would lose the width, which decides where log loss is clipped."""
    if hasattr(arrow_type, "value_type"):
        return _holds_narrow_floats(arrow_type.value_type)
    return arrow_type in (pa.float16(), pa.float32())


def has_an_id_a_row(index: Sequence[Any]) -> bool:
    """Whether a square list of string ids shows that it is not transposed.

    It does if the ids share their first part, or if each position has its own letters, as `q1` and
    `d1` have.
    """
    if not all(isinstance(one, tuple) and all(isinstance(p, str) for p in one) for one in index):
        return False
    forms = {tuple(re.sub(r"\d+", "0", part) for part in one) for one in index}
    return len({one[0] for one in index}) == 1 or (len(forms) == 1 and len(set(*forms)) > 1)


def are_views_of_one(values: Sequence[Any]) -> bool:
    """Whether tensors were cut from one, as by `list(logits)`. Default collate makes each anew."""
    if not all(is_tensor(one) and not one.is_sparse for one in values):
        return False
    return len({one.untyped_storage().data_ptr() for one in values}) == 1


def undo_collate(values: Any, rows: int) -> str | None:
    """Gives the code that turns a list back, if default collate may have transposed it.

    From a list for each sample, that makes a tensor, or a tuple of strings, for each position.
    """
    if not (isinstance(values, list) and values):
        return None
    first = values[0]
    if is_tensor(first) and first.ndim and not first.is_nested and len(first) == rows:
        alike = all(is_tensor(one) and one.shape[:1] == (rows,) for one in values)
        return "torch.stack(values, 1)" if alike else None
    # With pin_memory the tuples become lists. Those are too common to doubt when the count fits.
    kinds = tuple if len(values) == rows else (tuple, list)
    if isinstance(first, kinds) and len(first) == rows and isinstance(first[0], str | bytes):
        alike = all(isinstance(one, kinds) and len(one) == rows for one in values)
        return "[list(one) for one in zip(*values)]" if alike else None
    return None
