"""Cuts and joins columns that are NumPy or Arrow arrays, in a form that is cheap to put aside."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.metrics.samples import joined
from writer.format.arrays import Array, take_rows

Table: TypeAlias = Mapping[Hashable, Any]


def taken(values: Any, rows: Array | slice) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows] if isinstance(rows, slice) else values.take(rows, axis=0)
    # Joining copies a slice, which would otherwise be pickled with all the rows around it.
    some = values[rows] if isinstance(rows, slice) else take_rows(values, rows)
    return pa.concat_arrays([some]) if some.get_total_buffer_size() > some.nbytes + 64 else some


def joined_tables(tables: Sequence[Table]) -> dict[Hashable, Any]:
    return {name: joined([table[name] for table in tables]) for name in tables[0]}


def divided(table: Table, codes: Array, bounds: Array) -> list[Table | None]:
    """Divides rows by where their codes lie among `bounds`, and keeps their order in each part."""
    if not len(codes):
        return [None] * (len(bounds) + 1)
    order = None
    if (codes[1:] >= codes[:-1]).all():
        cuts = codes.searchsorted(bounds)
    else:
        parts = bounds.searchsorted(codes, "right").astype(np.min_scalar_type(len(bounds)))
        order = np.argsort(parts, kind="stable")
        cuts = np.cumsum(np.bincount(parts, minlength=len(bounds) + 1))[:-1]

    def part(start: int, stop: int) -> Table:
        rows = slice(start, stop) if order is None else order[start:stop]
        return {name: taken(values, rows) for name, values in table.items()}

    edges = pairwise([0, *cuts.tolist(), len(codes)])
    return [part(start, stop) if start < stop else None for start, stop in edges]
