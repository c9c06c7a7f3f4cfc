"""Copies of logged values, waiting in the buffer. They become Arrow on the background thread."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Protocol

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.column_types import ColumnType

# The Python objects around a piece count too, or tiny batches would slip past the buffer's bound.
OVERHEAD_BYTES = 400


class Unsupported(ValueError):
    """Raised for a value that cannot be stored. The caller adds the column's name."""


class Piece:
    """Some consecutive values of one column."""

    __slots__ = ("nbytes", "rows", "type")
    type: ColumnType
    nbytes: int
    rows: int

    def __len__(self) -> int:
        return self.rows

    def to_arrow(self) -> pa.Array:
        return join([self], self.type)


class Arriving(Protocol):
    """An array on its way from a device. `reshape` waits for it."""

    shape: tuple[int, ...]
    nbytes: int

    def reshape(self, shape: tuple[int, ...], /) -> Array: ...


_tensor_type = cache(column_types.nested)


class Dense(Piece):
    """An array whose first dimension is the rows, in its own shape or in another."""

    __slots__ = ("_values", "dtype", "shape")

    def __init__(self, values: Array | Arriving, dtype: str, shape: tuple[int, ...] = ()) -> None:
        self._values, self.dtype = values, dtype
        self.shape = shape = shape or values.shape
        self.type = _tensor_type(dtype, len(shape) - 1)
        self.rows, self.nbytes = shape[0], values.nbytes + OVERHEAD_BYTES

    @property
    def is_filled(self) -> bool:
        """Whether the values can be read without waiting for a device."""
        return isinstance(self._values, np.ndarray)

    def as_one_row(self) -> Dense:
        return Dense(self._values, self.dtype, (1, *self.shape))

    def values(self) -> Array:
        return self._values.reshape(self.shape)

    def to_arrow(self) -> pa.Array:
        return arrays.from_numpy(arrays.widen(self.values(), self.dtype))


class Scalars(Piece):
    """Values that are in Arrow already: strings, bytes, or numbers among which some are None."""

    def __init__(self, array: pa.Array, leaf: ColumnType) -> None:
        self._array, self.type = array, leaf
        self.rows, self.nbytes = len(array), array.nbytes + OVERHEAD_BYTES

    def to_arrow(self) -> pa.Array:
        return self._array


class Lists(Piece):
    """A list for each row, stored as all the items and each list's length."""

    def __init__(self, items: Piece, lengths: Array, missing: Array | None = None) -> None:
        self.items, self.lengths, self.missing = items, lengths, missing
        self.type = {"list": items.type}
        self.rows, self.nbytes = len(lengths), items.nbytes + lengths.nbytes + OVERHEAD_BYTES


class Structs(Piece):
    """A dict for each row, stored as one piece for each key."""

    def __init__(self, fields: dict[str, Piece], rows: int, missing: Array | None = None) -> None:
        self.fields, self.rows, self.missing = fields, rows, missing
        self.type = {"struct": {key: piece.type for key, piece in fields.items()}}
        self.nbytes = sum(piece.nbytes for piece in fields.values()) + OVERHEAD_BYTES


class Chain(Piece):
    """Pieces one after another, such as tensors of different shapes."""

    def __init__(self, pieces: Sequence[Piece], *, in_dict: bool = False) -> None:
        self.pieces, self.type, self.rows, self.nbytes = pieces, "null", 0, 0
        for piece in pieces:
            self.type = column_types.unify(self.type, piece.type, in_dict=in_dict)
            self.rows += piece.rows
            self.nbytes += piece.nbytes

    def to_arrow(self) -> pa.Array:
        return join(self.pieces, self.type)


def widths_of(piece: Piece) -> set[int]:
    """The sizes that the last dimension takes. Empty if each value is a scalar or a dict."""
    if isinstance(piece, Dense):
        return set(piece.shape[1:][-1:])
    if isinstance(piece, Chain):
        return set().union(*map(widths_of, piece.pieces))
    if not isinstance(piece, Lists) or piece.items.type == "null":
        return set()
    is_innermost = column_types.unnest(piece.type)[1] == 1
    return set(piece.lengths.tolist()) if is_innermost else widths_of(piece.items)


