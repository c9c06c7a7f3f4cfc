"""Refreshes the estimates of running evaluations, on a thread that mostly rests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from aggregator.analysis.estimate import early_look
from aggregator.directory.discovery import find_attempts
from aggregator.parallel import Cancelled
from aggregator.results.status import read_status
from aggregator.settings import Execution, Settings
from aggregator.verdicts.named import scorers_of
from writer.format.result import Result
from writer.storage.folder import Folder

_PAUSE_PER_SECOND = 10
# Each refresh reads every shard, and fewer new samples than this would hardly move the interval.
_GROWTH = 1.1


class Estimates:
    """Hands `on_estimate` a new estimate of each evaluation that has come far enough."""

    def __init__(
        self, settings: Settings, execution: Execution, on_estimate: Callable[[Result], None]
    ) -> None:
        self._settings, self._execution = replace(settings, allow_partial=True), execution
        self._on_estimate = on_estimate
        self._done: dict[Folder, int] = {}
        self._due: dict[Folder, str] = {}
        self._has_news, self._is_closed = threading.Event(), threading.Event()

    def note_advance(self, result: Result) -> None:
        done = result.progress["done"] if result.progress else 0
        if done > _GROWTH * self._done.get(result.folder, 0):
            self._done[result.folder], self._due[result.folder] = done, result.name
            self._has_news.set()

    def refresh_next(self) -> float:
        """Refreshes the one that has waited longest. Returns how long to rest after that."""
        began, used = time.monotonic(), time.process_time()
        name = self._due.pop(folder := next(iter(self._due.copy())))
        with suppress(Exception, Cancelled):  # scoring it will report what is wrong
            # The daemon is calling the scorers already, and a second call may cost money.
            for attempt in [] if scorers_of(name, self._settings) else find_attempts(folder):
                result = early_look(read_status(attempt), self._settings, self._execution).result()
                if result.intervals:
                    self._on_estimate(result)
        return _PAUSE_PER_SECOND * max(time.monotonic() - began, time.process_time() - used)

    def __enter__(self) -> None:
        threading.Thread(target=self._run, name="estimates", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._has_news.set()

    def _run(self) -> None:
        while not self._is_closed.is_set() and self._has_news.wait():
            self._has_news.clear()
            while self._due and not self._is_closed.is_set():
                self._is_closed.wait(self.refresh_next())
