"""`reuse=`: copies the finished samples of an earlier `resume=` value into a new one.

One worker makes the copy. It counts for the others only once a worker has checked it, so a refused
check leaves the new evaluation empty.
"""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from writer.errors import InputError
from writer.format import arrays, paths
from writer.format.columns import INDEX, PRED, leaf_of
from writer.format.messages import describe_value
from writer.format.records import Layout, Shard, encode_record, read_if_valid
from writer.format.resumable import workers
from writer.format.resumable.ledger import Ledger, read_shard
from writer.format.resumable.records import Commits, Reused, Seal, Terms, create_or_read
from writer.format.resumable.rows import Rows
from writer.format.resumable.terms import terms_of
from writer.resume.commits import Committer
from writer.resume.heartbeat import Lease
from writer.storage.folder import Folder


class Reuse:
    """The evaluation of the value `key`, at the step of `attempt`. Raises `InputError`."""

    def __init__(self, attempt: Folder, key: Any) -> None:
        self._attempt, self._old = attempt, Ledger(attempt.parent / paths.resumable_attempt(key))
        self.shown, self._file = (
            describe_value("reuse", key),
            paths.reused_file(self._old.attempt.name),
        )
        if self._old.attempt == attempt:
            raise InputError("reuse= names the earlier evaluation, so resume= needs a new value.")

    def joined_to(self, ours: Terms) -> Terms:
        """Adds the earlier evaluation's columns. Raises `InputError` if it cannot serve."""
        if self._is_accepted() or self._copied():
            return ours
        self._old.refresh()
        if (old := terms_of(self._old)) is None:
            raise InputError(
                f"{self.shown} names no evaluation in {self._attempt.parent.path}. Give the value "
                "that resume= had, at the same root, name and step."
            )
        other_weights = old.weights and ours.weights and old.weights != ours.weights
        if why := (
            (old.size > ours.size and f"it has size={old.size:,}, which is more than {ours.size:,}")
            or (old.draws != ours.draws and f"it has draws={old.draws}")
            or (other_weights and "it was made with other weights")
        ):
            raise InputError(f"{self.shown} cannot serve here, because {why}. Leave reuse= out.")
        return replace(ours, layout=old.layout)

    def copy(self, record: Commits, layout: Layout | None) -> Reused | None:
        """Copies the samples, or waits while another worker does. Returns None once they count."""
        lease = Lease(self._attempt, f"reuse-{self._old.attempt.name}")
        while not self._is_accepted():
            with lease.taken(lambda: self._copied() is not None) as is_ours:
                if is_ours:
                    copied = Reused(folder=secrets.token_hex(6))
                    if layout:
                        self._copy_to(copied.folder, record, layout)
                    return create_or_read(self._attempt / paths.LEASES, self._file, copied)
            if found := self._copied():
                return found
            time.sleep(workers.HEARTBEAT_SECONDS)
        return None

    def require_accepted(self) -> None:
        """For an evaluation that has rows. Others could not be checked against those."""
        if not self._is_accepted():
            raise InputError(
                f"This resume= already has samples of its own, so {self.shown} cannot be added to "
                "it. Give resume= a new value, or leave reuse= out. If it was begun with this "
                "reuse= a moment ago, NFS may be showing its files late, so run again."
            )

    def accept(self, copied: Reused) -> None:
        with suppress(FileExistsError):
            self._attempt.create(self._file, encode_record(copied))

    def _is_accepted(self) -> bool:
        return self._file in self._attempt.list().files

    def _copied(self) -> Reused | None:
        return read_if_valid(self._attempt / paths.LEASES, self._file, Reused)

    def _copy_to(self, folder: str, record: Commits, layout: Layout) -> None:
        old, stored = self._old.attempt, shards_that_count(self._old)
        for worker, shards in stored.items():
            # Of an id's copies the lowest name wins, so the names keep their order.
            author = replace(record, worker=worker[:6] + folder[:6])
            committer, number = Committer(self._attempt, author, f"{paths.COMMITS}/{folder}"), 0
            for shard in shards:
                if not isinstance(data := read_shard(old, shard), bytes):
                    continue
                rows = Rows.decode(data, layout)
                if not (is_kept := _answered(rows, layout)).all():
                    rows = rows.where(is_kept)
                if ids := rows.ids:
                    encoded = data if is_kept.all() else rows.encode(layout)
                    committer.commit(number, encoded, ids, rows.draws, layout, shard.memory_bytes)
                    number += 1
            committer.close()


def shards_that_count(ledger: Ledger) -> dict[str, list[Shard]]:
    """Each worker's shards: those of the seal if it can be read, or else those committed."""
    if seal := ledger.is_sealed and read_if_valid(ledger.attempt, paths.SEAL, Seal):
        return {worker.nonce: worker.shards for worker in seal.workers}
    return ledger.shards_by_worker()


def _answered(rows: Rows, layout: Layout) -> arrays.Array:
    """Tells which rows have a `pred`. With a `Mean` or `Sum`, their whole batch must."""
    is_missing = np.zeros(len(rows.columns[INDEX]), bool)
    for name, column in rows.columns.items():
        if leaf_of(name) == PRED and column.null_count:
            is_missing |= arrays.to_numpy(column.is_null())
    return ~np.isin(rows.batches, rows.batches[is_missing]) if layout.batch_values else ~is_missing
