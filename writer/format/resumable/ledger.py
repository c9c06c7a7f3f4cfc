"""Adds up the workers' commits, to tell which ids are done."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from writer.format import paths
from writer.format.records import DamagedRecord, crc32, encode_record, read_record
from writer.format.result import identity_of
from writer.format.resumable.records import Commit, Id, Version2, read_each
from writer.format.storage import Folder

# A worker's nonce, and the number of one of its commits.
Key = tuple[str, int]


class Ledger:
    """The commits that count, and the ids that they finish. Each record is read only once.

    A damaged commit does not count, so its ids are done again.
    """

    def __init__(self, attempt: Folder) -> None:
        self.attempt = attempt
        self.commits: dict[Key, Commit] = {}
        self.done: set[Id] = set()
        self.files: Sequence[str] = ()
        self.losses = 0  # it rises whenever `done` shrinks
        self._incomplete: set[Key] = set()
        self._damaged: set[Key] = set()
        self._verified: set[Key] = set()

    @property
    def is_sealed(self) -> bool:
        return paths.SEAL in self.files

    @property
    def nbytes(self) -> int:
        return sum(commit.shard.bytes for commit in self.commits.values())

    def count_by_worker(self) -> Counter[str]:
        """Counts the ids that each worker has committed."""
        counts = Counter[str]()
        for commit in self.commits.values():
            counts[commit.worker] += len(commit.ids)
        return counts

    def refresh(self, files: Sequence[str] | None = None) -> None:
        """Reads the commits that are new among the attempt's files. Raises `OSError`."""
        self.files = self.attempt.list().files if files is None else files
        listed = paths.worker_files(self.files)
        if self.is_sealed:  # `clean` may have removed the shards since
            usable = listed["commit"]
        else:
            usable = (listed["commit"] & listed["shard"]) - listed["void"]
        self._drop(self.commits.keys() - usable)
        new = sorted(usable - self.commits.keys() - self._damaged)
        for key, commit in zip(new, read_each(self.attempt, self._read, new), strict=True):
            if commit:
                self.commits[key] = commit
                self._incomplete.add(key)
        self._count()

    def verify(self, *, record_damage: bool) -> bool:
        """Checks each shard's checksum, and tells whether all were good. Raises `OSError`.

        A bad one stops counting, and with `record_damage` it does so for every worker. One that
        is not found may only be late, so it counts again after the next `refresh` that lists it.
        """
        keys = sorted(self.commits.keys() - self._verified)
        verdicts = dict(zip(keys, read_each(self.attempt, self._check, keys), strict=True))
        bad = {key for key in keys if verdicts[key] == "damaged"}
        self._verified.update(key for key in keys if verdicts[key] == "intact")
        self._damaged |= bad
        self._drop({*keys} - self._verified)
        for key in bad if record_damage else ():
            with self.attempt.replace(paths.worker_file(*key, "void")) as stream:
                stream.write(encode_record(Version2()))
        return self._verified.issuperset(keys)

    def _read(self, key: Key) -> Commit | None:
        try:
            commit = read_record(self.attempt, paths.worker_file(*key, "commit"), Commit)
        except FileNotFoundError:
            return None
        except DamagedRecord:
            commit = None
        here = identity_of(self.attempt), key[0], paths.worker_file(*key, "shard")
        if commit and (commit.identity, commit.worker, commit.shard.file) == here:
            return commit
        self._damaged.add(key)
        return None

    def _check(self, key: Key) -> Literal["intact", "damaged", "absent"]:
        shard = self.commits[key].shard
        try:
            data = self.attempt.read(shard.file, shard.bytes)
        except FileNotFoundError:
            return "absent"
        except OSError as error:
            if error.errno in (errno.EFBIG, errno.EINVAL, errno.ELOOP):
                return "damaged"
            raise  # the storage's trouble is no evidence against the shard
        return "intact" if crc32(data) == shard.crc32 else "damaged"

    def _drop(self, keys: Iterable[Key]) -> None:
        if [self.commits.pop(key) for key in list(keys)]:
            self.losses += 1
            self.done, self._incomplete = set(), set(self.commits)
            self._count()

    def _count(self) -> None:
        for key in list(self._incomplete):
            commit = self.commits[key]
            if all((commit.worker, number) in self.commits for number in commit.needs):
                self.done.update(commit.ids)
                self._incomplete.remove(key)
