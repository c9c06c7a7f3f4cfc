"""Rows that belong together: an id's draws, a query's documents, or one value of a column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from writer.format import arrays
from writer.format.arrays import Array


@dataclass(frozen=True)
class Groups:
    """Cuts rows into consecutive groups of these sizes."""

    sizes: Array

    @staticmethod
    def of_equal(keys: pa.Array, within: Groups | None = None) -> Groups:
        """Groups each run of equal keys. No group crosses a border of `within`."""
        if not len(keys):
            return Groups(np.zeros(0, np.int64))
        is_first = np.concatenate([[True], _differs_from_previous(keys)])
        if within:
            is_first[within.starts] = True
        return Groups(np.diff(np.flatnonzero(is_first), append=len(keys)))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def ends(self) -> Array:
        return np.cumsum(self.sizes)

    @cached_property
    def starts(self) -> Array:
        return np.asarray(self.ends - self.sizes)

    def holding(self, rows: Array) -> Array:
        """Returns the group of each of these rows."""
        return np.searchsorted(self.ends, rows, "right")

    def take(self, chosen: Array) -> tuple[Array, Groups]:
        """Returns the rows of the chosen groups, which may repeat, and how those are grouped."""
        taken = Groups(self.sizes[chosen])
        shifts = np.repeat(self.starts[chosen] - taken.starts, taken.sizes)
        return np.arange(len(shifts)) + shifts, taken


@dataclass(frozen=True)
class Keys:
    """One column's value in each row, as a number below `count` that is ordered as the values are.

    `values` has the value of each number. A resample's copies of a value have none.
    """

    codes: Array
    count: int
    values: pa.Array | None = None

    def take(self, rows: Array) -> Keys:
        return Keys(self.codes.take(rows), self.count, self.values)

    def sums(self, values: Array | None = None) -> Array:
        """Adds up a number for each row, or else counts the rows, for each value."""
        return np.bincount(self.codes, values, self.count)

    def arranged(self) -> tuple[Array, Groups]:
        """Returns the rows by value and then in their own order, and those of each value."""
        sizes = self.sums()
        return stable_order(self.codes, self.count), Groups(sizes[sizes > 0])


def stable_order(codes: Array, count: int) -> Array:
    """Equals a stable `argsort` of numbers below `count`, which is several times slower."""
    bits = len(codes).bit_length()
    if count.bit_length() + bits > 62:
        return np.argsort(codes, kind="stable")
    packed = np.left_shift(codes, bits, dtype=np.int64) | np.arange(len(codes))
    packed.sort()
    return np.asarray(packed & ((1 << bits) - 1))


def queries_in(index: pa.Array) -> pa.Array:
    """Returns the query of each (query, document) id."""
    return index.flatten()[0]


def _differs_from_previous(keys: pa.Array) -> Array:
    if pa.types.is_struct(keys.type):
        return np.asarray(np.any([_differs_from_previous(part) for part in keys.flatten()], axis=0))
    values = arrays.to_numpy(
        keys if pa.types.is_integer(keys.type) else keys.dictionary_encode().indices
    )
    return np.asarray(values[1:] != values[:-1])
