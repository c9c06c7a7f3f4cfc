"""`Writer`: logs one rank's samples of one evaluation."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from types import TracebackType
from typing import Any, Literal

from writer import arguments
from writer.capture.batch import Batch
from writer.capture.fast_path import FastPath
from writer.capture.layout import extend_layout
from writer.capture.size_warning import ColumnSizeCheck
from writer.commit.claim import claim_rank, refuse_second_open
from writer.commit.flusher import LOGGED_TOO_LATE
from writer.commit.rank_files import RankFiles
from writer.early_check import BackgroundCheck, check_in_background
from writer.errors import EvaluationFailed, InputError, WriteError
from writer.format.buckets.limits import OutageBudget
from writer.format.hiding import say_what_is_hidden
from writer.format.records import Start
from writer.format.result import Result
from writer.format.storage import Folder, PathLike
from writer.format.tasks import check_declared
from writer.handover.metrics import JobMetrics
from writer.launch.opens import OpenedAgain, next_open
from writer.launch.rank import resolve_rank
from writer.launch.weights import can_be_told_apart
from writer.libraries.versions import warn_of_versions
from writer.loader.timing import waited
from writer.resume.resumable import Resumable
from writer.sidecar import Sidecar, sidecar_for
from writer.waiting import await_result, look_once, poll_result


class Writer:
    """Writes this rank's samples under `<root>/<name>/<step>/<attempt>/`.

    It never waits for another rank, and threads may share it. Leaving the `with` block cleanly, or
    `close()`, commits this rank's samples, and an exception does not. With `resume=`, any
    number of processes add to one evaluation, and every logged row is kept. With `model=`, ranks
    whose weights differ get no number. docs/writer.md describes each argument.

    Raises `InputError` for a bad argument, `SetupError` if the rank or attempt cannot be told
    safely, and `WriteError` if `root` cannot be written.
    """

    _numbers_its_calls = False

    def __init__(
        self,
        root: PathLike,
        *,
        size: int | None,
        model: Any = None,
        draws: int | None = None,
        name: str = "eval",
        step: int = 0,
        resume: Any = None,
        commit_seconds: float = 30,
        task: str | Mapping[str, str] | None = None,
        metrics: Any = None,
        meta: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: str | None = None,
        ranks: Iterable[int] | None = None,
        aggregate: bool | Sequence[str] = False,
        on_error: Literal["raise", "warn"] = "raise",
        buffer_bytes: int = 256 << 20,
    ) -> None:
        warn_of_versions("torch")
        check_declared(task)
        if on_error not in ("raise", "warn"):
            raise InputError(f"on_error= must be 'raise' or 'warn', but is {on_error!r}.")
        self._task, self._on_error = task, on_error
        self._failure: WriteError | None = None
        self._size = arguments.optional_integer("size", size, 0)
        self._draws = arguments.optional_integer("draws", draws, 1)
        self._meta = arguments.json_copy(meta)
        buffer_bytes = arguments.integer("buffer_bytes", buffer_bytes, 1)
        sidecar_flags = arguments.sidecar_flags(aggregate)
        metrics = JobMetrics.of(metrics, has_aggregator=sidecar_flags is not None)
        self._has_objects = bool(metrics.objects)
        self._names_check: BackgroundCheck | None = None
        top = Folder.at(root, OutageBudget() if on_error == "warn" else None)
        step_folder = (
            top / arguments.folder_name("name", name) / str(arguments.integer("step", step))
        )
        rank = arguments.optional_integer("rank", rank, 0)
        world_size = arguments.optional_integer("world_size", world_size, 1)
        self._pid, self._is_open = os.getpid(), True
        self._lock = threading.RLock()  # re-entrant, since a signal handler may close the Writer
        self._files: RankFiles | None = None
        self._model: Any = None
        self._resumable: Resumable | None = None
        if resume is not None:
            self._resumable = Resumable(
                step_folder,
                arguments.resume_terms(
                    resume, self._size, self._draws, model, attempt=attempt, ranks=ranks
                ),
                task=task,
                metrics=metrics,
                meta=self._meta,
                buffer_bytes=buffer_bytes,
                commit_seconds=arguments.seconds("commit_seconds", commit_seconds),
                place=(rank, world_size),
                sidecar_flags=sidecar_flags,
                only_warns=on_error == "warn",
            )
            self.attempt = self._resumable.folder.name
            self.rank, self.world_size = self._resumable.rank, self._resumable.world_size
            if sidecar_flags is not None and self.rank == 0:
                self._names_check = check_in_background(metrics.texts(), sidecar_flags)
            return
        rank_was_given = rank is not None
        rank, world_size = resolve_rank(rank, world_size)
        self.rank, self.world_size = rank, world_size
        writers = arguments.writing_ranks(ranks, world_size)
        self._model, has_weights = model, model is not None and can_be_told_apart(model)
        try:
            opened = next_open(
                step_folder.path,
                world_size,
                writers,
                attempt=attempt,
                rank_was_given=rank_was_given,
                may_repeat=has_weights or self._numbers_its_calls,
            )
        except OpenedAgain as again:
            place = writers.index(rank) if rank in writers else None
            refuse_second_open(step_folder / again.earlier, place)
        self.attempt = opened.attempt
        self._folder = step_folder / arguments.folder_name("attempt", self.attempt)
        named = metrics.texts_for_markers()
        self._start: Start | None = None
        self._fast_path: FastPath | None = None
        self._sidecar: Sidecar | None = None
        self._size_check = ColumnSizeCheck(self._size, len(writers))
        if rank in writers:
            try:
                self._start = claim_rank(
                    self._folder,
                    opened,
                    writers.index(rank),
                    len(writers),
                    named,
                    self._draws,
                    size=self._size,
                    id_was_given=attempt is not None,
                    relies_on_weights=opened.is_repeat and not self._numbers_its_calls,
                )
                self._files = RankFiles(self._folder, self._start, buffer_bytes)
            except WriteError as error:
                self._fail(error)
        is_first = self._files is not None and rank == writers[0]
        self._may_yet_hide = is_first and not say_what_is_hidden(self._folder)
        if sidecar_flags is not None and rank == writers[0]:
            self._sidecar = sidecar_for(top, sidecar_flags)
            self._sidecar.expect(metrics.message(self._folder.path, named))
            self._names_check = check_in_background(metrics.texts(), sidecar_flags)
        self._opened_at, self._seconds_in_log = time.perf_counter(), 0.0
        self._waited_before = waited.seconds

    def log(self, index: Any, **columns: Any) -> None:
        """Copy one batch and return. `index` and each column hold one value for each sample.

        Raises `InputError` for a bad batch, which is dropped whole while earlier ones stay good,
        and `WriteError` if an earlier batch could not be stored.
        """
        entered = time.perf_counter()
        if os.getpid() != self._pid:
            raise InputError(
                "log() was called in a forked process, such as a DataLoader worker. "
                "Log from the process that opened the Writer."
            )
        with self._lock:
            if not self._is_open:
                raise InputError(LOGGED_TOO_LATE)
            if self._names_check and self._names_check.problem:
                self._report_bad_names(self._names_check.problem)
            if self._files is None:
                if self._resumable:
                    self._resumable.log(index, columns)
                return
            flusher, fast_path = self._files.flusher, self._fast_path
            try:
                if fast_path and (copied := fast_path.copy(index, columns)):
                    flusher.put(copied, fast_path.layout)
                elif (batch := Batch.capture(index, columns, flusher.pinned)).rows:
                    layout = extend_layout(flusher.layout, batch, self._task)
                    arguments.require_draw_column(self._draws, layout.columns)
                    flusher.put(batch, layout)
                    self._size_check.observe(batch)
                    # With no size, only checking every batch can tell how large a column will grow.
                    self._fast_path = (
                        FastPath.like(index, columns, batch, layout) if self._size else None
                    )
            except WriteError as error:
                self._fail(error)
            self._seconds_in_log += time.perf_counter() - entered

    def remaining(
        self,
        source: Any,
        *,
        ids: Any = None,
        batch_size: int | None = None,
        lockstep: bool = False,
        wait: bool = False,
        stall_seconds: float = 1800,
    ) -> Iterator[Any]:
        """Yield the samples that are not done, and that no live worker holds. It needs `resume=`.

        For a DataLoader it yields `(index, batch)`, where `ids` may give each position's id. For a
        range or a sequence of ids it yields lists of `batch_size` ids. docs/resume.md has the rest.
        """
        resumable = self._require_resume("remaining()")
        if not self._is_open or os.getpid() != self._pid:
            raise InputError(
                "Call remaining() inside the Writer's `with` block, in its own process."
            )
        return resumable.remaining(
            source,
            ids,
            arguments.optional_integer("batch_size", batch_size, 1),
            lockstep=lockstep,
            wait=wait,
            stall_seconds=arguments.seconds("stall_seconds", stall_seconds),
        )

    @property
    def done(self) -> Set[Any]:
        """The ids that were durable when this Writer opened. It needs `resume=`."""
        return self._require_resume("writer.done").done

    def close(self) -> None:
        """Store what is left, then commit. A second call does nothing. Raises `WriteError`."""
        if os.getpid() != self._pid:  # a fork may have copied the lock while it was held
            return
        with self._lock:
            if self._resumable:
                self._leave(self._resumable, None)
            model = self._model
            if not (files := self._mark_closed()):
                return
            seconds = {"wall": time.perf_counter() - self._opened_at, "log": self._seconds_in_log}
            if waited.seconds > self._waited_before:
                seconds["data"] = waited.seconds - self._waited_before
            try:
                files.commit(self._size, self._meta, seconds, model)
            except BaseException as error:
                self._files = None
                files.abort(error)
                if not isinstance(error, WriteError):
                    raise
                self._fail(error)
            if self._files and self._may_yet_hide:  # another job may have run beside this one
                say_what_is_hidden(self._folder, has_closed=True)

    def abort(self, error: BaseException) -> None:
        """Close without committing, and record `error` as the reason that there is no result.

        An exception that leaves the `with` block does the same. On a closed Writer it does nothing.
        With `resume=`, what was logged is committed all the same, and the evaluation stays open.
        """
        if self._resumable:
            self._leave(self._resumable, error)
        if files := self._mark_closed():
            files.abort(error)

    def result(self, timeout: float | None = None) -> Result:
        """Wait up to `timeout` seconds for this attempt's result. Call it after closing.

        Raises `ResultTimeout`, or `EvaluationFailed` if there will be no number.
        """
        if self._is_open:
            raise InputError(
                "result() would wait for ever, because this rank has not committed. "
                "Call it after the `with` block, or after close()."
            )
        if self._resumable:
            return self._resumable.result(timeout)
        self._raise_if_failed()
        return await_result(
            self._folder, self._start, timeout, self._sidecar, has_objects=self._has_objects
        )

    def poll(self) -> Result | None:
        """This attempt's result, or None if there is none yet. Raises `EvaluationFailed`."""
        if self._resumable:
            return look_once(self._resumable.poll)
        self._raise_if_failed()
        return look_once(
            lambda: poll_result(self._folder, self._start, has_objects=self._has_objects)
        )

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
        else:
            self.abort(error)

    def _require_resume(self, what: str) -> Resumable:
        if self._resumable is None:
            raise InputError(
                f"{what} needs resume= on the Writer, to say what is being evaluated: "
                "Writer(..., resume='ckpt-4000')."
            )
        return self._resumable

    def _leave(self, resumable: Resumable, error: BaseException | None) -> None:
        if self._is_open and os.getpid() == self._pid:
            self._is_open = False
            resumable.close(error)

    def _mark_closed(self) -> RankFiles | None:
        """Closes this Writer and returns its files: only once, and never in a forked process."""
        if not self._is_open or os.getpid() != self._pid:
            return None
        self._is_open, self._model = False, None
        return self._files

    def _fail(self, error: WriteError) -> None:
        """Raises `error`, or with `on_error="warn"` makes this Writer one that does nothing."""
        self._failure = error
        if self._on_error == "raise":
            raise error
        if self._files:
            self._files.abort(error)
        self._files = None
        warnings.warn(f"The job goes on, but this evaluation gets no result. {error}", stacklevel=3)

    def _report_bad_names(self, problem: str) -> None:
        self._names_check = None
        if self._on_error == "raise":
            raise InputError(problem)
        warnings.warn(problem, stacklevel=3)

    def _raise_if_failed(self) -> None:
        if self._failure:  # the abort record may not have reached the disk either
            raise EvaluationFailed(f"{self._folder.path} failed. {self._failure}")


class FrameworkWriter(Writer):
    """A Writer that Lightning or the Trainer opens on every rank at once, so ranks stay in step."""

    _numbers_its_calls = True
