"""`Writer`: one rank's share of one evaluation."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Literal

import msgspec

from writer import arguments
from writer.attempts import next_attempt
from writer.batch import Batch
from writer.claim import claim_rank
from writer.errors import InputError, WriteError
from writer.flusher import Flusher
from writer.format import names
from writer.format.records import Abort, Layout, Marker, Start, encode_record
from writer.format.result import Result
from writer.format.storage import Folder, PathLike
from writer.identity import resolve_rank
from writer.layout import extend_layout
from writer.results import await_result, poll_result
from writer.size_watch import SizeWatch
from writer.tasks import check_declared


class Writer:
    """Writes this rank's samples under `<root>/<name>/<step>/<attempt>/`.

    It never waits for another rank. Leaving the `with` block cleanly, or `close()`, commits this
    rank's share, and an exception does not. docs/writer.md describes each argument.

    Raises `InputError` for a bad argument, `SetupError` if the rank or attempt cannot be told
    safely, and `WriteError` if `root` cannot be written.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        size: int | None,
        name: str = "eval",
        step: int = 0,
        task: str | Mapping[str, str] | None = None,
        metrics: str | Sequence[str] | None = None,
        meta: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: str | None = None,
        buffer_bytes: int = 256 << 20,
    ) -> None:
        check_declared(task)
        self._task, self._name = task, name
        self._size = arguments.optional_integer("size", size, 0)
        self._step = arguments.integer("step", step)
        self._metrics = arguments.metric_names(metrics)
        self._meta = arguments.json_copy(meta)
        buffer_bytes = arguments.integer("buffer_bytes", buffer_bytes, 1)
        step_folder = Folder.at(root) / arguments.folder_name("name", name) / str(self._step)
        self.rank, self.world_size = resolve_rank(
            arguments.optional_integer("rank", rank, 0),
            arguments.optional_integer("world_size", world_size, 1),
        )
        id_was_given = attempt is not None
        if attempt is None:
            attempt = next_attempt(step_folder.path, self.world_size)
        self.attempt = str(attempt)
        self._folder = step_folder / arguments.folder_name("attempt", self.attempt)
        try:
            self._start = claim_rank(
                self._folder, self.rank, self.world_size, id_was_given=id_was_given
            )
        except OSError as error:
            raise WriteError(
                f"Could not write to {self._folder.path}: {error}. "
                "Give a root that every rank can write to."
            ) from error
        self._pid = os.getpid()
        self._state: Literal["open", "committed", "aborted"] = "open"
        self._layout: Layout | None = None
        self._opened_at, self._seconds_in_log = time.perf_counter(), 0.0
        self._size_watch = SizeWatch(self._size, self.world_size)
        self._flusher = Flusher(self._folder, self._start, buffer_bytes)
        self._if_never_closed = weakref.finalize(
            self, _abandon, self._pid, self._flusher, self._folder, self._start
        )

    def log(self, index: Any, **columns: Any) -> None:
        """Copy one batch and return. `index` and each column hold one value for each sample.

        Raises `InputError` for a bad batch, which is dropped whole while earlier ones stay good,
        and `WriteError` if an earlier batch could not be stored.
        """
        entered = time.perf_counter()
        if self._state != "open":
            raise InputError(
                "log() was called after the Writer was closed. Log inside its `with` block, "
                "and open a new Writer for each evaluation."
            )
        if os.getpid() != self._pid:
            raise InputError(
                "log() was called in a forked process, such as a DataLoader worker. "
                "Log from the process that opened the Writer."
            )
        batch = Batch(index, columns)
        if batch.rows:
            layout = extend_layout(self._layout, batch, self._task)
            self._flusher.put(batch, layout)
            self._layout = layout
            self._size_watch.observe(batch)
        self._seconds_in_log += time.perf_counter() - entered

    def close(self) -> None:
        """Store what is left, then commit. A second call does nothing. Raises `WriteError`."""
        if self._state != "open" or os.getpid() != self._pid:
            return
        try:
            self._commit()
        except BaseException as error:
            self._abort(error)
            raise
        self._state = "committed"
        self._if_never_closed.detach()

    def result(self, timeout: float | None = None) -> Result:
        """Wait up to `timeout` seconds for this attempt's result. Call it after closing.

        Raises `ResultTimeout`, or `EvaluationFailed` if there will be no number.
        """
        if self._state == "open":
            raise InputError(
                "result() would wait for ever, because this rank has not committed. "
                "Call it after the `with` block, or after close()."
            )
        return await_result(self._folder, timeout)

    def poll(self) -> Result | None:
        """This attempt's result, or None if there is none yet. Raises `EvaluationFailed`."""
        return poll_result(self._folder)

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        elif self._state == "open" and os.getpid() == self._pid:
            self._abort(error)

    def _commit(self) -> None:
        wall_seconds = time.perf_counter() - self._opened_at
        marker = Marker(
            **msgspec.structs.asdict(self._start),
            name=self._name,
            step=self._step,
            attempt=self.attempt,
            size=self._size,
            layout=self._layout,
            shards=self._flusher.finish(),
            metrics=self._metrics,
            meta=self._meta,
            seconds={"wall": wall_seconds, "log": self._seconds_in_log},
        )
        try:
            # Last, and only once every shard is durable: the marker alone makes them count.
            self._folder.create(names.record_file(self.rank, "marker"), encode_record(marker))
        except OSError as error:
            raise WriteError(
                f"Could not commit rank {self.rank} in {self._folder.path}: {error}. "
                "Check the space and permissions there, then evaluate again."
            ) from error

    def _abort(self, error: BaseException) -> None:
        self._state = "aborted"
        self._if_never_closed.detach()
        self._flusher.discard()
        _leave_abort(self._folder, self._start, f"{type(error).__name__}: {error}")


def _leave_abort(attempt: Folder, start: Start, reason: str) -> None:
    reason = reason[:2000].encode(errors="replace").decode().rstrip(". :\n")
    record = encode_record(Abort(host=start.host, reason=reason))
    with suppress(OSError):  # the disk may be what failed, and the first error matters more
        attempt.create(names.record_file(start.rank, "abort"), record)


def _abandon(pid: int, flusher: Flusher, attempt: Folder, start: Start) -> None:
    if os.getpid() != pid:
        return
    flusher.discard()
    _leave_abort(attempt, start, "it was never closed. Use `with Writer(...)`, or call close()")
    warnings.warn(
        f"The Writer of {attempt.path} was never closed, so it has no result.", stacklevel=1
    )
