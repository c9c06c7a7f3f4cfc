"""A shard's rows, as a metric's `statistics` function sees them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.shards import INDEX

Shared = TypeVar("Shared")


class Sharing:
    """Lets several metrics use one piece of work."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        if key not in self._shared:
            self._shared[key] = compute()
        found: Shared = self._shared[key]
        return found


class Rows(Sharing):
    """Names are relative to the head. `extra/page` also reaches into a column of dicts."""

    def __init__(self, columns: Mapping[str, pa.Array], head: str = "") -> None:
        super().__init__()
        self._columns = columns
        self._prefix = f"{head}/" if head else ""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def index(self) -> pa.Array:
        return self._columns[INDEX]

    def arrow(self, name: str) -> pa.Array:
        path, keys = self._prefix + name, list[str]()
        while path not in self._columns:
            if "/" not in path:
                raise KeyError(f"there is no column {self._prefix + name!r}")
            path, _, key = path.rpartition("/")
            keys.insert(0, key)
        column = self._columns[path]
        for key in keys:
            column = field_of(column, key)
        return column

    def values(self, name: str) -> list[Any]:
        """Python values, one a row."""
        return list(self.arrow(name).to_pylist())

    def array(self, name: str) -> Array:
        """A read-only array of numbers, rows first. Every row must have the same shape."""
        array = regular_array(self.arrow(name))
        if array is None:
            raise BadData(
                f"column {self._prefix + name!r} must hold numbers of one shape for every sample."
            )
        return array

    def flat(self, name: str) -> tuple[Array, Array]:
        """All the column's numbers end to end, and how many belong to each row."""
        values, counts = flatten(self.arrow(name))
        return arrays.to_numpy(values), counts

    def refuse(self, row: int, name: str, problem: str) -> NoReturn:
        """Fail the evaluation over one sample's value."""
        sample = ids_at(self.index, np.array([row]))[0]
        raise BadData(f"id {sample!r}: column {self._prefix + name!r} {problem}")

    def require_same_shape(self, first: str, second: str) -> None:
        left, right, counts = self.arrow(first), self.arrow(second), np.ones(len(self), np.int64)
        while pa.types.is_list(left.type) or pa.types.is_list(right.type):
            (left, lengths), (right, others) = _unwrap(left), _unwrap(right)
            if (unequal := np.flatnonzero(lengths != others)).size:
                at = unequal[0]
                self.refuse(
                    owner_of(at, counts),
                    first,
                    f"has a dimension of {lengths[at]} where {second!r} has {others[at]}. "
                    "Give both the same shape.",
                )
            counts = sum_by_row(lengths, counts)


def field_of(structs: pa.Array, key: str) -> pa.Array:
    """One key's values from an array of dicts: all null if no dict has that key."""
    if not pa.types.is_struct(structs.type) or key not in structs.type.names:
        return pa.nulls(len(structs))
    return structs.flatten()[structs.type.get_field_index(key)]


def flatten(column: pa.Array) -> tuple[pa.Array, Array]:
    """What lies inside all the lists, and how much of it belongs to each row."""
    counts = np.ones(len(column), np.int64)
    while pa.types.is_list(column.type):
        column, lengths = _unwrap(column)
        counts = sum_by_row(lengths, counts)
    return column, counts


def regular_array(column: pa.Array, *, allow_null: bool = True) -> Array | None:
    """The column as one NumPy array, or None if it is ragged or not numeric."""
    shape = [len(column)]
    while pa.types.is_list(column.type):
        if column.null_count and not allow_null:
            return None
        column, lengths = _unwrap(column)
        if (lengths != lengths[:1]).any():
            return None
        shape.append(int(lengths[0]) if len(lengths) else 0)
    if (column.null_count or pa.types.is_null(column.type)) and not allow_null:
        return None
    if not (pa.types.is_primitive(column.type) or pa.types.is_null(column.type)):
        return None
    return arrays.to_numpy(column).reshape(shape)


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
    """Arrow's `take` copies a list's items one by one, and its import takes a tenth of a second."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return column.slice(int(rows[0]), len(rows))
    if (array := regular_array(column, allow_null=False)) is not None:
        return arrays.from_numpy(array.take(rows, axis=0))
    return column.take(arrays.from_numpy(rows))


def ids_at(index: pa.Array, rows: Array) -> list[Any]:
    """The ids as they were logged: integers, strings or tuples."""
    ids = take_rows(index, rows).to_pylist()
    return [tuple(one.values()) if isinstance(one, dict) else one for one in ids]


def _unwrap(column: pa.Array) -> tuple[pa.Array, Array]:
    if pa.types.is_list(column.type):
        offsets = arrays.to_numpy(column.offsets)
        if column.null_count or not len(column):
            return column.flatten(), np.diff(offsets)
        # The same as `flatten`, which would import pyarrow.compute.
        return column.values.slice(offsets[0], offsets[-1] - offsets[0]), np.diff(offsets)
    return column, np.ones(len(column), np.int32)
