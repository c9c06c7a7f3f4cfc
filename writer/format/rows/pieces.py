"""Copies of logged values, waiting in the buffer. They become Arrow on the background thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.column_types import ColumnType

# The Python objects around a piece count too, or tiny batches would slip past the buffer's bound.
_OVERHEAD_BYTES = 400

Kind = TypeVar("Kind")


class Unsupported(ValueError):
    """Raised for a value that cannot be stored. The caller adds the column's name."""


class Piece(Protocol):
    """Some consecutive values of one column."""

    type: ColumnType
    nbytes: int

    def __len__(self) -> int: ...

    def to_arrow(self) -> pa.Array: ...

    def widths(self) -> set[int]:
        """The sizes that the last dimension takes. Empty if each value is a scalar."""


_tensor_type = cache(column_types.nested)


class Dense:
    """An array whose first dimension is the rows."""

    __slots__ = ("_values", "dtype", "nbytes", "shape", "type")
    is_filled = True  # whether the values can be read without waiting for a device

    def __init__(self, values: Array, dtype: str) -> None:
        self._values = values
        self.dtype, self.shape = dtype, values.shape
        self.type = _tensor_type(dtype, values.ndim - 1)
        self.nbytes = values.nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return int(self.shape[0])

    def as_one_row(self) -> Dense:
        return Dense(self._values[None], self.dtype)

    def values(self) -> Array:
        return self._values

    def to_arrow(self) -> pa.Array:
        return arrays.from_numpy(arrays.widen(self.values(), self.dtype))

    def widths(self) -> set[int]:
        return set(self.shape[1:][-1:])


class Arriving(Dense):
    """An array on its way from a device. `fetch` waits for it, and returns its values flat."""

    __slots__ = ("_fetch",)
    is_filled = False

    def __init__(
        self, shape: tuple[int, ...], dtype: str, nbytes: int, fetch: Callable[[], Array]
    ) -> None:
        self.dtype, self.shape, self._fetch = dtype, shape, fetch
        self.type = _tensor_type(dtype, len(shape) - 1)
        self.nbytes = nbytes + _OVERHEAD_BYTES

    def as_one_row(self) -> Dense:
        return Arriving((1, *self.shape), self.dtype, self.nbytes - _OVERHEAD_BYTES, self._fetch)

    def values(self) -> Array:
        return self._fetch().reshape(self.shape)


class Scalars:
    """Values that are in Arrow already: strings, bytes, or numbers among which some are None."""

    def __init__(self, array: pa.Array, leaf: ColumnType) -> None:
        self._array = array
        self.type: ColumnType = leaf
        self.nbytes: int = array.nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return len(self._array)

    def to_arrow(self) -> pa.Array:
        return self._array

    def widths(self) -> set[int]:
        return set()


class Lists:
    """A list for each row, stored as all the items and each list's length."""

    def __init__(self, items: Piece, lengths: Array, missing: Array | None = None) -> None:
        self.items, self.lengths, self.missing = items, lengths, missing
        self.type: ColumnType = {"list": items.type}
        self.nbytes = items.nbytes + lengths.nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return len(self.lengths)

    def to_arrow(self) -> pa.Array:
        return arrays.lists_of(self.items.to_arrow(), self.lengths, _mask(self.missing))

    def widths(self) -> set[int]:
        if column_types.unnest(self.type)[1] > 1:
            return self.items.widths()
        return set() if self.items.type == "null" else set(self.lengths.tolist())


class Structs:
    """A dict for each row, stored as one piece for each key."""

    def __init__(self, fields: dict[str, Piece], rows: int, missing: Array | None = None) -> None:
        self.fields, self._rows, self.missing = fields, rows, missing
        self.type: ColumnType = {"struct": {key: piece.type for key, piece in fields.items()}}
        self.nbytes = sum(piece.nbytes for piece in fields.values()) + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return self._rows

    def to_arrow(self) -> pa.Array:
        fields = {key: piece.to_arrow() for key, piece in self.fields.items()}
        fields = fields or {column_types.NO_KEYS: pa.nulls(self._rows)}
        return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=_mask(self.missing))

    def widths(self) -> set[int]:
        return set()


class Chain:
    """Pieces one after another, such as tensors of different shapes."""

    def __init__(self, pieces: Sequence[Piece], *, in_dict: bool = False) -> None:
        self.pieces = pieces
        self.type: ColumnType = "null"
        for piece in pieces:
            self.type = column_types.unify(self.type, piece.type, in_dict=in_dict)
        self.nbytes = sum(piece.nbytes for piece in pieces)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def to_arrow(self) -> pa.Array:
        return join(self.pieces, self.type)

    def widths(self) -> set[int]:
        return set().union(*(piece.widths() for piece in self.pieces))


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
    dense = []
    for piece in pieces:
        for part in parts_of(piece):
            if not isinstance(part, Dense):
                return None
            dense.append(part)
    if len({(part.dtype, part.shape[1:]) for part in dense}) != 1:
        return None
    if len(dense) == 1:
        return dense[0]
    return Dense(np.concatenate([part.values() for part in dense]), dense[0].dtype)


def join(pieces: Sequence[Piece], column_type: ColumnType) -> pa.Array:
    wanted = column_types.to_arrow(column_type, stored=True)
    if (stacked := stack(pieces)) is not None:
        return arrays.conform(stacked.to_arrow(), wanted)
    if column_types.fields_of(column_type) and len(dicts := _only(Structs, pieces)) == len(pieces):
        return _join_dicts(dicts, column_type)
    if len(lists := _only(Lists, pieces)) == len(pieces) and isinstance(column_type, dict):
        items = join([one.items for one in lists], column_type["list"])
        lengths = np.concatenate([one.lengths for one in lists])
        return arrays.lists_of(items, lengths, _joined_mask(lists))
    return pa.concat_arrays([arrays.conform(piece.to_arrow(), wanted) for piece in pieces])


def _only(kind: type[Kind], pieces: Sequence[Piece]) -> list[Kind]:
    return [piece for piece in pieces if isinstance(piece, kind)]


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
    fields = [join(parts[key], types[key]) for key in types]
    return pa.StructArray.from_arrays(fields, [*types], mask=_joined_mask(pieces))


def _joined_mask(pieces: Sequence[Lists | Structs]) -> pa.Array | None:
    if all(one.missing is None for one in pieces):
        return None
    masks = [np.zeros(len(one), bool) if one.missing is None else one.missing for one in pieces]
    return _mask(np.concatenate(masks))


def _mask(missing: Array | None) -> pa.Array | None:
    return None if missing is None else arrays.from_numpy(missing)
