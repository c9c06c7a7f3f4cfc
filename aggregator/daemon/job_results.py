"""Sees to it that a job's objects end up in its results, whichever aggregator published first."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

from msgspec.structs import replace

from aggregator.directory.discovery import AttemptIndex
from aggregator.results.process import process_attempt
from aggregator.settings import Execution, Settings
from aggregator.sidecar.objects import Handover
from aggregator.sidecar.parent_job import ParentJob
from writer.format import paths
from writer.format.job_metrics import join_by_metric, without_stand_ins
from writer.format.records import replace_record
from writer.format.result import Result, read_published
from writer.format.storage import Folder

# Sends and shows a result. It returns the analysis, if that goes on in the background.
Deliver = Callable[[Result, Settings], Future[None] | None]

_PAUSE_SECONDS = 0.25
# Two aggregators that publish at one moment can lose one's metrics, so they are looked after.
_RESTORE_SECONDS = 30.0


class JobResults:
    """Passes the daemon's results on, and scores again any that came before their objects."""

    def __init__(
        self,
        job: ParentJob,
        top: Folder,
        settings: Settings,
        execution: Execution,
        deliver: Deliver,
    ) -> None:
        self._job, self._top, self._settings, self._execution = job, top, settings, execution
        self._deliver = deliver
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._complete: dict[str, Folder] = {}
        self._recent: dict[str, tuple[Result, str, float]] = {}

    def take_all(self, results: Iterable[Result]) -> None:
        """Takes each result from the daemon, and then does what is left."""
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        for result in results:
            self._take(result)
        self._stop.set()
        thread.join()

    def _take(self, result: Result) -> None:
        handover = self._job.objects.waiting().get(result.path)
        is_scored = result.has_numbers and result.state != "partial"
        if handover and is_scored and handover.is_used:
            with suppress(OSError):  # it stays waiting, so `_run` tries again
                self._finish(handover, result)
        elif not (handover and is_scored):
            with self._lock:
                self._deliver(result, self._settings)
        if is_scored:
            self._complete[result.path] = result.folder

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(_PAUSE_SECONDS)
            for path, handover in self._job.objects.waiting().items():
                if folder := self._complete.get(path):
                    with suppress(OSError):  # it could not be listed just now
                        self._score_again(handover, folder)
            for path, (result, digest, until) in list(self._recent.items()):
                _restore(result, digest)
                if time.monotonic() > until:
                    del self._recent[path]

    def _score_again(self, handover: Handover, folder: Folder) -> None:
        attempts = AttemptIndex(self._top).attempts_of(folder.parent)
        found = [one for one in attempts if one.folder == folder]
        result = found and process_attempt(found[0], self._settings, self._execution).result()
        if result and (result.has_numbers or handover.reply):
            self._finish(handover, result)
        else:  # the folder has been emptied for a rerun, which the daemon will report
            del self._complete[folder.path]

    def _finish(self, handover: Handover, result: Result) -> None:
        objects = self._job.objects
        stored = None if result.cleaned else read_published(result.folder)
        objects.mark_scored(handover)
        if stored:
            result = without_stand_ins(result)
            _restore(result, stored.markers_digest)
            until = time.monotonic() + _RESTORE_SECONDS
            self._recent[result.path] = result, stored.markers_digest, until
        if handover.reply:
            self._job.reply(handover.reply)
        # Slices and intervals are of the objects too.
        metrics = (*self._settings.metrics, *objects.requests(handover))
        with self._lock:
            analysis = self._deliver(result, dataclasses.replace(self._settings, metrics=metrics))
        if analysis:
            analysis.add_done_callback(lambda _: objects.release(handover))
        else:
            objects.release(handover)


def _restore(result: Result, digest: str) -> None:
    with suppress(OSError):
        stored = read_published(result.folder)
        if not stored or (stored.state, stored.markers_digest) != ("complete", digest):
            return
        has_lost = result.recipes.keys() - stored.recipes.keys()
        whole = replace(
            stored, **(join_by_metric(result, stored) if has_lost else join_by_metric(stored))
        )
        if whole != stored:
            replace_record(result.folder, paths.METRICS, whole)
