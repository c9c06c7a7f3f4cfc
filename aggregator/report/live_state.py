"""The live page's view of the directory. It only reads, and only what has changed."""

from __future__ import annotations

import threading
import time
from typing import Any

from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import attempts_of, step_order
from aggregator.directory.liveness import Liveness
from aggregator.report.views import key_of, summarise
from aggregator.results.process import inspect
from writer.format.progress import all_ranks
from writer.format.result import Result
from writer.format.storage import Folder

_FRESH_SECONDS = 0.5


class LiveState:
    def __init__(self, top: Folder, stale_after: float) -> None:
        self._liveness = Liveness(stale_after, use_stamps=False)
        self._top, self._tracker = top, ChangeTracker(top)
        self._steps: dict[Folder, list[dict[str, Any]]] = {}
        self._folders: dict[str, Folder] = {}
        self._lock, self._looked_at = threading.Lock(), -_FRESH_SECONDS

    def summaries(self) -> list[dict[str, Any]]:
        """The newest attempt of each run, name and step."""
        with self._lock:
            if time.monotonic() - self._looked_at >= _FRESH_SECONDS:
                waiting = {
                    s
                    for s, found in self._steps.items()
                    if any(one["state"] == "waiting" for one in found)
                }
                for step in self._tracker.look() | waiting:
                    self._steps[step] = self._summarise(step)
                self._looked_at = time.monotonic()
            return [
                one for step in sorted(self._steps, key=step_order) for one in self._steps[step]
            ]

    def result(self, key: str) -> Result | None:
        """Only an evaluation that the scan found can be asked for."""
        self.summaries()
        folder = self._folders.get(key)
        found = attempts_of(folder.parent, self._top) if folder else []
        for attempt in found:
            if attempt.folder == folder:
                with self._lock:
                    return self._liveness.judge(attempt, inspect(attempt))[0]
        return None

    def _summarise(self, step: Folder) -> list[dict[str, Any]]:
        summaries = []
        for attempt in attempts_of(step, self._top):
            if not attempt.superseded or attempt.folder == self._top:
                result, unfinished = self._liveness.judge(attempt, inspect(attempt))
                ranks = all_ranks(attempt.folder, attempt.files) if result.error else []
                ranks = [*unfinished, *(rank for rank in ranks if rank.state == "committed")]
                summaries.append(summarise(result, ranks))
                self._folders[key_of(result)] = attempt.folder
        return summaries
