"""Reads what the job that started this aggregator sends, and tells when its work is done.

The job writes a `Message` for each attempt that it opens to standard input, which is a socket
that ends when it exits.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

import msgspec

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import AttemptWatch, Clock
from aggregator.results.status import Phase, Status, is_plainly_writing, read_status
from aggregator.settings import Settings
from aggregator.sidecar.objects import Handover, JobObjects
from writer.format import paths
from writer.format.job_metrics import Message, is_from_job
from writer.format.records import Start, read_if_valid
from writer.format.result import Result
from writer.format.resumable.records import Seal
from writer.storage.folder import Folder

# A live rank reports every few seconds, but NFS can hide that for a minute.
SILENCE_SECONDS = 90.0
# A large pickle may arrive after the markers. If it is later still, the attempt is scored again.
_ARRIVAL_SECONDS = 2.0


class ParentJob:
    """The attempts that the job opens, and the objects to score them with."""

    def __init__(
        self,
        lines: Iterable[str],
        clock: Clock = time.monotonic,
        *,
        metric_timeout: float | None = None,
    ) -> None:
        self.objects = JobObjects(metric_timeout)
        self._attempts: list[Folder] = []
        self._unfinished: dict[Folder, AttemptWatch] = {}
        self._told = 0
        self._held_back: set[str] = set()
        self._lock = threading.Lock()
        self._has_heard = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(lines, clock), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str], clock: Clock) -> None:
        try:
            with suppress(ConnectionError):  # the job was killed
                for line in lines:
                    with suppress(ValueError, msgspec.DecodeError):
                        self._take(msgspec.json.decode(line, type=Message), clock)
                    self._has_heard.set()
        finally:
            self._has_heard.set()

    def _take(self, message: Message, clock: Clock) -> None:
        attempt = Folder.at(message.attempt)
        if message.is_given_up:
            self._unfinished.pop(attempt, None)
            return
        with self._lock:
            self._attempts.append(attempt)
        self._unfinished[attempt] = AttemptWatch(attempt, SILENCE_SECONDS, clock)
        if message.objects:
            self.objects.add(message)

    def wait_for_first_message(self) -> None:
        """Waits for the attempt that the job started us for, which may be complete already."""
        self._has_heard.wait()

    def new_attempts(self) -> list[Folder]:
        """Returns the attempts that the job has opened since the last call."""
        new = self._attempts[self._told :]
        self._told += len(new)
        return new

    def owns(self, attempt: Folder) -> bool:
        """Tells whether the job has opened an attempt. Its message may also be on the way."""
        with self._lock:
            if not (is_ours := attempt in reversed(self._attempts)):
                self._held_back.add(attempt.path)
            return is_ours

    def was_held_back(self, attempt: Folder) -> bool:
        """Tells, once, that `owns` was asked about an attempt before the job had named it."""
        with self._lock:
            was = attempt.path in self._held_back
            self._held_back.discard(attempt.path)
            return was

    def score(
        self,
        attempt: Attempt,
        work: Callable[[Settings], tuple[Status, Status]],
        settings: Settings,
    ) -> tuple[Status, Status]:
        """Calls `work` with the attempt's objects in its settings, and tells the job of it."""
        named = _objects_named_by(attempt)
        may_come = bool(named) and paths.METRICS not in attempt.files
        if not (handover := self.objects.of(attempt.folder, _ARRIVAL_SECONDS * may_come)):
            return work(settings)
        status, shown = work(self._with_objects(settings, handover, named))
        handover.phase = status.phase
        has_ended = status.phase in (Phase.COMPLETE, Phase.FAILED) and not status.may_pass
        if handover.reply and has_ended:
            with suppress(OSError):  # the job has gone
                os.write(0, f"{handover.reply}\n".encode())
        return status, shown

    def early_settings(self, attempt: Attempt, settings: Settings) -> Settings | None:
        """Adds an unfinished attempt's objects to `settings`. It is None until they have loaded."""
        if attempt.is_resumable:  # its objects come only once it is complete
            return settings
        named, handover = _objects_named_by(attempt), self.objects.of(attempt.folder)
        if handover and self.objects.are_loaded(handover):
            return self._with_objects(settings, handover, named)
        return settings if named == set() else None

    def _with_objects(
        self, settings: Settings, handover: Handover, named: set[str] | None
    ) -> Settings:
        if named is not None and named.isdisjoint(handover.sources):  # another job has the folder
            return settings
        return replace(settings, job_objects=self.objects.requests(handover))

    def is_owed_a_result(self, attempt: Folder) -> bool:
        """Tells whether an attempt's objects came too late for the result that was reported."""
        handover = self.objects.of(attempt)
        return handover is not None and handover.phase in (None, Phase.COMPLETE)

    def deliver(
        self,
        result: Result,
        settings: Settings,
        send: Callable[[Result, Settings], Future[None] | None],
    ) -> None:
        """Passes a result on, unless the job's objects are still to be added to it.

        `send` returns the analysis, if that goes on in the background and so still needs them.
        """
        handover = self.objects.of(result.folder)
        if not (handover and result.has_numbers and result.state != "partial"):
            send(result, settings)
        elif handover.phase is Phase.COMPLETE:
            self.objects.mark_scored(handover)
            metrics = (*settings.metrics, *self.objects.requests(handover))
            if analysis := send(result, replace(settings, metrics=metrics)):
                analysis.add_done_callback(lambda _: self.objects.release(handover))
            else:
                self.objects.release(handover)

    def finished_attempts(self) -> list[Folder] | None:
        """Returns the job's attempts, once it has exited and none of their ranks is at work."""
        if self._reader.is_alive():
            return None
        self._unfinished = {
            folder: watch
            for folder, watch in self._unfinished.items()
            if _may_commit(folder, watch)
        }
        return None if self._unfinished else self._attempts


def _objects_named_by(attempt: Attempt) -> set[str] | None:
    """The texts that stand for objects in the attempt's records, if those can be read yet."""
    record = (
        read_if_valid(attempt.folder, paths.SEAL, Seal)
        if attempt.is_resumable
        else read_if_valid(attempt.folder, paths.record_file(0, "start"), Start)
    )
    return {*filter(is_from_job, record.metrics)} if record else None


def _may_commit(folder: Folder, watch: AttemptWatch) -> bool:
    files = folder.list().files
    # Rank 0 started us, and it has gone. A worker starts us only once nothing is left to commit.
    if paths.record_file(0, "marker") not in files:
        return False
    attempt = Attempt(folder, "", files)
    if is_plainly_writing(attempt) and watch.sample(attempt):
        return True
    return read_status(attempt, watch).phase is Phase.WRITING
