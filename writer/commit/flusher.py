"""The bounded buffer, and the background threads that empty it into shards."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from writer.capture.batch import Batch
from writer.capture.fast_path import FastPathBatch
from writer.capture.slabs import PinnedBuffer
from writer.commit.encode import EncodingFailed
from writer.commit.pulse import Reply
from writer.errors import InputError, WriteError
from writer.format.column_types import ColumnType, fields_of, unnest
from writer.format.records import Layout
from writer.format.rows.pieces import bytes_of_absent_keys

# `close` waits for the last shard to be synced, so shards stay small.
SHARD_BYTES = 8 << 20
LOGGED_TOO_LATE = (
    "log() was called after the Writer was closed. Log inside its `with` block, wait there for any "
    "threads that log, and open a new Writer for each evaluation."
)


class ShardStore(Protocol):
    """Makes a flusher's shards durable. `threads` background threads call it at once."""

    threads: int

    def store(self, number: int, batches: Sequence[Batch], layout: Layout, nbytes: int) -> None: ...

    def explain_failure(self, error: BaseException) -> str: ...


class Flusher:
    """Buffers one process's batches, which background threads store as shards.

    A shard is cut when it is full, or when `max_wait_seconds` have passed since the last. The
    caller takes no lock, so a signal handler may interrupt one method and call `finish`.
    """

    def __init__(
        self, store: ShardStore, buffer_bytes: int, max_wait_seconds: float = math.inf
    ) -> None:
        self._store, self.max_wait_seconds = store, max_wait_seconds
        self._due_at = time.monotonic() + max_wait_seconds
        self._shard_bytes = min(SHARD_BYTES, buffer_bytes // 32)
        # The rest is for the copies that encoding makes, and for what the allocators keep.
        self.buffer_bytes = buffer_bytes - 16 * self._shard_bytes
        self.pinned = PinnedBuffer(buffer_bytes)
        self.layout: Layout | None = None
        self.rows = 0
        self._queue: deque[Batch | FastPathBatch] = deque()
        # Totals so far. The caller moves the first two, and the threads the others.
        self._put_bytes = self._wanted_bytes = self._taken_bytes = self._stored_bytes = 0
        self._closing = self._is_discarded = False
        self._error: BaseException | None = None
        self._numbers, self._threads_lock = itertools.count(), threading.Lock()
        self._news, self._waiters = SimpleQueue[None](), deque[Reply]()
        self._running = store.threads
        for _ in range(store.threads):
            threading.Thread(target=self._run, name="gatherless-flusher", daemon=True).start()

    def put(self, batch: Batch | FastPathBatch, layout: Layout) -> None:
        """Adds a batch to the buffer.

        It returns at once, unless storage is so far behind that the buffer is full.
        """
        if (excess := self._put_bytes + batch.nbytes - self.buffer_bytes) > self._stored_bytes:
            self._wait_until_stored(min(excess, self._put_bytes))
        if not self._closing:
            self.layout = layout
            self._queue.append(batch)
            self.rows += batch.rows
            self._put_bytes += batch.nbytes
        if self._closing:
            self.raise_if_failed()
            raise InputError(LOGGED_TOO_LATE)
        is_first = len(self._queue) == 1 and self._due_at < math.inf
        if is_first or self._put_bytes - self._taken_bytes >= self._shard_bytes:
            self._news.put(None)

    def hurry(self) -> None:
        """Asks the threads to write the buffer now, or the next batch if it is empty."""
        self._due_at = 0
        self._news.put(None)

    def flush(self) -> None:
        """Waits until what has been buffered is durable. Raises `WriteError`."""
        self._wait_until_stored(self._put_bytes)

    def finish(self) -> None:
        """Stores what is left, and stops. Raises `WriteError`."""
        self._close()
        self._wait(lambda: not self._running)
        self.raise_if_failed()

    def discard(self) -> None:
        """Drop what is buffered, and stop without waiting.

        A thread may be stuck on the very disk or GPU that failed.
        """
        self._is_discarded = True
        self._queue.clear()
        self._close()

    def raise_if_failed(self) -> None:
        if isinstance(self._error, EncodingFailed):
            raise WriteError(f"{self._error}. These rows are not committed.") from self._error
        if self._error is not None:
            raise WriteError(self._store.explain_failure(self._error)) from self._error

    def _close(self) -> None:
        self.pinned.close()
        self._closing = True
        for _ in range(self._store.threads):
            self._news.put(None)

    def _wait_until_stored(self, nbytes: int) -> None:
        self._wanted_bytes = max(self._wanted_bytes, nbytes)
        self._news.put(None)
        self._wait(lambda: self._stored_bytes >= nbytes or self._is_discarded or not self._running)
        self.raise_if_failed()

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._waiters.append(reply := Reply())
            reply.wait(0 if is_over() else 0.1)

    def _run(self) -> None:
        try:
            while not self._is_discarded and (not self._closing or self._queue):
                self._write_next_shard()
        except BaseException as error:
            self._error = self._error or error
            self.discard()
        finally:
            with self._threads_lock:
                self._running -= 1
                self._wake_waiters()

    def _wake_waiters(self) -> None:
        while self._waiters:
            self._waiters.popleft().send()

    def _shard_is_due(self) -> bool:
        is_full = self._put_bytes - self._taken_bytes >= self._shard_bytes
        is_wanted = self._closing or self._wanted_bytes > self._taken_bytes
        return bool(self._queue) and (is_full or is_wanted or time.monotonic() >= self._due_at)

    def _write_next_shard(self) -> None:
        batches, nbytes, nulls = [], 0, 0
        with self._threads_lock, suppress(IndexError):  # the queue has been discarded
            is_due, dicts = self._shard_is_due(), _columns_of_dicts(self.layout)
            while is_due and self._queue and nbytes + nulls <= self._shard_bytes:
                batches.append(batch := self._queue.popleft())
                nbytes += batch.nbytes
                if dicts and isinstance(batch, Batch):  # sparse dicts grow a lot when joined
                    nulls += sum(bytes_of_absent_keys(batch.columns[n], t) for n, t in dicts)
            self._taken_bytes += nbytes
            layout, number = self.layout, next(self._numbers) if batches else 0
            if batches and not self._queue:
                self._due_at = time.monotonic() + self.max_wait_seconds
        if self._is_discarded or not batches or layout is None:
            until_due = self._due_at - time.monotonic() if self._queue else math.inf
            with suppress(Empty):
                self._news.get(timeout=0 if self._closing else min(2, max(0, until_due)))
            return
        if self._queue:  # another thread may take the next
            self._news.put(None)
        whole = [batch if isinstance(batch, Batch) else batch.to_batch() for batch in batches]
        self._store.store(number, whole, layout, nbytes + nulls)
        with self._threads_lock:
            self._stored_bytes += nbytes
            self._wake_waiters()


def _columns_of_dicts(layout: Layout | None) -> list[tuple[str, ColumnType]]:
    columns = layout.columns.items() if layout else ()
    return [(name, kind) for name, kind in columns if fields_of(unnest(kind)[0])]
