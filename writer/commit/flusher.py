"""The bounded buffer, and the background threads that empty it into shards."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from writer.capture.batch import Batch
from writer.capture.fast_path import FastPathBatch
from writer.capture.slabs import PinnedBuffer
from writer.commit.encode import EncodingFailed, encode_batches
from writer.errors import InputError, WriteError
from writer.format.column_types import ColumnType, fields_of, unnest
from writer.format.records import Layout, Shard, crc32
from writer.format.rows.pieces import bytes_of_absent_keys
from writer.format.storage import Folder

# `close` waits for the last shard to be synced, so shards stay small.
SHARD_BYTES = 8 << 20
PROGRESS_SECONDS = 2.0
# One encodes while the other waits for storage to sync.
_THREADS = 2
LOGGED_TOO_LATE = (
    "log() was called after the Writer was closed. Log inside its `with` block, wait there for any "
    "threads that log, and open a new Writer for each evaluation."
)


class ShardOwner(Protocol):
    """Names a flusher's shards, and hears of its work. It is called from background threads."""

    after_failure: str  # what a failed write means for the evaluation, and what to do

    def shard_file(self, number: int) -> str: ...

    def on_written(
        self, number: int, shard: Shard, batches: Sequence[Batch], layout: Layout, /
    ) -> None: ...

    def on_progress(self, rows: int, elapsed_seconds: float) -> None: ...


class Flusher:
    """Buffers one process's batches, and writes them as shards in background threads.

    A shard is cut when it is full, or when `max_wait_seconds` have passed since the last.
    """

    def __init__(
        self,
        attempt: Folder,
        owner: ShardOwner,
        buffer_bytes: int,
        max_wait_seconds: float = math.inf,
    ) -> None:
        self._attempt, self._owner, self._max_wait = attempt, owner, max_wait_seconds
        self._due_at = time.monotonic() + max_wait_seconds
        self._is_timed = max_wait_seconds < math.inf
        self._shard_bytes = min(SHARD_BYTES, buffer_bytes // 32)
        # The rest is for the copies that encoding makes, and for what the allocators keep.
        self._buffer_bytes = buffer_bytes - 16 * self._shard_bytes
        self.pinned = PinnedBuffer(buffer_bytes)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[Batch | FastPathBatch] = deque()
        self._queued_bytes = 0
        self._held_bytes = 0  # queued, or being written
        self._rows = 0
        self.layout: Layout | None = None
        self._caller_is_blocked = False
        self._closing = False
        self._error: BaseException | None = None
        self._numbers = itertools.count()
        self._shards: dict[int, Shard] = {}
        self._opened_at = self._reported_at = time.monotonic()
        self._threads = [
            threading.Thread(target=self._run, name="gatherless-flusher", daemon=True)
            for _ in range(_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def put(self, batch: Batch | FastPathBatch, layout: Layout) -> None:
        """Adds a batch to the buffer.

        It returns at once, unless storage is so far behind that the buffer is full.
        """
        with self._lock:
            while self._held_bytes and self._held_bytes + batch.nbytes > self._buffer_bytes:
                self.raise_if_failed()
                self._caller_is_blocked = True
                self._changed.notify_all()
                self._changed.wait()
            self._caller_is_blocked = False
            if self._closing:
                self.raise_if_failed()
                raise InputError(LOGGED_TOO_LATE)
            self.layout = layout
            self._queue.append(batch)
            self._rows += batch.rows
            self._held_bytes += batch.nbytes
            self._queued_bytes += batch.nbytes
            if self._queued_bytes >= self._shard_bytes or (
                len(self._queue) == 1 and self._is_timed
            ):
                self._changed.notify_all()

    def hurry(self) -> None:
        """Has what is buffered written now, or else the next batch, without waiting for that."""
        with self._changed:
            self._due_at = 0
            self._changed.notify_all()

    def flush(self) -> None:
        """Waits until what has been buffered is durable. Raises `WriteError`."""
        with self._changed:
            while self._held_bytes > 0:
                self._due_at = 0 if self._queue else self._due_at
                self._changed.notify_all()
                self._changed.wait()
        self.raise_if_failed()

    def finish(self) -> list[Shard]:
        """Write what is left. Every shard returned is durable."""
        self.pinned.close()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self.raise_if_failed()
        return [self._shards[number] for number in sorted(self._shards)]

    def discard(self) -> None:
        """Drop what is buffered, and stop without waiting.

        A thread may be stuck on the very disk or GPU that failed.
        """
        self.pinned.close()
        with self._changed:
            self._closing = True
            self._drop_queue()

    def raise_if_failed(self) -> None:
        if isinstance(self._error, EncodingFailed):
            raise WriteError(f"{self._error}. These rows are not committed.") from self._error
        if self._error is not None:
            raise WriteError(
                f"Could not write a shard to {self._attempt.path}: {self._error}. "
                f"{self._owner.after_failure}"
            ) from self._error

    def _drop_queue(self) -> None:
        self._queue.clear()
        self._held_bytes = self._queued_bytes = 0
        self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self._closing or self._queue:
                self._write_next_shard()
                self._report_progress()
        except BaseException as error:
            with self._changed:
                self._error, self._closing = self._error or error, True
                self._drop_queue()

    def _shard_is_due(self) -> bool:
        full = self._caller_is_blocked or self._queued_bytes >= self._shard_bytes
        return self._closing or (bool(self._queue) and (full or time.monotonic() >= self._due_at))

    def _write_next_shard(self) -> None:
        batches, nbytes, nulls = [], 0, 0
        with self._changed:
            if not self._shard_is_due():
                until_due = self._due_at - time.monotonic() if self._queue else math.inf
                self._changed.wait(min(PROGRESS_SECONDS, until_due))
                return
            dicts = _columns_of_dicts(self.layout)
            while self._queue and nbytes + nulls <= self._shard_bytes:
                batches.append(batch := self._queue.popleft())
                nbytes += batch.nbytes
                if dicts and isinstance(batch, Batch):  # sparse dicts grow a lot when joined
                    nulls += sum(bytes_of_absent_keys(batch.columns[n], t) for n, t in dicts)
            self._queued_bytes -= nbytes
            if not batches or self.layout is None:
                return
            layout, number = self.layout, next(self._numbers)
            if not self._queue:
                self._due_at = time.monotonic() + self._max_wait
        whole = [batch if isinstance(batch, Batch) else batch.to_batch() for batch in batches]
        data, file = encode_batches(whole, layout), self._owner.shard_file(number)
        with self._attempt.replace(file) as stream:
            stream.write(data)
        rows = sum(batch.rows for batch in batches)
        self._shards[number] = Shard(file, rows, len(data), crc32(data), nbytes + nulls)
        self._owner.on_written(number, self._shards[number], whole, layout)
        with self._changed:
            self._held_bytes -= nbytes
            self._changed.notify_all()

    def _report_progress(self) -> None:
        now = time.monotonic()
        if self._closing or now - self._reported_at < PROGRESS_SECONDS:
            return
        self._reported_at = now
        self._owner.on_progress(self._rows, round(now - self._opened_at, 3))


def _columns_of_dicts(layout: Layout | None) -> list[tuple[str, ColumnType]]:
    columns = layout.columns.items() if layout else ()
    return [(name, kind) for name, kind in columns if fields_of(unnest(kind)[0])]
