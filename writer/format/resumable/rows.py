"""A shard's rows as Arrow arrays, for the few times that a worker reads any back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.columns import DRAW, INDEX
from writer.format.records import Layout
from writer.format.resumable.ids import Id
from writer.format.shards import decode_shard, encode_shard


@dataclass(frozen=True)
class Rows:
    """Each column, and how many rows each `log` call had."""

    columns: dict[str, pa.Array]
    batch_rows: Array

    @staticmethod
    def decode(data: bytes | memoryview, layout: Layout) -> Rows:
        """Reads a shard, with the types of a `layout` that is at least as wide as its own."""
        types = {INDEX: layout.index, **layout.columns}
        columns, batch_rows = decode_shard(bytes(data), [*types, *layout.batch_values])
        for name, kind in types.items():
            columns[name] = arrays.conform(columns[name], column_types.to_arrow(kind, stored=True))
        return Rows(columns, batch_rows)

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        columns = {
            name: pa.concat_arrays([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        return Rows(columns, np.concatenate([part.batch_rows for part in parts]))

    @property
    def ids(self) -> list[Id]:
        return arrays.ids_at(self.columns[INDEX], np.arange(len(self.columns[INDEX])))

    @property
    def draws(self) -> list[int] | None:
        return self.columns[DRAW].to_pylist() if DRAW in self.columns else None

    @property
    def batches(self) -> Array:
        """The number of each row's batch."""
        return np.repeat(np.arange(len(self.batch_rows)), self.batch_rows)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def one_row(self, at: int, names: Iterable[str]) -> dict[str, pa.Array]:
        return {name: arrays.take_rows(self.columns[name], np.array([at])) for name in names}

    def where(self, is_kept: Array) -> Rows:
        rows, counts = np.flatnonzero(is_kept), np.bincount(self.batches[is_kept])
        columns = {name: arrays.take_rows(one, rows) for name, one in self.columns.items()}
        return Rows(columns, counts[counts > 0])

    def encode(self, layout: Layout) -> memoryview:
        return encode_shard(self.columns, self.batch_rows.tolist(), layout)
