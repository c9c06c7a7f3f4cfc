"""The daemon: scores each evaluation as it completes."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from aggregator.daemon.file_events import FileEvents
from aggregator.daemon.parent_job import ParentJob
from aggregator.daemon.precompute import Precomputer
from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt, attempts_of, step_order
from aggregator.directory.liveness import STALE_AFTER_SECONDS, Liveness
from aggregator.results.clean import plan_removals
from aggregator.results.partial import score_partial
from aggregator.results.process import Patience, inspect, settle
from aggregator.settings import Settings
from aggregator.shards.markers import may_be_settled
from writer.format import paths
from writer.format.result import Result
from writer.format.storage import Folder

SCAN_SECONDS = 0.5
RETRY_SECONDS = 2.0
# Then finished evaluations get their turn.
_HEAD_START_SECONDS = 0.5
_PULSE_SECONDS = 15.0


class Watcher:
    def __init__(
        self,
        top: Folder,
        settings: Settings,
        stale_after: float = STALE_AFTER_SECONDS,
        keep_last: int | None = None,
    ) -> None:
        self._liveness, self._keep_last = Liveness(stale_after, use_stamps=False), keep_last
        self._pulse_at: dict[Folder, float] = {}
        self._cleaned: set[Folder] = set()
        self._top, self._settings = top, settings
        self._tracker = ChangeTracker(top)
        self._patience = Patience()
        self._head_start = Precomputer(settings)
        self._has_scanned = False
        self._retry_at: dict[Folder, float] = {}
        self._settled_files: dict[Folder, int] = {}
        self._reported: dict[Folder, int] = {}

    def follow(self, job: ParentJob | None = None) -> Generator[Result, None, None]:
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
        for folder in [folder for folder, due in self._pulse_at.items() if due <= now]:
            with suppress(OSError):
                yield from self._take_pulse(folder)
        self._has_scanned = True
        self._head_start.forget_the_silent()

    def _settle_step(self, step: Folder) -> Iterator[Result]:
        for attempt in attempts_of(step, self._top):
            if attempt.folder not in self._reported:
                self._cleaned.discard(step)
            if self._settled_files.get(attempt.folder) == hash(frozenset(attempt.files)):
                continue
            state = "waiting"
            if may_be_settled(attempt.folder, attempt.files):
                result = self._settle(attempt)
                yield from self._report(attempt, result)
                state = result.state
            if state == "waiting":
                self._pulse_at.setdefault(attempt.folder, 0)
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

    def _take_pulse(self, folder: Folder) -> Iterator[Result]:
        """An attempt that is abandoned gets no more of these until its files change."""
        due = time.monotonic() + min(self._liveness.stale_after / 4, _PULSE_SECONDS)
        self._pulse_at[folder] = due
        found = [one for one in attempts_of(folder.parent, self._top) if one.folder == folder]
        result = inspect(found[0]) if found else None
        if result is None or result.state == "failed" or result.samples is not None:
            del self._pulse_at[folder]
            self._liveness.forget(folder)
        elif why := self._liveness.pulse(found[0]).abandoned_because:
            del self._pulse_at[folder]
            if result.state == "waiting":
                yield from self._report(found[0], replace(result, state="abandoned", error=why))

    def _report(self, attempt: Attempt, result: Result) -> Iterator[Result]:
        if not self._is_news(attempt, result):
            return
        yield (
            score_partial(attempt, result, self._settings)
            if self._settings.allow_partial
            else result
        )
        if "cleaned" in result.notes:
            self._cleaned.add(attempt.folder.parent)
        elif result.state == "complete" and self._keep_last is not None:
            self._clean_before(attempt.folder.parent)

    def _clean_before(self, latest: Folder) -> None:
        """Not the step just scored, whose job may be about to read its predictions."""
        name, keep = latest.parent, max(0, (self._keep_last or 0) - 1)
        if not f"{name.path}/".startswith(self._top.path_of("")):
            return  # the other steps lie outside what we were given
        steps = [name / step for step in name.list().folders if paths.is_step(step)]
        earlier = [
            s for s in steps if s not in self._cleaned and step_order(s) < step_order(latest)
        ]
        attempts = [
            one for step in sorted(earlier, key=step_order) for one in attempts_of(step, self._top)
        ]
        for removal in list(plan_removals(attempts, keep, self._liveness)):
            removal.carry_out()
            if removal.reason == "old":
                self._cleaned.add(removal.folder.parent)

    def _is_news(self, attempt: Attempt, result: Result) -> bool:
        if result.state not in ("complete", "failed", "abandoned") and result.samples is None:
            return False
        if "cleaned" in result.notes and attempt.folder in self._reported:
            return False
        # Shard names hold a nonce, so a folder that was emptied and reused is news again.
        shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
        outcome, before = (
            hash((result.state if result.error else None, shards)),
            self._reported.get(attempt.folder),
        )
        self._reported[attempt.folder] = outcome
        return outcome != before


def _published_files(result: Result) -> set[str]:
    """Our own writes are no news. Their removal is."""
    if result.state == "waiting":
        return set()
    return {paths.METRICS, paths.PREDICTIONS} if result.predictions else {paths.METRICS}
