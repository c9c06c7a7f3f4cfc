"""Reads one shard, and verifies it against the record that lists it."""

from __future__ import annotations

import errno
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from aggregator.shards.tensor_parts import join_parts, misaligned
from writer.errors import EvaluationFailed
from writer.format import arrays, column_types, paths
from writer.format.arrays import Array
from writer.format.columns import INDEX
from writer.format.records import Layout, Shard, crc32
from writer.format.shards import decode_shard
from writer.storage.buckets.limits import StoreUnavailable
from writer.storage.folder import Folder

Columns = dict[str, pa.Array]


class TransientFailure(EvaluationFailed):
    """A file cannot be read just now. On NFS, a shard may appear after its marker."""


def is_transient(error: OSError) -> bool:
    return error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO, errno.ETIMEDOUT)


@dataclass(frozen=True)
class ShardFile:
    """One listed shard, and where its rows lie among its segment's."""

    folder: Folder
    rank: int
    listed: Shard
    first_row: int = 0
    # The shards of each rank that holds a further slice of these rows.
    partners: Sequence[Sequence[ShardFile]] = ()
    # The file's bytes, where the caller has just read them.
    data: bytes | None = None
    # The scorers' columns for these rows, which are read as if they had been logged.
    verdicts: Columns = field(default_factory=dict)

    @property
    def memory_bytes(self) -> int:
        added: int = sum(column.nbytes for column in self.verdicts.values())
        return self.listed.memory_bytes * (1 + len(self.partners)) + added

    def read(self, layout: Layout, names: Collection[str]) -> tuple[Columns, Array]:
        """Reads the named columns, whole, and the rows of each batch. It checks the checksum."""
        logged = [name for name in names if name not in self.verdicts]
        columns, batch_rows = self._read_logged(layout, logged or [INDEX])
        columns.update(self.verdicts)
        return {name: columns[name] for name in names}, batch_rows

    def _read_logged(self, layout: Layout, names: Collection[str]) -> tuple[Columns, Array]:
        if not (self.partners and layout.slicing):
            return self._read_own(layout, names)
        axes = {name: axis for name, axis in layout.slicing.axes.items() if name in names}
        columns, batch_rows = self._read_own(layout, list(dict.fromkeys([INDEX, *names])))
        others = [self._read_beside(shards, layout, [INDEX, *axes]) for shards in self.partners]
        if not all(other[INDEX].equals(columns[INDEX]) for other in others):
            raise misaligned([self.rank, *(shards[0].rank for shards in self.partners)])
        for name, axis in axes.items():
            columns[name] = join_parts([columns[name], *(other[name] for other in others)], axis)
        return columns, batch_rows

    def _read_beside(
        self, shards: Sequence[ShardFile], layout: Layout, names: list[str]
    ) -> Columns:
        """Reads our rows from another rank, whose shards may end at other rows than ours."""
        start, stop = self.first_row, self.first_row + self.listed.rows
        overlapping = [one for one in shards if start - one.listed.rows < one.first_row < stop]
        parts = [one._read_own(layout, names)[0] for one in overlapping]
        skipped = start - overlapping[0].first_row
        joined = {name: pa.chunked_array([part[name] for part in parts]) for name in names}
        return {
            n: arrays.single(column.slice(skipped, stop - start)) for n, column in joined.items()
        }

    def _read_own(self, layout: Layout, names: Collection[str]) -> tuple[Columns, Array]:
        data = self.data or self._read_verified()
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
            raise self._failure("is missing", TransientFailure) from None
        except StoreUnavailable:
            raise
        except OSError as error:
            what = "was altered" if error.errno == errno.EFBIG else "cannot be read"
            kind = TransientFailure if is_transient(error) else EvaluationFailed
            raise self._failure(f"{what}: {error.strerror or error}", kind) from error
        if len(data) < self.listed.bytes:
            raise self._failure(f"is short: {len(data):,} of {self.listed.bytes:,} bytes")
        if crc32(data) != self.listed.crc32:
            raise self._failure("was altered: its checksum does not match the marker")
        return data

    def _failure(
        self, what: str, kind: type[EvaluationFailed] = EvaluationFailed
    ) -> EvaluationFailed:
        if paths.is_resumable(self.folder.name):
            return kind(
                f"Shard {self.listed.file} {what}. Restore it. Or run the job with a new resume= "
                "and with reuse= as the old value, which does only this shard's samples again."
            )
        return kind(
            f"Shard {self.listed.file} of rank {self.rank} {what}. "
            "Restore it, or run the evaluation again."
        )
