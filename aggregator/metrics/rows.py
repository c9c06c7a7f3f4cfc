"""A shard's rows, as a metric's `statistics` function sees them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData
from writer.format import arrays
from writer.format.arrays import (
    Array,
    field_of,
    flatten,
    ids_at,
    owner_of,
    regular_array,
    sum_by_row,
    unwrap,
)
from writer.format.columns import INDEX, join_name, split_name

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
    """Some logged rows. Names are relative to the head, and `extra/page` reaches into dicts."""

    def __init__(self, columns: Mapping[str, pa.Array], head: str = "") -> None:
        super().__init__()
        self._columns = columns
        self._head, self._prefix = head, join_name(head, "")

    def __reduce__(self) -> tuple[Any, ...]:
        # Joining copies a slice, which would otherwise be pickled with all the rows around it.
        return Rows, ({k: pa.concat_arrays([v]) for k, v in self._columns.items()}, self._head)

    def slice(self, start: int, length: int) -> Rows:
        return Rows({k: v.slice(start, length) for k, v in self._columns.items()}, self._head)

    def with_columns(self, replaced: Mapping[str, pa.Array]) -> Rows:
        """Replaces those of the columns and dict keys, by their whole names, that are here."""
        columns = {name: _replace(name, one, replaced) for name, one in self._columns.items()}
        return Rows(columns, self._head)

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
            path, key = split_name(path)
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
            (left, lengths), (right, others) = unwrap(left), unwrap(right)
            if (unequal := np.flatnonzero(lengths != others)).size:
                at = unequal[0]
                self.refuse(
                    owner_of(at, counts),
                    first,
                    f"has a dimension of {lengths[at]} where {second!r} has {others[at]}. "
                    "Give both the same shape.",
                )
            counts = sum_by_row(lengths, counts)


def _replace(name: str, column: pa.Array, replaced: Mapping[str, pa.Array]) -> pa.Array:
    if name in replaced:
        return replaced[name]
    if not (pa.types.is_struct(column.type) and any(n.startswith(f"{name}/") for n in replaced)):
        return column
    fields = zip(column.type.names, column.flatten(), strict=True)
    values = [_replace(f"{name}/{key}", field, replaced) for key, field in fields]
    return pa.StructArray.from_arrays(values, column.type.names)
