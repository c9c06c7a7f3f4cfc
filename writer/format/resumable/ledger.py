"""Adds up the workers' commits, to tell which ids are done."""

from __future__ import annotations

import errno
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from writer.background import backoff
from writer.format import paths
from writer.format.arrays import Array
from writer.format.old_versions import version_2_file, version_2_files
from writer.format.records import (
    DamagedRecord,
    Shard,
    Stamped,
    crc32,
    read_if_valid,
    read_record,
    replace_record,
)
from writer.format.result import identity_of
from writer.format.resumable.ids import NO_RUNS, Id, IdSet
from writer.format.resumable.records import (
    LATE_SECONDS,
    Commits,
    Committed,
    Reused,
    Terms,
    Version2Commit,
    read_each,
)
from writer.storage.folder import Folder

# A worker's nonce, and the number of one of its shards.
Key = tuple[str, int]


class Entry(NamedTuple):
    """A committed shard, as `Committed` lists it but with its runs in an array."""

    shard: Shard
    first: int
    needs: Sequence[int]
    runs: Array
    ids: Sequence[Id]

    @staticmethod
    def of(one: Committed) -> Entry:
        # There may be millions, so what is empty is shared.
        runs = np.array(one.runs, np.int64) if one.runs else NO_RUNS
        return Entry(one.shard, one.first, one.needs or (), runs, one.ids or ())


class Author(NamedTuple):
    """What a worker's latest record says of it. `commits` counts those that it has made."""

    host: str
    terms: Terms
    after: int
    metrics: list[str]
    commits: int


