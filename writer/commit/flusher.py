"""The bounded buffer, and the background threads that empty it into shards."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from contextlib import suppress

from writer.capture.batch import Batch
from writer.capture.buffers import bytes_of_absent_keys
from writer.capture.fast_path import FastPathBatch
from writer.commit.encode import EncodingFailed, encode_batches
from writer.errors import InputError, WriteError
from writer.format import paths
from writer.format.column_types import ColumnType, fields_of, unnest
from writer.format.records import Layout, Progress, Shard, Start, crc32, replace_record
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


class Flusher:
    """Buffers one rank's batches, and writes them as shards in background threads."""

    def __init__(self, attempt: Folder, start: Start, buffer_bytes: int) -> None:
        self._attempt, self._start = attempt, start
        self._shard_bytes = min(SHARD_BYTES, buffer_bytes // 32)
        # The rest is for the copies that encoding makes, and for what the allocators keep.
        self._buffer_bytes = buffer_bytes - 16 * self._shard_bytes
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
            if self._queued_bytes >= self._shard_bytes:
                self._changed.notify_all()

    def finish(self) -> list[Shard]:
        """Write what is left. Every shard returned is durable."""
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
        with self._changed:
            self._closing = True
            self._drop_queue()

    def raise_if_failed(self) -> None:
        if isinstance(self._error, EncodingFailed):
            raise WriteError(f"{self._error}. This rank will not commit.") from self._error
        if self._error is not None:
            raise WriteError(
                f"Could not write a shard to {self._attempt.path}: {self._error}. This rank will "
                "not commit. Check the space and permissions there, then evaluate again."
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
        return self._closing or (full and bool(self._queue))

    def _write_next_shard(self) -> None:
        batches, nbytes, nulls = [], 0, 0
        with self._changed:
            if not self._changed.wait_for(self._shard_is_due, PROGRESS_SECONDS):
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
        data = encode_batches(
            [b if isinstance(b, Batch) else b.to_batch() for b in batches], layout
        )
        file = paths.shard_file(self._start.rank, self._start.nonce, number)
        with self._attempt.replace(file) as stream:
            stream.write(data)
        rows = sum(batch.rows for batch in batches)
        self._shards[number] = Shard(file, rows, len(data), crc32(data), nbytes + nulls)
        with self._changed:
            self._held_bytes -= nbytes
            self._changed.notify_all()

    def _report_progress(self) -> None:
        now = time.monotonic()
        if self._closing or now - self._reported_at < PROGRESS_SECONDS:
            return
        self._reported_at = now
        progress = Progress(rows=self._rows, elapsed_seconds=round(now - self._opened_at, 3))
        with suppress(OSError):  # progress only informs, and must not cost the evaluation
            replace_record(self._attempt, paths.record_file(self._start.rank, "progress"), progress)


def _columns_of_dicts(layout: Layout | None) -> list[tuple[str, ColumnType]]:
    columns = layout.columns.items() if layout else ()
    return [(name, kind) for name, kind in columns if fields_of(unnest(kind)[0])]
