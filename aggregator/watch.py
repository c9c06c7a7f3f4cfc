"""The daemon: scores each evaluation as it completes."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing

from aggregator.discovery import attempts_of, step_order
from aggregator.file_events import FileEvents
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


class Watcher:
    def __init__(self, top: Folder, settings: Settings) -> None:
        self._top, self._settings = top, settings
        self._tracker = Tracker(top)
        self._patience = Patience()
        self._retry_at: dict[Folder, float] = {}
        self._settled_files: dict[Folder, int] = {}
        self._reported: dict[Folder, int] = {}

    def follow(self, job: JobEnd | None = None) -> Generator[Result, None, None]:
        """Each outcome, once, for ever or until `job` has ended. The directory need not exist."""
        with closing(FileEvents(self._top.path)) as events:
            yield from self.scan()
            while (last := job.finished_attempts() if job else None) is None:
                yield from self.scan(events.wait(SCAN_SECONDS))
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

    def _settle_step(self, step: Folder) -> Iterator[Result]:
        for attempt in attempts_of(step, self._top):
            folder, files = attempt.folder, frozenset(attempt.files)
            if self._settled_files.get(folder) == hash(files) or not may_be_settled(
                folder, attempt.files
            ):
                continue
            began = time.monotonic()
            settled = settle(attempt, self._settings, self._patience)
            if settled.retry:
                # A costly failure, such as a full disk at the very end, is retried more rarely.
                now = time.monotonic()
                self._retry_at[step] = now + max(RETRY_SECONDS, 4 * (now - began))
            else:
                self._settled_files[folder] = hash(files | _published_files(settled.result))
            result = settled.result
            # Shard names hold a nonce, so a folder that was emptied and reused is news again.
            shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
            outcome = hash((result.error is None, shards))
            has_outcome = result.state in ("complete", "failed") or result.samples is not None
            if has_outcome and self._reported.get(folder) != outcome:
                self._reported[folder] = outcome
                yield result


def _published_files(result: Result) -> set[str]:
    """Our own writes are no news. Their removal is."""
    if result.state == "waiting":
        return set()
    return {names.METRICS, names.PREDICTIONS} if result.predictions else {names.METRICS}
