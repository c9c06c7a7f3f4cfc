"""The live page's view of the directory. It only reads, and only what has changed."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from typing import Any

from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt, attempts_of, step_order
from aggregator.directory.liveness import SilenceTimer
from aggregator.report.summaries import key_of, summarise
from aggregator.results.status import Phase, Status, read_status
from writer.format.progress import all_ranks
from writer.format.result import Result
from writer.format.storage import Folder

_FRESH_SECONDS = 0.5


class LiveState:
    """Keeps a summary of each evaluation under `top`, for the page and the API."""

    def __init__(self, top: Folder, stale_after: float) -> None:
        self._timers = defaultdict[Folder, SilenceTimer](lambda: SilenceTimer(stale_after))
        self._top, self._tracker = top, ChangeTracker(top)
        self._steps: dict[Folder, list[dict[str, Any]]] = {}
        self._waiting: set[Folder] = set()
        self._folders: dict[str, Folder] = {}
        self._lock, self._looked_at = threading.Lock(), -_FRESH_SECONDS

    def summaries(self) -> list[dict[str, Any]]:
        """Summarises the newest attempt of each run, name and step."""
        with self._lock:
            if time.monotonic() - self._looked_at >= _FRESH_SECONDS:
                for step in self._tracker.changed_steps() | self._waiting:
                    self._steps[step] = self._summarise(step)
                self._looked_at = time.monotonic()
            return [
                one for step in sorted(self._steps, key=step_order) for one in self._steps[step]
            ]

    def result(self, key: str) -> Result | None:
        """Reads the whole result of an evaluation, which must be one that the scan found."""
        self.summaries()
        folder = self._folders.get(key)
        found = attempts_of(folder.parent, self._top) if folder else []
        for attempt in found:
            if attempt.folder == folder:
                with self._lock:
                    return self._status(attempt).result()
        return None

    def _status(self, attempt: Attempt) -> Status:
        return read_status(attempt, self._timers[attempt.folder])

    def _summarise(self, step: Folder) -> list[dict[str, Any]]:
        summaries = []
        self._waiting.discard(step)
        for attempt in attempts_of(step, self._top):
            if not attempt.superseded or attempt.folder == self._top:
                status = self._status(attempt)
                result, unfinished = status.result(), status.activity.ranks
                if status.phase in (Phase.WRITING, Phase.COMMITTED):
                    self._waiting.add(step)
                ranks = (
                    all_ranks(attempt.folder, attempt.files)
                    if result.error and not attempt.is_resumable
                    else []
                )
                ranks = [*unfinished, *(rank for rank in ranks if rank.state == "committed")]
                summaries.append(summarise(result, ranks))
                self._folders[key_of(result)] = attempt.folder
        return summaries
