"""Writes one rank's files, from its claim to its marker or its abort record."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import msgspec

from writer.capture.batch import Batch
from writer.commit.announcer import Announcer
from writer.commit.encode import encode_batches
from writer.commit.flusher import Flusher
from writer.commit.pulse import Idleness, Pulse
from writer.errors import WriteError
from writer.format import paths
from writer.format.hiding import say_what_is_hidden
from writer.format.messages import without_secrets
from writer.format.records import (
    Abort,
    Layout,
    Marker,
    Progress,
    Shard,
    Start,
    crc32,
    encode_record,
    read_if_valid,
    replace_record,
)
from writer.format.result import identity_of
from writer.identity.weights import Fingerprint
from writer.storage.buckets.limits import deadline, is_outage
from writer.storage.folder import Folder

PROGRESS_SECONDS = 2.0

_open_files: weakref.WeakSet[RankFiles] = weakref.WeakSet()


def abort_unclosed_writers() -> None:
    for files in list(_open_files):
        files._finalizer()


class _RankShards:
    """The `ShardStore` of a rank, whose shards count only once its marker lists them."""

    threads = 2  # one encodes while the other waits for storage to sync

    def __init__(self, attempt: Folder, start: Start) -> None:
        self._attempt, self._start = attempt, start
        self.stored: dict[int, Shard] = {}

    def store(self, number: int, batches: Sequence[Batch], layout: Layout, nbytes: int) -> None:
        data = encode_batches(batches, layout)
        file = paths.shard_file(self._start.rank, self._start.nonce, number)
        with self._attempt.replace(file) as stream:
            stream.write(data)
        rows = sum(batch.rows for batch in batches)
        self.stored[number] = Shard(file, rows, len(data), crc32(data), nbytes)

    def explain_failure(self, error: BaseException) -> str:
        return (
            f"Could not write a shard to {self._attempt.path}: {error}. This rank will not commit. "
            "Check the space and permissions there, then evaluate again."
        )


class RankFiles:
    """One rank's shards, and the marker or abort record that ends them."""

    def __init__(
        self, attempt: Folder, start: Start, meta: Any, buffer_bytes: int, *, is_first: bool
    ) -> None:
        self._attempt, self._start, self._meta = attempt, start, meta
        self._may_yet_hide = is_first and not say_what_is_hidden(attempt)
        announcer, idleness, opened_at = Announcer(attempt), Idleness(), time.monotonic()
        self._announcer, self._shards = announcer, _RankShards(attempt, start)
        self.flusher = flusher = Flusher(self._shards, buffer_bytes)
        self.put = flusher.put

        def report() -> None:  # it must not hold `self`, or a dropped Writer would live on
            progress = Progress(
                rows=flusher.rows,
                elapsed_seconds=round(time.monotonic() - opened_at, 3),
                idle_seconds=idleness.seconds(flusher.rows),
            )
            replace_record(attempt, paths.record_file(start.rank, "progress"), progress)
            announcer.note_activity()

        self._pulse = Pulse(report, PROGRESS_SECONDS)
        self._finalizer = weakref.finalize(
            self, _abort_unclosed, os.getpid(), flusher, self._pulse, attempt, start
        )
        _open_files.add(self)

    def commit(self, seconds: dict[str, float], model: Any) -> None:
        name, step, attempt = identity_of(self._attempt)
        self.flusher.hurry()  # so that the last shard is written while the weights are read
        fingerprint = None if model is None else Fingerprint(model)
        self.flusher.finish()
        self._pulse.stop()
        start = msgspec.structs.replace(self._start, written_at=time.time())
        marker = Marker(
            **msgspec.structs.asdict(start),
            name=name,
            step=step,
            attempt=attempt,
            layout=self.flusher.layout,
            shards=[shard for _, shard in sorted(self._shards.stored.items())],
            meta=self._meta,
            seconds=seconds,
            weights=fingerprint.read() if fingerprint else None,
        )
        claim = read_if_valid(self._attempt, paths.record_file(marker.rank, "start"), Start)
        if claim and claim.nonce != marker.nonce:
            raise self._taken_over()
        try:
            # Last, and only once every shard is durable: the marker alone makes them count.
            self._attempt.create(paths.record_file(marker.rank, "marker"), encode_record(marker))
        except FileExistsError:  # a rank of a deleted run has committed among ours
            with suppress(OSError):
                conflict = paths.record_file(marker.rank, "conflict")
                self._attempt.create(conflict, encode_record(self._start))
            raise self._taken_over() from None
        except OSError as error:
            raise WriteError(
                f"Could not commit rank {marker.rank} in {self._attempt.path}: {error}. "
                "Check the space and permissions there, then evaluate again."
            ) from error
        self._finalizer.detach()
        self._announcer.close()
        if self._may_yet_hide:  # another job may have run beside this one
            say_what_is_hidden(self._attempt, has_closed=True)

    def abort(self, error: BaseException) -> None:
        if not self._finalizer.detach():
            return
        self._pulse.stop()
        self.flusher.discard()
        with deadline(0) if is_outage(error) else nullcontext():  # we have waited long enough
            _write_abort_record(self._attempt, self._start, f"{type(error).__name__}: {error}")
        if not is_outage(error):
            self._announcer.close()

    def _taken_over(self) -> WriteError:
        return WriteError(
            f"Could not commit rank {self._start.rank} in {self._attempt.path}: another process "
            "holds it, so the folder was deleted while a job was writing there. Give each rerun "
            "a new attempt=."
        )


def _write_abort_record(attempt: Folder, start: Start, reason: str) -> None:
    reason = without_secrets(reason)[:2000].encode(errors="replace").decode().rstrip(". :\n")
    record = encode_record(Abort(host=start.host, reason=reason))
    with suppress(OSError):  # the disk may be what failed, and the first error matters more
        claim = read_if_valid(attempt, paths.record_file(start.rank, "start"), Start)
        if claim and claim.nonce != start.nonce:  # the folder is a rerun's now
            return
        attempt.create(paths.record_file(start.rank, "abort"), record)


def _abort_unclosed(
    pid: int, flusher: Flusher, pulse: Pulse, attempt: Folder, start: Start
) -> None:
    if os.getpid() != pid:
        return
    pulse.stop()
    flusher.discard()
    _write_abort_record(
        attempt, start, "it was never closed. Use `with Writer(...)`, or call close()"
    )
    warnings.warn(
        f"The Writer of {attempt.path} was never closed, so it has no result.", stacklevel=1
    )