def parts_of(piece: Piece) -> Sequence[Piece]:
    return piece.pieces if isinstance(piece, Chain) else (piece,)


def arrays_in(piece: Piece) -> Iterator[Dense]:
    """Every array inside the piece, however deep."""
    if isinstance(piece, Dense):
        yield piece
    elif isinstance(piece, Lists):
        yield from arrays_in(piece.items)
    elif isinstance(piece, Chain | Structs):
        for inner in piece.pieces if isinstance(piece, Chain) else piece.fields.values():
            yield from arrays_in(inner)


def count_values(piece: Piece) -> int:
    """The most values that one Arrow array of this piece will have."""
    if isinstance(piece, Structs):
        return max(map(count_values, piece.fields.values()), default=0)
    return sum(math.prod(array.shape) for array in arrays_in(piece))


def bytes_of_absent_keys(piece: Piece, column_type: ColumnType) -> int:
    """The memory that the piece gains once its dicts have a null for each key of the column."""
    if piece.type == column_type or not isinstance(column_type, dict):
        return 0
    if isinstance(piece, Chain):
        return sum(bytes_of_absent_keys(part, column_type) for part in piece.pieces)
    if isinstance(piece, Lists):
        return bytes_of_absent_keys(piece.items, column_type["list"])
    wanted = column_types.fields_of(column_type)
    fields = piece.fields if isinstance(piece, Structs) else {}
    inside = sum(bytes_of_absent_keys(field, wanted[key]) for key, field in fields.items())
    return inside + 8 * len(piece) * (len(wanted) - len(fields))


def stack(pieces: Sequence[Piece]) -> Dense | None:
    """The pieces as one array, if all their rows have one shape and dtype."""
    parts = [part for piece in pieces for part in parts_of(piece)]
    dense = [part for part in parts if isinstance(part, Dense)]
    if len(dense) < len(parts) or len({(part.dtype, part.shape[1:]) for part in dense}) != 1:
        return None
    if len(dense) == 1:
        return dense[0]
    return Dense(np.concatenate([part.values() for part in dense]), dense[0].dtype)


def join(pieces: Sequence[Piece], column_type: ColumnType) -> pa.Array:
    """The pieces as one Arrow array, of a type that holds each of theirs."""
    if isinstance(column_type, dict):
        dicts = [piece for piece in pieces if isinstance(piece, Structs)]
        if "struct" in column_type and len(dicts) == len(pieces):
            return _join_dicts(dicts, column_type)
        lists = [piece for piece in pieces if isinstance(piece, Lists)]
        if len(lists) == len(pieces):
            items = join([one.items for one in lists], column_type["list"])
            lengths = np.concatenate([one.lengths for one in lists])
            return arrays.lists_of(items, lengths, _joined_mask(lists))
    wanted = column_types.to_arrow(column_type, stored=True)
    if (stacked := stack(pieces)) is not None:
        return arrays.conform(stacked.to_arrow(), wanted)
    converted = [arrays.conform(piece.to_arrow(), wanted) for piece in pieces]
    return converted[0] if len(converted) == 1 else pa.concat_arrays(converted)


def _join_dicts(pieces: Sequence[Structs], column_type: ColumnType) -> pa.Array:
    """Joins a key at a time, so that a key costs nothing for each batch that lacks it."""
    types = column_types.fields_of(column_type)
    parts: dict[str, list[Piece]] = {key: [] for key in types}
    ends, rows = dict.fromkeys(types, 0), 0

    def pad(key: str) -> None:
        if ends[key] < rows:
            parts[key].append(Scalars(pa.nulls(rows - ends[key]), "null"))

    for piece in pieces:
        for key, field in piece.fields.items():
            pad(key)
            parts[key].append(field)
            ends[key] = rows + len(piece)
        rows += len(piece)
    for key in types:
        pad(key)
    fields = {key: join(parts[key], types[key]) for key in types}
    fields = fields or {column_types.NO_KEYS: pa.nulls(rows)}
    return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=_joined_mask(pieces))


def _joined_mask(pieces: Sequence[Lists | Structs]) -> pa.Array | None:
    if all(one.missing is None for one in pieces):
        return None
    masks = [np.zeros(len(one), bool) if one.missing is None else one.missing for one in pieces]
    return arrays.from_numpy(np.concatenate(masks))