class Ledger:
    """The shards that count, and the ids that they finish. A record is read until it is the last.

    A damaged record or shard does not count, so its ids are done again.
    """

    def __init__(self, attempt: Folder) -> None:
        self.attempt = attempt
        self.shards: dict[Key, Entry] = {}
        self.authors: dict[str, Author] = {}
        self.done = IdSet()
        self.files: Sequence[str] = ()
        self.meta: Any = None  # of the worker that opened last, among those that gave any
        # Reused work counts for everyone once it has been checked, and for its checkers before.
        self.unchecked: Reused | None = None
        self._meta_after = -1
        self._records: dict[str, dict[Key, Entry]] = {}
        self._unfinished: dict[str, str] = {}  # the workers of the records that may yet change
        self._reused: dict[str, Reused | None] = {}
        self._void: set[Key] = set()
        self._bad: set[Key] = set()
        self._verified: set[Key] = set()

    @property
    def is_sealed(self) -> bool:
        return paths.SEAL in self.files

    @property
    def record_count(self) -> int:
        return len(self._records)

    @property
    def unfinished_workers(self) -> set[str]:
        """The workers that have committed and not closed."""
        return set(self._unfinished.values())

    def shards_by_worker(self) -> dict[str, list[Shard]]:
        """Each worker's shards, in the order in which their copies of an id win."""
        by_worker = groupby(sorted(self.shards), itemgetter(0))
        return {worker: [self.shards[key].shard for key in keys] for worker, keys in by_worker}

    def count_by_worker(self) -> Counter[str]:
        """Counts the ids that each worker has committed."""
        counts = Counter[str]()
        for (worker, _), entry in self.shards.items():
            counts[worker] += len(entry.ids) + int(np.diff(entry.runs).sum()) + len(entry.runs)
        return counts

    def refresh(self, files: Sequence[str] | None = None) -> None:
        """Reads what is new. `files` are those of the attempt's folder. Raises `OSError`."""
        self.files = self.attempt.list().files if files is None else files
        listed, void = self._list_records()
        wanted = [one for one in listed if one not in self._records or one in self._unfinished]
        gone = self._records.keys() - set(listed)
        changed, self._void = bool(gone) or void != self._void, void
        for file in gone:
            del self._records[file]
        for start in range(0, len(wanted), 64):  # a few at a time, since each may be large
            some = wanted[start : start + 64]
            for file, record in zip(some, read_each(self.attempt, self._read, some), strict=True):
                changed |= record is not None and self._add(file, record)
        if changed:
            self._count()

    def accept_unchecked(self) -> None:
        self._reused[f"checked {len(self._reused)}"], self.unchecked = self.unchecked, None

    def verify(self, *, record_damage: bool) -> bool:
        """Checks each shard's checksum, and tells whether all were good. Raises `OSError`.

        A bad one stops counting, and with `record_damage` it does so for every worker. One that
        is not found may only be late, so it is looked for again at the next call.
        """
        known = {key: one for record in self._records.values() for key, one in record.items()}
        keys = sorted(known.keys() - self._verified - self._void)

        def check(key: Key) -> str:
            found = read_shard(self.attempt, known[key].shard)
            return found if isinstance(found, str) else "intact"

        for key, state in zip(keys, read_each(self.attempt, check, keys), strict=True):
            if state == "intact":
                self._verified.add(key)
            elif record_damage and state == "damaged":
                replace_record(self.attempt / paths.COMMITS, paths.void_file(*key), Stamped())
        self._bad = {*keys} - self._verified
        self._count()
        return not self._bad

    def _list_records(self) -> tuple[list[str], set[Key]]:
        """The records by their paths from the attempt's folder, and the void shards."""
        for file in set(filter(paths.is_reused_file, self.files)):
            self._reused[file] = self._reused.get(file) or read_if_valid(self.attempt, file, Reused)
        copies = {one.folder for one in [*self._reused.values(), self.unchecked] if one}
        listed, void = [], set[Key]()
        for folder in (paths.COMMITS, *(f"{paths.COMMITS}/{copy}" for copy in sorted(copies))):
            files = (self.attempt / folder).list().files
            listed += [f"{folder}/{file}" for file in files if paths.worker_of_commits(file)]
            void |= paths.void_shards(files)
        old = version_2_files(self.files)
        # `clean` may have removed the shards of a sealed one.
        usable = old["commit"] if self.is_sealed else (old["commit"] & old["shard"]) - old["void"]
        return [
            *listed,
            *(version_2_file(*key, "commit") for key in sorted(usable)),
        ], void

    def _read(self, file: str) -> Commits | None:
        with suppress(FileNotFoundError, DamagedRecord):
            if "/" in file:
                record = read_record(self.attempt, file, Commits)
            else:
                record = read_record(self.attempt, file, Version2Commit).as_commits()
            is_own = all(
                paths.key_of_shard(one.shard.file)[0] == record.worker for one in record.shards
            )
            if record.identity == identity_of(self.attempt) and record.worker in file and is_own:
                return record
        return None

    def _add(self, file: str, record: Commits) -> bool:
        """Tells whether the record has anything new."""
        self._unfinished[file] = record.worker
        if record.is_last:
            del self._unfinished[file]
        by_key = {paths.key_of_shard(one.shard.file): one for one in record.shards}
        commits = max((number + 1 for _, number in by_key), default=0)
        # Not only equal, since a cache may serve an earlier copy after a later one.
        if any(commits <= number + 1 for _, number in self._records.get(file, ())):
            return False
        self._records[file] = {
            (record.worker, number): Entry.of(one) for (_, number), one in by_key.items()
        }
        if record.worker not in self.authors or self.authors[record.worker].commits <= commits:
            author = Author(record.host, record.terms, record.after, record.metrics, commits)
            self.authors[record.worker] = author
        if record.meta is not None and record.after > self._meta_after:
            self.meta, self._meta_after = record.meta, record.after
        return True

    def _count(self) -> None:
        self.shards = {
            key: entry
            for record in self._records.values()
            for key, entry in record.items()
            if key not in self._void and key not in self._bad
        }
        spans = defaultdict[str, list[list[int]]](list)
        for (worker, last), entry in self.shards.items():
            spans[worker].append([entry.first, last])
        needing = {worker for (worker, _), entry in self.shards.items() if entry.needs}
        commits = {worker: IdSet([np.array(spans[worker])]) for worker in needing}
        whole = [
            entry
            for (worker, _), entry in self.shards.items()
            if all(number in commits[worker] for number in entry.needs)
        ]
        self.done = IdSet((one.runs for one in whole), (id_ for one in whole for id_ in one.ids))


def read_shard(attempt: Folder, shard: Shard) -> bytes | Literal["damaged", "absent"]:
    """Reads a shard and checks it, or says what is wrong with it. Raises `OSError`."""
    try:
        data = _read_even_if_late(attempt, shard)
    except FileNotFoundError:
        return "absent"
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.EINVAL, errno.ELOOP):
            return "damaged"
        raise  # the storage's trouble is no evidence against the shard
    return data if crc32(data) == shard.crc32 else "damaged"


def _read_even_if_late(attempt: Folder, shard: Shard) -> bytes:
    """Waits for a shard that is listed, though this host still remembers it as absent."""
    folder, _, name = shard.file.rpartition("/")
    deadline, pauses = time.monotonic() + LATE_SECONDS, backoff(0.015, 1, growth=1.5)
    while True:
        try:
            return attempt.read(shard.file, shard.bytes)
        except FileNotFoundError:
            listed = (attempt / folder if folder else attempt).list().files
            if name not in listed or time.monotonic() > deadline:
                raise
        time.sleep(next(pauses))
