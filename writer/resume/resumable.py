"""What a `Writer` does in place of a rank's work, when it is given `resume=`."""

from __future__ import annotations

import os
import secrets
import warnings
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager, suppress
from typing import Any

from writer import arguments
from writer.capture.batch import Batch
from writer.capture.layout import extend_layout
from writer.capture.size_warning import ColumnSizeCheck
from writer.errors import EvaluationFailed, InputError, SetupError, WriteError
from writer.format import paths
from writer.format.job_metrics import with_job_metrics
from writer.format.records import read_if_valid
from writer.format.result import Result
from writer.format.resumable.records import Id, Seal, Terms
from writer.format.storage import Folder
from writer.format.tasks import DeclaredTask
from writer.handover.metrics import JobMetrics
from writer.launch.attempt_id import job_token
from writer.launch.rank import environment_number, process_group, resolve_rank
from writer.resume.ids import DoneIds
from writer.resume.outcome import await_sealed, poll_sealed
from writer.resume.remaining import Launch, remaining
from writer.resume.worker import Worker
from writer.sidecar import Sidecar, sidecar_for

_lockstep_loops: Counter[tuple[str, str]] = Counter()
os.register_at_fork(after_in_child=_lockstep_loops.clear)


class Resumable:
    """Joins the evaluation that `terms.key` names. With `only_warns`, a failed write only warns."""

    def __init__(
        self,
        step: Folder,
        terms: Terms,
        *,
        task: DeclaredTask,
        metrics: JobMetrics,
        meta: Any,
        buffer_bytes: int,
        commit_seconds: float,
        place: tuple[int | None, int | None],
        sidecar_flags: Sequence[str] | None,
        only_warns: bool,
    ) -> None:
        self.folder = step / paths.resumable_attempt(terms.key)
        self._task, self._place, self._only_warns = task, place, only_warns
        self._sidecar_flags, self._metrics = sidecar_flags, metrics
        self._named = metrics.texts_for_markers()
        self._reply: str | None = None
        self._sidecar: Sidecar | None = None
        self._failure: WriteError | None = None
        self._size_check = ColumnSizeCheck(terms.size, 1)
        self.rank, self.world_size = 0, 1
        with suppress(SetupError):  # only lockstep needs them
            self.rank, self.world_size = resolve_rank(*place)
        self._worker: Worker | None = None
        with self._writing():
            self._worker = Worker(
                self.folder,
                terms,
                metrics=self._named,
                meta=meta,
                buffer_bytes=buffer_bytes,
                commit_seconds=commit_seconds,
            )
        self._was_sealed = bool(self._worker and self._worker.ledger.is_sealed)
        self.done = DoneIds(self._done_at_opening)

    def declare(self, task: DeclaredTask, metrics: JobMetrics) -> None:
        """Replaces the task and the metrics, before anything is logged."""
        self._task, self._metrics = task, metrics
        self._named[:] = metrics.texts_for_markers()  # the commits are written from this very list

    def log(self, index: Any, columns: Mapping[str, Any]) -> None:
        if self._worker is None or (self._failure and self._only_warns):
            return
        with self._writing():
            if (batch := Batch.capture(index, columns, self._worker.flusher.pinned)).rows:
                layout = extend_layout(self._worker.layout, batch, self._task)
                arguments.require_draw_column(self._worker.terms.draws, layout.columns)
                self._worker.put(batch, layout)
                self._size_check.observe(batch)

    def remaining(
        self,
        source: Any,
        ids: Any,
        batch_size: int | None,
        *,
        lockstep: bool,
        wait: bool,
        stall_seconds: float,
    ) -> Iterator[Any]:
        if lockstep and wait:
            raise InputError(
                "wait=True cannot go with lockstep=True, where no rank takes over alone."
            )
        if lockstep and self._failure:  # whatever on_error= says, or the other ranks would hang
            raise self._failure
        options: dict[str, Any] = {"wait": wait, "stall_seconds": stall_seconds}
        if self._worker and lockstep:
            return remaining(self._worker, source, ids, batch_size, self._next_launch(), **options)
        with self._writing():
            if self._worker:
                return self._until_failure(
                    remaining(self._worker, source, ids, batch_size, None, **options)
                )
        return iter(())

    def close(self, error: BaseException | None) -> None:
        """Commits and leaves. If `error` is on its way out, a failure here only warns."""
        if self._worker is None:
            return
        try:
            with self._writing():
                self._worker.close(error)
        except WriteError as failure:
            if error is None:
                raise
            if not isinstance(error, WriteError):
                warnings.warn(str(failure), stacklevel=4)
        if self._worker.ledger.is_sealed:
            with self._writing():
                self._start_aggregator()

    def result(self, timeout: float | None) -> Result:
        if self._worker is None:
            raise EvaluationFailed(f"{self.folder.path} could not be joined. {self._failure}")
        return await_sealed(self._worker, timeout, self.poll, self._start_aggregator)

    def poll(self) -> Result | None:
        found = poll_sealed(self.folder)
        if not (found and self._metrics.objects and self._sidecar_flags is not None):
            return found
        if not self._was_sealed and (whole := with_job_metrics(found)):
            return whole
        # It is another aggregator's result, or that of an earlier run's objects.
        if not (sidecar := self._start_aggregator()):
            return None
        is_settled = not self._reply or sidecar.has_replied(self._reply)
        return poll_sealed(self.folder) if is_settled else None

    def _done_at_opening(self) -> Set[Id]:
        with self._writing():
            if self._worker:
                return self._worker.done_at_opening()
        return frozenset()

    def _start_aggregator(self) -> Sidecar | None:
        if self._sidecar is None and self._sidecar_flags is not None:
            # The seal names the objects with the token of whichever worker opened last.
            seal = read_if_valid(self.folder, paths.SEAL, Seal)
            if self._metrics.objects and not seal:  # it is listed, but late to show
                return None
            message = self._metrics.message(
                self.folder.path, seal.metrics if seal else (), with_reply=True
            )
            self._sidecar = sidecar_for(self.folder.parent.parent.parent, self._sidecar_flags)
            self._sidecar.expect(message)
            self._reply = message.reply
        return self._sidecar

    def _next_launch(self) -> Launch:
        rank, world_size = resolve_rank(*self._place)
        # Tensor-parallel peers of a single replica have a world size of 1, and share a plan too.
        has_peers = world_size > 1 or process_group() or (environment_number("WORLD_SIZE") or 1) > 1
        try:
            token = job_token() if has_peers else secrets.token_hex(6)
        except SetupError as error:
            raise SetupError(
                "With lockstep=True, the ranks must be able to tell this launch from an earlier "
                "one. Call torch.distributed.init_process_group before remaining()."
            ) from error
        _lockstep_loops[self.folder.path, token] += 1
        return Launch(
            f"{token}-{world_size}-{_lockstep_loops[self.folder.path, token]}", rank, world_size
        )

    def _until_failure(self, items: Generator[Any, None, None]) -> Iterator[Any]:
        with self._writing(), closing(items):
            for item in items:
                if self._failure and self._only_warns:  # the work could not be kept
                    return
                yield item

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except WriteError as error:
            is_first, self._failure = self._failure is None, error
            if not self._only_warns:
                raise
            if is_first:
                warnings.warn(
                    f"The job goes on, but this worker adds no more. {error}", stacklevel=5
                )
