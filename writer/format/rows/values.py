"""Copies a list with one value for each sample, and works out its type on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MappingView, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types, limits
from writer.format.arrays import Array
from writer.format.columns import Role, role_of
from writer.format.rows.pieces import Chain, Dense, Lists, Piece, Scalars, Structs, Unsupported
from writer.format.rows.run_lengths import as_one_row, copy_runs, holds_runs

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


kind_of: Callable[[type], str] = cache(_classify)


class Copier:
    """Copies Python's values. The writer's subclass takes tensors and arrays too."""

    def array(self, array: Any, depth: int, *, in_dict: bool) -> Piece:
        raise Unsupported("an array")

    def masks(self, value: Any) -> Piece | None:
        """One sample's masks as one row, or None if `value` has no form that masks take."""
        if isinstance(value, list) and value and all(map(holds_runs, value)):
            return as_one_row([copy_runs(mask) for mask in value])
        return None

    def values(
        self, values: Sequence[Any], depth: int, *, in_dict: bool, encode_masks: bool = False
    ) -> Piece:
        """Copies a list that has one value for each sample.

        It works a level at a time across all samples, so that the loops run in C.
        """
        if depth > MAX_DEPTH:
            raise Unsupported(f"values nested over {MAX_DEPTH} deep. Flatten them")
        kinds = {kind_of(cls) for cls in set(map(type, values))}
        missing = None
        if "null" in kinds:
            kinds.remove("null")
            missing = np.array([value is None for value in values])
        if not kinds:
            return Scalars(pa.nulls(len(values)), "null")
        if kinds == {"int", "float"}:
            kinds = {"float"}
        if len(kinds) > 1 or "array" in kinds:
            rows = [self.one(value, depth, in_dict=in_dict) for value in values]
            return Chain(rows, in_dict=in_dict)
        (kind,) = kinds
        if kind == "dict":
            return self._dicts(values, missing, depth, encode_masks)
        if kind == "list":
            lists = values if missing is None else [value or () for value in values]
            items = self.values(list(chain.from_iterable(lists)), depth + 1, in_dict=in_dict)
            return Lists(items, np.fromiter(map(len, lists), np.int64, len(lists)), missing)
        return _capture_scalars(values, kind, some_missing=missing is not None)

    def one(self, value: Any, depth: int, *, in_dict: bool) -> Piece:
        if kind_of(type(value)) != "array":
            return self.values([value], depth, in_dict=in_dict)
        if value.ndim == 0:
            return self.array(value[None], depth, in_dict=in_dict)
        if value.ndim == 1 and not len(value):
            # `torch.tensor([])` is float32 and flat whatever it stands for, so it declares no type.
            return self.values([[]], depth, in_dict=in_dict)
        items = self.array(value, depth + 1, in_dict=in_dict)
        return (
            items.as_one_row() if isinstance(items, Dense) else Lists(items, np.array([len(items)]))
        )

    def _dicts(
        self, values: Sequence[Any], missing: Array | None, depth: int, encode_masks: bool
    ) -> Piece:
        dicts = values if missing is None else [value or {} for value in values]
        keys = dict.fromkeys(chain.from_iterable(dicts))
        if len(keys) > limits.MAX_STRUCT_FIELDS:
            raise Unsupported(limits.MANY_KEYS)
        fields: dict[str, Piece] = {}
        for key in keys:
            try:
                values_at_key = [one.get(key) for one in dicts]
                if encode_masks and key == "masks" and "labels" in keys:
                    rows = [self.masks(x) or self.one(x, 1, in_dict=True) for x in values_at_key]
                    fields[key] = Chain(rows, in_dict=True)
                else:
                    fields[key_name(key)] = self.values(values_at_key, depth + 1, in_dict=True)
            except column_types.TypeConflict as conflict:
                raise column_types.TypeConflict(f"{conflict} under the key {key!r}") from None
        if len(fields) < len(keys):
            raise Unsupported("dict keys that are equal as text, such as 1 and '1'. Rename one")
        return Structs(fields, len(dicts), missing)


def with_one_type(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """Rewrites the two columns whose natural form has no one type into a form that has."""
    role = role_of(name)
    if role is Role.RELEVANCE and all(isinstance(one, Mapping) for one in values):
        # The keys are documents, far too many to be a struct's fields.
        return [[{"id": key, "grade": grade} for key, grade in one.items()] for one in values]
    if role is Role.TARGET and any(issubclass(cls, (list, tuple)) for cls in {*map(type, values)}):
        return [[one] if isinstance(one, str) else one for one in values]  # one reference or more
    return values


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
        if leaf == "string":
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
