"""The daemon: scores each evaluation as it completes."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing

from aggregator.discovery import Attempt, attempts_of, step_order
from aggregator.file_events import FileEvents
from aggregator.head_start import HeadStart
from aggregator.job_end import JobEnd
from aggregator.markers import may_be_settled
from aggregator.settings import Settings
from aggregator.settle import Patience, settle
from aggregator.tracker import Tracker
from writer.format import names
from writer.format.result import Result
from writer.format.storage import Folder

SCAN_SECONDS = 0.5
RETRY_SECONDS = 2.0
# Then finished evaluations get their turn.
_HEAD_START_SECONDS = 0.5


class Watcher:
    def __init__(self, top: Folder, settings: Settings) -> None:
        self._top, self._settings = top, settings
        self._tracker = Tracker(top)
        self._patience = Patience()
        self._head_start = HeadStart(settings)
        self._has_scanned = False
        self._retry_at: dict[Folder, float] = {}
        self._settled_files: dict[Folder, int] = {}
        self._reported: dict[Folder, int] = {}

    def follow(self, job: JobEnd | None = None) -> Generator[Result, None, None]:
        """Each outcome, once, for ever or until `job` has ended. The directory need not exist."""
        with closing(FileEvents(self._top.path)) as events:
            yield from self.scan()
            while (last := job.finished_attempts() if job else None) is None:
                yield from self.scan(
                    events.wait(0 if 0 in self._retry_at.values() else SCAN_SECONDS)
                )
        yield from self.scan({attempt.path for attempt in last})
        while any(self._patience.is_running_for(attempt.path) for attempt in last):
            time.sleep(SCAN_SECONDS)
            yield from self.scan()

    def scan(self, hinted_paths: set[str] | None = None) -> Iterator[Result]:
        """The outcomes that are new since the last scan."""
        now = time.monotonic()
        steps = self._tracker.look(hinted_paths or ())
        steps.update(step for step, due in self._retry_at.items() if due <= now)
        for step in sorted(steps, key=step_order):
            self._retry_at.pop(step, None)
            try:
                yield from self._settle_step(step)
            except OSError:  # it could not be listed just now
                self._retry_at[step] = time.monotonic() + RETRY_SECONDS
        self._has_scanned = True
        self._head_start.forget_the_silent()

    def _settle_step(self, step: Folder) -> Iterator[Result]:
        for attempt in attempts_of(step, self._top):
            if self._settled_files.get(attempt.folder) == hash(frozenset(attempt.files)):
                continue
            state = "waiting"
            if may_be_settled(attempt.folder, attempt.files):
                result = self._settle(attempt)
                if self._is_news(attempt, result):
                    yield result
                state = result.state
            # What was unfinished before we started may well be dead, so it waits for a change.
            if state != "waiting" or attempt.superseded:
                self._head_start.forget(attempt.folder)
            elif self._has_scanned and self._head_start.advance(attempt, _HEAD_START_SECONDS):
                self._retry_at[step] = 0

    def _settle(self, attempt: Attempt) -> Result:
        began, ready = time.monotonic(), self._head_start.summaries(attempt.folder)
        settled = settle(attempt, self._settings, self._patience, ready)
        if settled.retry:
            # A costly failure, such as a full disk at the very end, is retried more rarely.
            now = time.monotonic()
            self._retry_at[attempt.folder.parent] = now + max(RETRY_SECONDS, 4 * (now - began))
        else:
            files = frozenset(attempt.files) | _published_files(settled.result)
            self._settled_files[attempt.folder] = hash(files)
        return settled.result

    def _is_news(self, attempt: Attempt, result: Result) -> bool:
        if result.state not in ("complete", "failed") and result.samples is None:
            return False
        # Shard names hold a nonce, so a folder that was emptied and reused is news again.
        shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
        outcome, before = hash((result.error is None, shards)), self._reported.get(attempt.folder)
        self._reported[attempt.folder] = outcome
        return outcome != before


def _published_files(result: Result) -> set[str]:
    """Our own writes are no news. Their removal is."""
    if result.state == "waiting":
        return set()
    return {names.METRICS, names.PREDICTIONS} if result.predictions else {names.METRICS}
