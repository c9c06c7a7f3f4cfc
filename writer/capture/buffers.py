"""Copies of logged values, waiting in the buffer. They become Arrow on the background thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.column_types import ColumnType

# The Python objects around a piece count too, or tiny batches would slip past the buffer's bound.
_OVERHEAD_BYTES = 400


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
    """An array whose first dimension is the rows. `wait` blocks until a device has filled it."""

    __slots__ = ("_values", "_wait", "dtype", "nbytes", "shape", "type")

    def __init__(self, values: Array, dtype: str, wait: Callable[[], None] | None = None) -> None:
        self._values, self._wait = values, wait
        self.dtype, self.shape = dtype, values.shape
        self.type = _tensor_type(dtype, values.ndim - 1)
        self.nbytes = values.nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return int(self.shape[0])

    def as_one_row(self) -> Dense:
        return Dense(self._values[None], self.dtype, self._wait)

    def values(self) -> Array:
        if self._wait:
            self._wait()
        return self._values

    def to_arrow(self) -> pa.Array:
        return arrays.from_numpy(arrays.widen(self.values(), self.dtype))

    def widths(self) -> set[int]:
        return set(self.shape[1:][-1:])


class Scalars:
    """Strings, bytes, or Python numbers among which some are None."""

    def __init__(self, array: pa.Array, leaf: str) -> None:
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
        self._items, self._lengths, self._missing = items, lengths, missing
        self.type: ColumnType = {"list": items.type}
        self.nbytes = items.nbytes + lengths.nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return len(self._lengths)

    def to_arrow(self) -> pa.Array:
        return arrays.lists_of(self._items.to_arrow(), self._lengths, _mask(self._missing))

    def widths(self) -> set[int]:
        if column_types.unnest(self.type)[1] > 1:
            return self._items.widths()
        return set() if self._items.type == "null" else set(self._lengths.tolist())


class Structs:
    """A dict for each row, stored as one piece for each key."""

    def __init__(self, fields: dict[str, Piece], rows: int, missing: Array | None = None) -> None:
        self._fields, self._rows, self._missing = fields, rows, missing
        self.type: ColumnType = {"struct": {key: piece.type for key, piece in fields.items()}}
        self.nbytes = sum(piece.nbytes for piece in fields.values()) + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return self._rows

    def to_arrow(self) -> pa.Array:
        fields = {key: piece.to_arrow() for key, piece in self._fields.items()}
        fields = fields or {column_types.NO_KEYS: pa.nulls(self._rows)}
        return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=_mask(self._missing))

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


def stack(pieces: Sequence[Piece]) -> Dense | None:
    """The pieces as one array, if all their rows have one shape and dtype."""
    dense = []
    for piece in pieces:
        for part in piece.pieces if isinstance(piece, Chain) else (piece,):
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
    return pa.concat_arrays([arrays.conform(piece.to_arrow(), wanted) for piece in pieces])


def _mask(missing: Array | None) -> pa.Array | None:
    return None if missing is None else arrays.from_numpy(missing)
