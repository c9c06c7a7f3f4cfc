"""A committed evaluation: the shards that its markers list, and verified access to them.

Rows are numbered through all shards, by rank and then in the order logged.
"""

from __future__ import annotations

import errno
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from writer.errors import EvaluationFailed
from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.records import Layout, Marker, Shard, crc32
from writer.format.shards import INDEX, decode_shard
from writer.format.storage import Folder

Columns = dict[str, pa.Array]


class MissingShard(EvaluationFailed):
    """On NFS, a shard can become visible after the marker that lists it."""


@dataclass(frozen=True)
class ShardFile:
    folder: Folder
    rank: int
    listed: Shard

    def read(self, layout: Layout, names: Collection[str]) -> tuple[Columns, Array]:
        """The named columns, and the rows of each batch. Every read checks the checksum."""
        data = self._read_verified()
        try:
            columns, batch_rows = decode_shard(data, names)
            rows = {int(batch_rows.sum()), *map(len, columns.values())}
            if rows != {self.listed.rows} or batch_rows.min() < 1:
                raise ValueError(f"the marker lists {self.listed.rows} rows")
            types = {INDEX: layout.index, **layout.columns}
            for name in columns.keys() & types.keys():
                columns[name] = arrays.conform(columns[name], column_types.to_arrow(types[name]))
        except (pa.ArrowException, ValueError, TypeError, KeyError, OSError) as error:
            raise self._failure(f"does not hold what its marker says ({error})") from error
        return columns, batch_rows

    def _read_verified(self) -> bytes:
        try:
            data = self.folder.read(self.listed.file, self.listed.bytes)
        except FileNotFoundError:
            raise self._failure("is missing", MissingShard) from None
        except OSError as error:
            what = "was altered" if error.errno == errno.EFBIG else "cannot be read"
            raise self._failure(f"{what}: {error.strerror or error}") from error
        if len(data) < self.listed.bytes:
            raise self._failure(f"is short: {len(data):,} of {self.listed.bytes:,} bytes")
        if crc32(data) != self.listed.crc32:
            raise self._failure("was altered: its checksum does not match the marker")
        return data

    def _failure(
        self, what: str, kind: type[EvaluationFailed] = EvaluationFailed
    ) -> EvaluationFailed:
        return kind(
            f"Shard {self.listed.file} of rank {self.rank} {what}. "
            "Restore it, or run the evaluation again."
        )


@dataclass(frozen=True)
class Evaluation:
    folder: Folder
    markers: Sequence[Marker]
    layout: Layout
    digest: str

    @property
    def world_size(self) -> int:
        return len(self.markers)

    @property
    def size(self) -> int | None:
        return self.markers[0].size

    @cached_property
    def shards(self) -> list[ShardFile]:
        return [ShardFile(self.folder, m.rank, shard) for m in self.markers for shard in m.shards]

    @cached_property
    def shard_starts(self) -> Array:
        """Each shard's first row, then the number of rows."""
        return np.cumsum([0, *(shard.listed.rows for shard in self.shards)])

    @cached_property
    def rank_starts(self) -> Array:
        """Each rank's first row, then the number of rows."""
        return np.cumsum([0, *(sum(shard.rows for shard in m.shards) for m in self.markers)])

    def ranks_of(self, rows: Array) -> Array:
        return np.searchsorted(self.rank_starts, rows, "right") - 1
