"""Refreshes the estimates of running evaluations, on a thread that mostly rests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter

from aggregator.analysis.estimate import LACKS_VERDICTS, early_look
from aggregator.directory.discovery import Attempt, find_attempts
from aggregator.parallel import Cancelled
from aggregator.results.status import read_status
from aggregator.settings import Execution, Settings
from aggregator.verdicts.named import scorers_of
from writer.format.result import Result
from writer.storage.folder import Folder

_PAUSE_PER_SECOND = 10
# Each refresh reads every shard, and fewer new samples than this would hardly move the interval.
_GROWTH = 1.1
_RETRY_SECONDS = 5.0


@dataclass
class _Advance:
    """How far an evaluation had come at some time, and what has been told of it since."""

    name: str
    done: int
    at: float
    told: str | None = None


class Estimates:
    """Hands `on_estimate` a new estimate of each evaluation that has come far enough."""

    def __init__(
        self, settings: Settings, execution: Execution, on_estimate: Callable[[Result], None]
    ) -> None:
        self._settings, self._execution = replace(settings, allow_partial=True), execution
        self._on_estimate = on_estimate
        self._advances: dict[Folder, _Advance] = {}
        self._due_at: dict[Folder, float] = {}
        self._has_news, self._is_closed = threading.Event(), threading.Event()

    def note_advance(self, result: Result) -> None:
        done = result.progress["done"] if result.progress else 0
        before = last.done if (last := self._advances.get(result.folder)) else 0
        if not before <= done <= _GROWTH * before:  # fewer, if it was removed and begun again
            now = time.monotonic()
            self._advances[result.folder] = _Advance(result.name, done, now)
            self._due_at[result.folder] = min(now, self._due_at.get(result.folder, now))
            self._has_news.set()

    def refresh_next(self) -> float:
        """Refreshes the one that has waited longest. Returns how long to rest after that."""
        began, used = time.monotonic(), time.process_time()
        folder, _ = min(self._due_at.copy().items(), key=itemgetter(1))
        del self._due_at[folder]
        with suppress(Exception, Cancelled):  # scoring it will report what is wrong
            for attempt in find_attempts(folder):
                if attempt.can_be_resumed and not attempt.superseded:
                    self._refresh(attempt, self._advances[folder])
        return _PAUSE_PER_SECOND * max(time.monotonic() - began, time.process_time() - used)

    def _refresh(self, attempt: Attempt, advance: _Advance) -> None:
        before = read_status(attempt)
        status = early_look(before, self._settings, self._execution, in_background=True)
        notes, error = status.record.notes, status.record.error or ""
        note = notes.get("estimate")
        # What kept it from being scored, such as a mistyped metric, is added to its own error.
        said = note or error.removeprefix(before.record.error or "").strip()
        if said and said != advance.told:
            advance.told = said
            self._on_estimate(status.with_record(notes={**notes, "estimate": said}).result())
        # Verdicts come with no advance to announce them, so we look again, ever more rarely.
        if LACKS_VERDICTS in note if note else scorers_of(advance.name, self._settings):
            now = time.monotonic()
            self._due_at.setdefault(attempt.folder, now + max(_RETRY_SECONDS, now - advance.at))

    def __enter__(self) -> None:
        threading.Thread(target=self._run, name="estimates", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._has_news.set()

    def _run(self) -> None:
        while not self._is_closed.is_set():
            first = min(self._due_at.copy().values(), default=None)
            if first is not None and first <= time.monotonic():
                self._is_closed.wait(self.refresh_next())
            else:
                self._has_news.wait(None if first is None else first - time.monotonic())
                self._has_news.clear()
