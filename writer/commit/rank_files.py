"""Writes one rank's files, from its claim to its marker or its abort record."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from contextlib import nullcontext, suppress
from typing import Any

import msgspec

from writer.commit.announcer import Announcer
from writer.commit.flusher import Flusher
from writer.errors import WriteError
from writer.format import paths
from writer.format.buckets.limits import deadline, is_outage
from writer.format.messages import without_secrets
from writer.format.records import (
    Abort,
    Marker,
    Progress,
    Start,
    encode_record,
    read_if_valid,
    replace_record,
)
from writer.format.result import identity_of
from writer.format.storage import Folder
from writer.launch.weights import Fingerprint

_open_files: weakref.WeakSet[RankFiles] = weakref.WeakSet()


def abort_unclosed_writers() -> None:
    for files in list(_open_files):
        files._finalizer()


class _RankShards:
    """Names a rank's shards, which count only once its marker lists them, and reports progress."""

    after_failure = (
        "This rank will not commit. Check the space and permissions there, then evaluate again."
    )

    def __init__(self, attempt: Folder, start: Start, announcer: Announcer) -> None:
        self._attempt, self._start, self._announcer = attempt, start, announcer

    def shard_file(self, number: int) -> str:
        return paths.shard_file(self._start.rank, self._start.nonce, number)

    def on_written(self, *_: object) -> None:
        pass

    def on_progress(self, rows: int, elapsed_seconds: float) -> None:
        progress = Progress(rows=rows, elapsed_seconds=elapsed_seconds)
        with suppress(OSError):  # progress only informs, and must not cost the evaluation
            replace_record(self._attempt, paths.record_file(self._start.rank, "progress"), progress)
            self._announcer.note_activity()


class RankFiles:
    """One rank's shards, and the marker or abort record that ends them."""

    def __init__(self, attempt: Folder, start: Start, buffer_bytes: int) -> None:
        self._attempt, self._start = attempt, start
        self._announcer = Announcer(attempt)
        self.flusher = Flusher(attempt, _RankShards(attempt, start, self._announcer), buffer_bytes)
        self._finalizer = weakref.finalize(
            self, _abort_unclosed, os.getpid(), self.flusher, attempt, start
        )
        _open_files.add(self)

    def commit(self, size: int | None, meta: Any, seconds: dict[str, float], model: Any) -> None:
        name, step, attempt = identity_of(self._attempt)
        self.flusher.hurry()  # so that the last shard is written while the weights are read
        fingerprint = None if model is None else Fingerprint(model)
        start = msgspec.structs.replace(self._start, written_at=time.time(), size=size)
        marker = Marker(
            **msgspec.structs.asdict(start),
            name=name,
            step=step,
            attempt=attempt,
            layout=self.flusher.layout,
            shards=self.flusher.finish(),
            meta=meta,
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

    def abort(self, error: BaseException) -> None:
        self._finalizer.detach()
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


def _abort_unclosed(pid: int, flusher: Flusher, attempt: Folder, start: Start) -> None:
    if os.getpid() != pid:
        return
    flusher.discard()
    _write_abort_record(
        attempt, start, "it was never closed. Use `with Writer(...)`, or call close()"
    )
    warnings.warn(
        f"The Writer of {attempt.path} was never closed, so it has no result.", stacklevel=1
    )
