"""`Writer`: logs one rank's samples of one evaluation."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from types import TracebackType
from typing import Any, Literal

from writer import arguments
from writer.background import BackgroundCall
from writer.capture.batch import Batch
from writer.capture.fast_path import FastPath
from writer.capture.layout import extend_layout
from writer.capture.size_warning import ColumnSizeCheck
from writer.commit.claim import claim_rank, refuse_second_open
from writer.commit.flusher import LOGGED_TOO_LATE
from writer.commit.rank_files import RankFiles
from writer.errors import EvaluationFailed, InputError, SetupError, WriteError
from writer.format import paths
from writer.format.records import Layout
from writer.format.result import Result
from writer.format.tasks import check_declared
from writer.identity.opens import Open, OpenedAgain, next_open
from writer.identity.rank import resolve_rank
from writer.identity.weights import can_be_told_apart
from writer.libraries.versions import warn_of_versions
from writer.loader.timing import waited
from writer.resume.ids import DoneIds
from writer.resume.outcome import SealedOutcome
from writer.resume.remaining import remaining
from writer.resume.worker import Worker
from writer.sidecar.check import check_in_background
from writer.sidecar.metrics import JobMetrics
from writer.sidecar.process import OwnAggregator
from writer.storage.buckets.limits import OutageBudget
from writer.storage.folder import Folder, PathLike
from writer.waiting import Outcome, RanksOutcome, look_once, wait_for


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
        reuse: Any = None,
        recheck: bool | Sequence[str] = True,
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
        self._has_given_up = False
        self._size = arguments.optional_integer("size", size, 0)
        self._draws = arguments.optional_integer("draws", draws, 1)
        meta = arguments.json_copy(meta)
        buffer_bytes = arguments.integer("buffer_bytes", buffer_bytes, 1)
        sidecar_flags = arguments.sidecar_flags(aggregate)
        metrics = JobMetrics.of(metrics, has_aggregator=sidecar_flags is not None)
        top = Folder.at(root, OutageBudget() if on_error == "warn" else None)
        step_folder = (
            top / arguments.folder_name("name", name) / str(arguments.integer("step", step))
        )
        place = (
            arguments.optional_integer("rank", rank, 0),
            arguments.optional_integer("world_size", world_size, 1),
        )
        self._pid, self._is_open = os.getpid(), True
        self._lock = threading.RLock()  # re-entrant, since a signal handler may close the Writer
        self._named, self._resumes = metrics.texts_for_markers(), resume is not None
        self._member: RankFiles | Worker | None = None
        self._outcome: Outcome | None = None
        self._layout: Layout | None = None
        self._fast_path: FastPath | None = None
        self._model: Any = None
        if resume is None:
            if reuse is not None:
                raise InputError("reuse= needs resume=, with a new value for this evaluation.")
            arguments.require_small("meta", meta, arguments.MAX_META_BYTES)
            self.rank, self.world_size = resolve_rank(*place)
            writers = arguments.writing_ranks(ranks, self.world_size)
            opened = self._next_open(step_folder, writers, model, attempt, rank is not None)
            self._locate(step_folder, opened.attempt, sidecar_flags, metrics)
            self._join_as_rank(opened, writers, meta, buffer_bytes, attempt is not None)
        else:
            arguments.require_small("meta", meta, arguments.MAX_RESUMABLE_JSON_BYTES)
            terms = arguments.resume_terms(
                resume, self._size, self._draws, model, attempt=attempt, ranks=ranks
            )
            self.rank, self.world_size, writers = 0, 1, [0]
            with suppress(SetupError):  # only lockstep needs them
                self.rank, self.world_size = resolve_rank(*place)
            self._locate(step_folder, paths.resumable_attempt(terms.key), sidecar_flags, metrics)
            with self._writing():
                self._member = worker = Worker(
                    self._folder,
                    terms,
                    metrics=self._named,
                    meta=meta,
                    buffer_bytes=buffer_bytes,
                    commit_seconds=arguments.seconds("commit_seconds", commit_seconds),
                    place=place,
                    recheck=arguments.recheck_columns(recheck),
                    reuse=None if reuse is None else arguments.resume_key("reuse", reuse),
                )
                self._outcome = SealedOutcome(worker, self._aggregator)
        self._size_check = ColumnSizeCheck(self._size, len(writers))
        self._names_check: BackgroundCall[str | None] | None = None
        if sidecar_flags is not None and self.rank == writers[0]:
            self._names_check = check_in_background(metrics.texts(), sidecar_flags)
        self._opened_at, self._seconds_in_log = time.perf_counter(), 0.0
        self._waited_before = waited.seconds

    def _next_open(
        self,
        step: Folder,
        writers: Sequence[int],
        model: Any,
        attempt: str | None,
        rank_was_given: bool,
    ) -> Open:
        self._model, has_weights = model, model is not None and can_be_told_apart(model)
        try:
            return next_open(
                step.path,
                self.world_size,
                writers,
                attempt=attempt,
                rank_was_given=rank_was_given,
                may_repeat=has_weights or self._numbers_its_calls,
            )
        except OpenedAgain as again:
            place = writers.index(self.rank) if self.rank in writers else None
            refuse_second_open(step / again.earlier, place)

    def _locate(
        self, step: Folder, attempt: str, flags: Sequence[str] | None, metrics: JobMetrics
    ) -> None:
        self.attempt, self._folder = attempt, step / arguments.folder_name("attempt", attempt)
        self._aggregator = OwnAggregator(self._folder, flags, metrics)

    def _join_as_rank(
        self, opened: Open, writers: Sequence[int], meta: Any, buffer_bytes: int, id_was_given: bool
    ) -> None:
        start, is_first = None, self.rank == writers[0]
        with self._writing():
            if self.rank in writers:
                start = claim_rank(
                    self._folder,
                    opened,
                    writers.index(self.rank),
                    len(writers),
                    self._named,
                    self._draws,
                    size=self._size,
                    id_was_given=id_was_given,
                    relies_on_weights=opened.is_repeat and not self._numbers_its_calls,
                )
                self._member = RankFiles(self._folder, start, meta, buffer_bytes, is_first=is_first)
        self._outcome = RanksOutcome(self._folder, start, self._aggregator)
        if is_first:
            self._aggregator.start(self._named)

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
            if self._names_check and self._names_check.done():
                self._report_bad_names(self._names_check.result())
            if (member := self._member) is None or self._has_given_up:
                return
            try:
                if (fast_path := self._fast_path) and (copied := fast_path.copy(index, columns)):
                    member.flusher.put(copied, fast_path.layout)
                elif (batch := Batch.capture(index, columns, member.flusher.pinned)).rows:
                    layout = extend_layout(self._layout, batch, self._task)
                    arguments.require_draw_column(self._draws, layout.columns)
                    member.put(batch, layout)
                    self._layout = layout
                    self._size_check.observe(batch)
                    # A worker checks each id. With no size, each batch's growth is watched.
                    if self._size and not self._resumes:
                        self._fast_path = FastPath.like(index, columns, batch, layout)
            except WriteError as error:
                self._fail(error)
            self._seconds_in_log += time.perf_counter() - entered

    def remaining(
        self,
        source: Any,
        *,
        ids: Any = None,
        batch_size: int | None = None,
        batches: Iterable[Sequence[int]] | None = None,
        lockstep: bool = False,
        wait: bool = False,
        stall_seconds: float = 1800,
    ) -> Iterator[Any]:
        """Yield the samples that are not done, and that no live worker holds. It needs `resume=`.

        For a DataLoader it yields `(index, batch)`, where `ids` may give each position's id. For a
        range or a sequence of ids it yields lists of `batch_size` ids. `batches` are your own lists
        of positions. If some samples are done, a few of those come first, and `InputError` is
        raised if their outputs have changed. docs/resume.md has the rest.
        """
        worker = self._worker("remaining()")
        if not self._is_open or os.getpid() != self._pid:
            raise InputError(
                "Call remaining() inside the Writer's `with` block, in its own process."
            )
        if lockstep and wait:
            raise InputError(
                "wait=True cannot go with lockstep=True, where no rank takes over alone."
            )
        if lockstep and self._failure:  # whatever on_error= says, or the other ranks would hang
            raise self._failure
        batch_size = arguments.optional_integer("batch_size", batch_size, 1)
        stall_seconds = arguments.seconds("stall_seconds", stall_seconds)
        with self._writing(must_raise=lockstep):
            if worker:
                items = remaining(
                    worker,
                    source,
                    ids,
                    batch_size,
                    batches,
                    lockstep=lockstep,
                    wait=wait,
                    stall_seconds=stall_seconds,
                )
                return _OneThreadAtATime(self._while_open(items, lockstep=lockstep))
        return iter(())

    @cached_property
    def done(self) -> Set[Any]:
        """The ids that were durable when this Writer opened. It needs `resume=`."""
        worker = self._worker("writer.done")
        with self._writing():
            if worker:
                return DoneIds(worker.done_at_opening())
        return DoneIds(frozenset())

    def close(self) -> None:
        """Store what is left, then commit. A second call does nothing. Raises `WriteError`."""
        if os.getpid() != self._pid:  # a fork may have copied the lock while it was held
            return
        with self._lock:
            model = self._model
            if not (member := self._mark_closed()):
                return
            seconds = {"wall": time.perf_counter() - self._opened_at, "log": self._seconds_in_log}
            if waited.seconds > self._waited_before:
                seconds["data"] = waited.seconds - self._waited_before
            with self._writing():
                try:
                    member.commit(seconds, model)
                except BaseException as error:
                    member.abort(error)
                    raise
                if self._outcome:
                    self._outcome.on_close()

    def abort(self, error: BaseException) -> None:
        """Close without committing, and record `error` as the reason that there is no result.

        An exception that leaves the `with` block does the same. On a closed Writer it does nothing.
        With `resume=`, what was logged is committed all the same, and the evaluation stays open.
        """
        if member := self._mark_closed():
            member.abort(error)
            with suppress(OSError):  # `error` is the one to report
                if self._outcome:
                    self._outcome.on_close()

    def result(self, timeout: float | None = None) -> Result:
        """Wait up to `timeout` seconds for this attempt's result. Call it after closing.

        Raises `ResultTimeout`, or `EvaluationFailed` if there will be no number.
        """
        if self._is_open:
            raise InputError(
                "result() would wait for ever, because this rank has not committed. "
                "Call it after the `with` block, or after close()."
            )
        return wait_for(self._folder, self._require_outcome(), self._aggregator, timeout)

    def poll(self) -> Result | None:
        """This attempt's result, or None if there is none yet. Raises `EvaluationFailed`."""
        return look_once(self._require_outcome().poll)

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

    def _worker(self, what: str) -> Worker | None:
        """This process's worker, or None if it could not join and `on_error` is "warn"."""
        if not self._resumes:
            raise InputError(
                f"{what} needs resume= on the Writer, to say what is being evaluated: "
                "Writer(..., resume='ckpt-4000')."
            )
        return self._member if isinstance(self._member, Worker) else None

    def _while_open(
        self, items: Generator[Any, None, None], *, lockstep: bool
    ) -> Generator[Any, None, None]:
        with self._writing(must_raise=lockstep), closing(items):
            for item in items:
                if not self._is_open:
                    raise InputError(
                        "The Writer was closed before the loop over remaining() ended."
                    )
                if self._has_given_up and not lockstep:  # the work could not be kept
                    return
                yield item

    def _mark_closed(self) -> RankFiles | Worker | None:
        """Closes this Writer and returns its member: only once, and never in a forked process."""
        if not self._is_open or os.getpid() != self._pid:
            return None
        self._is_open, self._model = False, None
        return None if self._has_given_up else self._member

    @contextmanager
    def _writing(self, *, must_raise: bool = False) -> Iterator[None]:
        try:
            yield
        except WriteError as error:
            if must_raise:
                raise
            self._fail(error)

    def _fail(self, error: WriteError) -> None:
        """Raises `error`, or with `on_error="warn"` makes this Writer one that does nothing."""
        self._failure = error
        if self._on_error == "raise":
            raise error
        if not self._has_given_up:
            self._has_given_up = True
            if self._member:
                self._member.abort(error)
            what = "this worker adds no more" if self._resumes else "this evaluation gets no result"
            warnings.warn(f"The job goes on, but {what}. {error}", stacklevel=3)

    def _report_bad_names(self, problem: str | None) -> None:
        self._names_check = None
        if problem and self._on_error == "raise":
            raise InputError(problem)
        if problem:
            warnings.warn(problem, stacklevel=3)

    def _require_outcome(self) -> Outcome:
        # Other workers may complete a resumable one. A rank's abort record may have been lost.
        if self._outcome is None or (self._failure and not self._resumes):
            raise EvaluationFailed(f"{self._folder.path} failed. {self._failure}")
        return self._outcome


class _OneThreadAtATime(Iterator[Any]):
    """Lets threads share a generator."""

    def __init__(self, items: Generator[Any, None, None]) -> None:
        self._items, self._lock, self.close = items, threading.Lock(), items.close

    def __next__(self) -> Any:
        with self._lock:
            return next(self._items)


class FrameworkWriter(Writer):
    """A Writer that Lightning or the Trainer opens on every rank at once, so ranks stay in step."""

    _numbers_its_calls = True
