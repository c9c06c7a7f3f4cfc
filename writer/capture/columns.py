"""Copies one column of a batch, whatever its form, and works out its type on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MappingView, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from writer.capture.buffers import Chain, Dense, Lists, Piece, Scalars, Structs
from writer.capture.masks import capture_masks
from writer.capture.tensors import Unsupported, copy_array, copy_tensor, is_tensor
from writer.format import arrays, column_types, limits
from writer.format.arrays import Array

MAX_DEPTH = 16

_KINDS: tuple[tuple[str, type | tuple[type, ...]], ...] = (
    ("null", type(None)),
    ("bool", (bool, np.bool_)),
    ("int", (int, np.integer)),
    ("float", (float, np.floating)),
    ("string", str),
    ("binary", bytes),
    ("dict", Mapping),
    ("list", (list, tuple, range)),
)


class NotABatch(Unsupported):
    """Raised for one value, where one for each sample was expected."""


def is_sequence(cls: type) -> bool:
    """Whether the class holds a known number of values in an order, as text and sets do not."""
    if issubclass(cls, str | bytes | bytearray | memoryview | Mapping):
        return False
    indexable = all(hasattr(cls, name) for name in ("__len__", "__getitem__"))
    return indexable or issubclass(cls, MappingView)


def _classify(cls: type) -> str:
    for kind, classes in _KINDS:
        if issubclass(cls, classes):
            return kind
    if hasattr(cls, "__array__") and hasattr(cls, "ndim"):
        return "array"
    if is_sequence(cls):
        return "list"
    raise Unsupported(
        f"a value of type {cls.__name__}. Log tensors, arrays, numbers, strings, or lists and "
        "dicts of those"
    )


_kind_of: Callable[[type], str] = cache(_classify)


def capture(values: Any, *, encode_masks: bool = False) -> Piece:
    """Copies one column's values, given as a tensor, an array or a list.

    Raises `Unsupported`, `NotABatch` or `TypeConflict`.
    """
    kind = _kind_of(type(values))
    if kind == "list":
        return _capture_values(values, 0, in_dict=False, encode_masks=encode_masks)
    if kind != "array" or values.ndim == 0:
        raise NotABatch(kind)
    return _capture_array(values, 0, in_dict=False)


def _capture_array(array: Any, depth: int, *, in_dict: bool) -> Piece:
    if is_tensor(array):
        if array.is_nested:
            return _capture_values(array.unbind(), depth, in_dict=in_dict)
        return copy_tensor(array)
    array = np.asanyarray(array)
    if array.dtype.kind in "OUST":
        return _capture_values(array.tolist(), depth, in_dict=in_dict)
    return copy_array(array)


def _capture_values(
    values: Sequence[Any], depth: int, *, in_dict: bool, encode_masks: bool = False
) -> Piece:
    """Copies a list that has one value for each sample.

    It works a level at a time across all samples, so that the loops run in C.
    """
    if depth > MAX_DEPTH:
        raise Unsupported(f"values nested over {MAX_DEPTH} deep. Flatten them")
    kinds = {_kind_of(cls) for cls in set(map(type, values))}
    missing = None
    if "null" in kinds:
        kinds.remove("null")
        missing = np.array([value is None for value in values])
    if not kinds:
        return Scalars(pa.nulls(len(values)), "null")
    if kinds == {"int", "float"}:
        kinds = {"float"}
    if len(kinds) > 1 or "array" in kinds:
        rows = [_capture_one(value, depth, in_dict=in_dict) for value in values]
        return Chain(rows, in_dict=in_dict)
    (kind,) = kinds
    if kind == "dict":
        return _capture_dicts(values, missing, depth, encode_masks)
    if kind == "list":
        lists = values if missing is None else [value or () for value in values]
        items = _capture_values(list(chain.from_iterable(lists)), depth + 1, in_dict=in_dict)
        return Lists(items, np.fromiter(map(len, lists), np.int64, len(lists)), missing)
    return _capture_scalars(values, kind, some_missing=missing is not None)


def _capture_one(value: Any, depth: int, *, in_dict: bool) -> Piece:
    if _kind_of(type(value)) != "array":
        return _capture_values([value], depth, in_dict=in_dict)
    if value.ndim == 0:
        return _capture_array(value[None], depth, in_dict=in_dict)
    if value.ndim == 1 and not len(value):
        # `torch.tensor([])` is float32 and flat whatever it stands for, so it declares no type.
        return _capture_values([[]], depth, in_dict=in_dict)
    items = _capture_array(value, depth + 1, in_dict=in_dict)
    return items.as_one_row() if isinstance(items, Dense) else Lists(items, np.array([len(items)]))


def _capture_dicts(
    values: Sequence[Any], missing: Array | None, depth: int, encode_masks: bool
) -> Piece:
    dicts = values if missing is None else [value or {} for value in values]
    keys = dict.fromkeys(chain.from_iterable(dicts))
    if len(keys) > limits.MAX_STRUCT_FIELDS:
        raise Unsupported(limits.MANY_KEYS)
    fields = {}
    for key in keys:
        try:
            values_at_key = [one.get(key) for one in dicts]
            if encode_masks and key == "masks" and "labels" in keys:
                fields[key] = _capture_instance_masks(values_at_key)
            else:
                fields[key_name(key)] = _capture_values(values_at_key, depth + 1, in_dict=True)
        except column_types.TypeConflict as conflict:
            raise column_types.TypeConflict(f"{conflict} under the key {key!r}") from None
    if len(fields) < len(keys):
        raise Unsupported("dict keys that are equal as text, such as 1 and '1'. Rename one")
    return Structs(fields, len(dicts), missing)


def _capture_instance_masks(values: Sequence[Any]) -> Piece:
    rows = [capture_masks(one) or _capture_one(one, 1, in_dict=True) for one in values]
    return Chain(rows, in_dict=True)


def key_name(key: object) -> str:
    if not isinstance(key, str | int | np.integer):
        raise Unsupported(f"the dict key {key!r}. Use strings or integers as keys")
    name = str(key)
    if not name.isprintable():
        raise Unsupported(f"the dict key {key!r}. Use printable characters in keys")
    return name


def _capture_scalars(values: Sequence[Any], leaf: str, *, some_missing: bool) -> Piece:
    try:
        if leaf in column_types.NUMBERS and not some_missing:
            dtype = {"int": np.int64, "float": np.float64, "bool": np.bool_}[leaf]
            return Dense(np.array(values, dtype), leaf)
        if leaf == "string" and not some_missing:
            return Scalars(arrays.from_text(values), leaf)
        array = pa.array(values, column_types.to_arrow(leaf))
        if isinstance(array, pa.ChunkedArray):
            raise Unsupported("over 2 GiB of text or bytes in one batch. Log smaller batches")
        return Scalars(array, leaf)
    except UnicodeError as error:
        raise Unsupported(
            f"a string that is not valid Unicode ({error}). Log it as bytes"
        ) from None
    except (OverflowError, pa.ArrowException) as error:
        if leaf == "string":
            raise Unsupported(f"{error}. Log smaller batches") from None
        raise Unsupported(f"a number that 64 bits cannot hold ({error}). Log a string") from None
