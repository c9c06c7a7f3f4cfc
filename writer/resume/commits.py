"""Stores a worker's shards, and lists each in its record as soon as it is written.

A commit every half minute would make millions of small shards in a day on a large cluster. So a
commit now and then writes the worker's last few small shards again, from memory, as one.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from writer.capture.batch import Batch
from writer.commit.encode import encode_batches
from writer.format import paths
from writer.format.columns import DRAW
from writer.format.records import Layout, Shard, crc32, encode_record, replace_record
from writer.format.resumable.ids import Id
from writer.format.resumable.records import Commits, Committed
from writer.format.resumable.rows import Rows
from writer.resume.ids import values_of
from writer.storage.folder import Folder

AFTER_FAILURE = (
    "What was committed before is kept. Check the space and permissions there, then run the job "
    "again to do what is left."
)
# The seal lists every shard, and must stay readable.
MAX_RECORDS, _SHARDS_A_RECORD = 65_536, 128
_RECORD_BYTES = 256 << 10
MERGED_AT_ONCE, _MERGEABLE_BYTES, _MERGEABLE_MEMORY_BYTES = 8, 256 << 10, 1 << 20
# Far longer than a file system caches a listing, so no reader still has a record that lists it.
KEEP_MERGED_SECONDS = 600.0


class DrawCounter:
    """Finds the ids whose last draw has arrived, and which commits their draws are in."""

    def __init__(self, draws: int | None) -> None:
        self._draws = draws or 1
        self._unfinished: dict[Id, tuple[set[int], set[int]]] = {}

    def add(
        self, ids: list[Id], draws: Sequence[int] | None, commit: int = 0
    ) -> tuple[list[Id], set[int]]:
        """Returns the ids that these rows finish, and the commits that hold their rows."""
        if self._draws == 1 or draws is None:
            return ids, set()
        finished, needed = [], set[int]()
        for sample, draw in zip(ids, draws, strict=True):
            seen, commits = self._unfinished.setdefault(sample, (set(), set()))
            seen.add(draw)
            commits.add(commit)
            if len(seen) == self._draws:
                finished.append(sample)
                needed |= self._unfinished.pop(sample)[1]
        return finished, needed


def draws_of(batch: Batch) -> list[int] | None:
    return values_of(batch.columns[DRAW]) if DRAW in batch.columns else None


class _Small(NamedTuple):
    """A shard that may yet be merged. It has been merged `level` times."""

    data: bytes
    ids: list[Id]
    level: int


class Committer:
    """The `ShardStore` of a worker. `record` has what all its records share."""

    threads = 1  # each commit builds on the one before

    def __init__(self, attempt: Folder, record: Commits, folder: str = paths.COMMITS) -> None:
        self._attempt, self._folder, self.record = attempt, attempt / folder, record
        self._counter, self._part = DrawCounter(record.terms.draws), 0
        self._listed: list[Committed] = []
        self._small: list[_Small] = []  # the last of those
        self._merged: deque[tuple[float, str]] = deque()
        # Only the listing counts, or a large `meta` would fill a record at every commit.
        self._full_bytes = len(encode_record(record)) + _RECORD_BYTES
        self.is_at_the_limit = False

    def store(self, number: int, batches: Sequence[Batch], layout: Layout, nbytes: int) -> None:
        ids = [one for batch in batches for one in values_of(batch.index)]
        draws = [one for batch in batches for one in draws_of(batch) or ()]
        self.commit(number, encode_batches(batches, layout), ids, draws or None, layout, nbytes)

    def explain_failure(self, error: BaseException) -> str:
        return f"Could not write a shard to {self._attempt.path}: {error}. {AFTER_FAILURE}"

    def commit(
        self,
        number: int,
        data: bytes | memoryview,
        ids: list[Id],
        draws: Sequence[int] | None,
        layout: Layout,
        nbytes: int,
    ) -> None:
        """Makes one encoded shard durable. `ids` and `draws` have a value for each row."""
        rows, first = len(ids), number
        finished, needs = self._counter.add(ids, draws, number)
        level, count = self._choose_merge() if _is_small(data, nbytes) else (0, 0)
        if count:
            parts, earlier = self._small[-count:], self._listed[-count:]
            joined = Rows.joined(
                [Rows.decode(one, layout) for one in [*(p.data for p in parts), data]]
            )
            data, nbytes, rows = joined.encode(layout), joined.nbytes, int(joined.batch_rows.sum())
            finished = [*(one for part in parts for one in part.ids), *finished]
            first, needs = earlier[0].first, needs.union(*(one.needs for one in earlier))
            del self._small[-count:], self._listed[-count:]
            self._merged.extend((time.monotonic(), one.shard.file) for one in earlier)
        shard = Shard(
            paths.worker_shard(self.record.worker, number), rows, len(data), crc32(data), nbytes
        )
        with self._attempt.replace(shard.file) as stream:
            stream.write(data)
        self._listed.append(Committed.of(shard, first, needs, finished))
        self._small = (
            [*self._small, _Small(bytes(data), finished, level)] if _is_small(data, nbytes) else []
        )
        self.record = replace(self.record, terms=replace(self.record.terms, layout=layout))
        self._write_record()
        self._delete_merged()

    def close(self) -> None:
        """Marks the record as the last, which spares readers a look at it. Raises no `OSError`."""
        with suppress(OSError):
            if self._listed:
                replace_record(self._folder, self._file, self._as_record(is_last=True))

    @property
    def _file(self) -> str:
        return paths.commits_file(self.record.worker, self._part)

    def _as_record(self, *, is_last: bool) -> Commits:
        return replace(self.record, shards=self._listed, is_last=is_last, written_at=time.time())

    def _choose_merge(self) -> tuple[int, int]:
        """The new shard's level, and how many go into it. They carry, as digits do in counting."""
        levels, level, count, step = [one.level for one in self._small], 0, 0, MERGED_AT_ONCE - 1
        while levels[: len(levels) - count][-step:] == [level] * step:
            level, count = level + 1, count + step
        return level, count

    def _write_record(self) -> None:
        data = encode_record(self._as_record(is_last=False))
        is_full = len(data) > self._full_bytes or len(self._listed) >= _SHARDS_A_RECORD
        with self._folder.replace(self._file) as stream:
            stream.write(encode_record(self._as_record(is_last=True)) if is_full else data)
        if is_full:
            self._part, self._listed, self._small = self._part + 1, [], []
            self.is_at_the_limit = len(self._folder.list().files) >= MAX_RECORDS

    def _delete_merged(self) -> None:
        """Deletes the shards that were merged long ago, unless a seal may list them."""
        if not self._merged or time.monotonic() - self._merged[0][0] < KEEP_MERGED_SECONDS:
            return
        merged_at, due = self._merged[0][0], []
        while self._merged and self._merged[0][0] <= merged_at + 1:
            due.append(self._merged.popleft()[1])
        with suppress(OSError):  # a role that may not delete only keeps more files
            if paths.SEALING not in (self._attempt / paths.LEASES).list().files:
                for file in due:
                    self._attempt.delete(file)


def _is_small(data: bytes | memoryview, nbytes: int) -> bool:
    return len(data) <= _MERGEABLE_BYTES and nbytes <= _MERGEABLE_MEMORY_BYTES
