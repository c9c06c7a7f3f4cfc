"""The daemon's loop: visits each attempt that has changed or is due, and has it scored."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from aggregator.analysis.estimate import early_look
from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt, AttemptIndex, is_within, step_order
from aggregator.directory.liveness import STALE_AFTER_SECONDS, AttemptWatch, Clock
from aggregator.report.live_state import LiveState
from aggregator.results.process import GracePeriod, process_attempt
from aggregator.results.publish import publish_abandonment
from aggregator.results.status import Phase, Status, is_large, is_plainly_writing, read_status
from aggregator.settings import IN_THREADS, Execution, Settings
from aggregator.sidecar.parent_job import ParentJob
from aggregator.watch.early_work import EarlyWork
from aggregator.watch.file_events import FileEvents
from aggregator.watch.jobs import Jobs
from aggregator.watch.live_feed import LiveFeed
from aggregator.watch.reporting import LastReport
from aggregator.watch.retention import Retention
from aggregator.watch.silence import SilenceCheck
from writer.format import paths
from writer.format.result import PredictionsFile, Result
from writer.storage.folder import Folder

SCAN_SECONDS = 0.5
RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 3600.0
STUCK_SECONDS = 300.0


@dataclass(slots=True)
class _Followed:
    """All that the daemon remembers of one attempt. `files` is a hash of their names."""

    silence: SilenceCheck
    grace: GracePeriod
    reported: LastReport = field(default_factory=LastReport)
    files: int | None = None
    changed_at: float = 0.0
    retry_at: float = math.inf
    retry_pause: float = 0.0

    def report_again(self) -> None:
        self.files = self.reported.outcome = None


class _Job(NamedTuple):
    """The scoring of one attempt. It gives the status, and what to show, which may be partial."""

    future: Future[tuple[Status, Status]]
    began: float


class Watcher:
    """Follows the attempts under `top`, scores them and reports each outcome once.

    `on_advance` hears when an unfinished resumable attempt has come further. `page` is kept
    up to date for the live page. `parent` is the job that started this aggregator, if one did.
    """

    def __init__(
        self,
        top: Folder,
        settings: Settings,
        execution: Execution = IN_THREADS,
        *,
        stale_after: float = STALE_AFTER_SECONDS,
        keep_last: int | None = None,
        jobs: Jobs | None = None,
        parent: ParentJob | None = None,
        on_advance: Callable[[Result], None] = lambda result: None,
        page: LiveState | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._top, self._settings, self._execution = top, settings, execution
        self._stale_after, self._clock = stale_after, clock
        self._index = AttemptIndex(top)
        self._tracker = ChangeTracker(top, clock, may_write=True)
        self._steps: dict[Folder, dict[str, _Followed]] = {}
        # When to visit a step although no file changes, so that a scan skips the finished ones.
        self._due: dict[Folder, float] = {}
        self._on_advance, self._parent = on_advance, parent
        self._early = EarlyWork(settings, execution.memory.budget, parent, clock)
        self._feed = page and LiveFeed(page, self._index, self._watch_of, clock)
        self._jobs = jobs or Jobs(wait_seconds=None)
        self._scoring: dict[Folder, _Job] = {}
        # The steps that wait for room among the jobs, and whether each is large.
        self._queued: dict[Folder, bool] = {}
        self._retention: Retention | None = None
        if keep_last is not None:
            self._retention = Retention(keep_last, settings, self._timed_statuses)
        self._has_scanned = False
        self._scanned_at = self._had_room_at = clock()

    def follow(self) -> Generator[Result, None, None]:
        """Yields each outcome, for ever or until `parent` ends. The directory need not exist."""
        job = self._parent
        with closing(FileEvents(self._top.path)) as events:
            yield from self.scan()
            while (last := job.finished_attempts() if job else None) is None:
                is_behind = min(self._due.values(), default=math.inf) <= self._clock()
                hints = events.wait(0 if is_behind else SCAN_SECONDS)
                yield from self.scan(hints | self._news_of_parent())
        yield from self.scan({attempt.path for attempt in last} | self._news_of_parent())
        while (
            self._scoring or self._queued or any(self._followed(a).grace.is_running for a in last)
        ):
            time.sleep(SCAN_SECONDS / 5)
            yield from self.scan()

    def scan(self, hinted_paths: set[str] | None = None) -> Iterator[Result]:
        """Yields the outcomes that are new since the last scan."""
        now = self._clock()
        steps = self._tracker.changed_steps(hinted_paths or ())
        steps |= self._index.update(steps)
        if self._feed:  # before any scoring, which may take long
            self._feed.note_changes(steps)
        for attempt in self._tracker.announced:  # one that had been still may be at work again
            if followed := self._steps.get(attempt.parent, {}).get(attempt.name):
                followed.silence.look_soon()
                self._visit_at(attempt.parent, followed.silence.due_at)
        steps.update(step for step, due in self._due.items() if due <= now)
        for step in sorted(steps, key=step_order):
            yield from self._visit_step(step)
            yield from self._collect_finished()
            self._refresh_feed()
        yield from self._collect_finished()
        self._refresh_feed()
        for step, large in list(self._queued.items()):
            if self._jobs.has_room(is_large=large):
                yield from self._visit_step(step)
        self._clean(may_wait=False)
        self._has_scanned, self._scanned_at = True, self._clock()
        if self._jobs.has_room(is_large=False):
            self._had_room_at = self._scanned_at

    def trouble(self) -> str | None:
        """Says why new evaluations are not being scored, if they are not. Any thread may ask."""
        now = self._clock()
        if (seconds := now - self._scanned_at) > STUCK_SECONDS:
            return f"The scan has made no progress for {seconds:,.0f} s. Is the storage reachable?"
        if self._has_scanned and (seconds := now - self._had_room_at) > STUCK_SECONDS:
            return f"Every scoring thread has been busy for {seconds:,.0f} s. Does a metric hang?"
        return None

    def _news_of_parent(self) -> set[str]:
        """The paths of the job's new attempts. One that was reported too early is so again."""
        if (job := self._parent) is None:
            return set()
        for attempt in (new := job.new_attempts()):
            if job.was_held_back(attempt):
                self._followed(attempt).report_again()
            self._visit_at(attempt.parent, self._clock())
        return {attempt.path for attempt in new}

    def _refresh_feed(self) -> None:
        if self._feed:
            self._feed.refresh(self._tracker.is_following)

    def _followed(self, attempt: Folder) -> _Followed:
        known = self._steps.setdefault(attempt.parent, {})
        if attempt.name not in known:
            watch = AttemptWatch(attempt, self._stale_after, self._clock)
            silence = SilenceCheck(watch, self._tracker, SCAN_SECONDS, self._clock)
            known[attempt.name] = _Followed(silence, GracePeriod(self._clock))
        return known[attempt.name]

    def _watch_of(self, attempt: Folder) -> AttemptWatch:
        return self._followed(attempt).silence.watch

    def _visit_at(self, step: Folder, when: float) -> None:
        if when < self._due.get(step, math.inf):
            self._due[step] = when

    def _collect_finished(self) -> Iterator[Result]:
        for step in {one.parent for one, job in self._scoring.items() if job.future.done()}:
            yield from self._visit_step(step)

    def _visit_step(self, step: Folder) -> Iterator[Result]:
        self._due.pop(step, None)
        self._queued.pop(step, None)
        try:
            attempts = self._index.attempts_of(step)
            found = {one.folder.name: self._followed(one.folder) for one in attempts}
            for deleted in self._steps.get(step, {}).keys() - found.keys():
                self._scoring.pop(step / deleted, None)  # its job will publish nothing
                self._early.drop(step / deleted)
            self._steps[step] = found
            if self._retention:
                self._retention.note_attempts(step, attempts)
            for attempt in attempts:
                yield from self._visit(attempt, self._followed(attempt.folder))
            if not attempts:
                del self._steps[step]
        except OSError:  # it could not be listed just now
            self._due[step] = self._clock() + RETRY_SECONDS
        self._scanned_at = self._clock()

    def _visit(self, attempt: Attempt, followed: _Followed) -> Iterator[Result]:
        folder, silence = attempt.folder, followed.silence
        yield from self._finish_job(attempt, followed)
        if folder in self._scoring:
            return
        was_early = followed.reported.outcome is not None and (
            self._parent and self._parent.is_owed_a_result(folder)
        )
        if followed.reported.note_standing(attempt) or was_early:
            followed.report_again()
        if attempt.superseded:
            self._early.drop(folder)
        if hash(frozenset(attempt.files)) != followed.files or followed.retry_at <= self._clock():
            followed.changed_at = self._clock()
            if is_plainly_writing(attempt):
                self._note_outcome(attempt, followed, None)
            else:
                self._start_job(attempt, followed)
        if folder not in self._scoring and silence.due_at <= self._clock():
            self._check_silence(attempt, followed)
        yield from self._finish_job(attempt, followed)
        if folder not in self._scoring and folder.parent not in self._queued:
            if self._early.advance(attempt, silence.watch.tally, followed.changed_at):
                self._visit_at(folder.parent, self._clock())
            self._visit_at(folder.parent, min(followed.retry_at, silence.due_at))

    def _start_job(
        self, attempt: Attempt, followed: _Followed, abandoned: Status | None = None
    ) -> None:
        """Scores an attempt, or what there is of one that is `abandoned`, once there is room."""
        large, step = is_large(attempt), attempt.folder.parent
        if not self._jobs.has_room(is_large=large):
            self._queued[step] = large and self._queued.get(step, True)
            return
        recompute = self._settings.recompute and followed.reported.outcome is None
        settings = replace(self._settings, recompute=recompute)

        def score(settings: Settings) -> tuple[Status, Status]:
            status = abandoned or process_attempt(
                attempt,
                settings,
                self._execution,
                grace=followed.grace,
                ready=self._early.finish(attempt),
            )
            if status.phase not in (Phase.FAILED, Phase.ABANDONED):
                return status, status
            self._early.drop(attempt.folder, wait=settings.allow_partial)
            return status, early_look(status, settings, self._execution)

        work = partial(self._parent.score, attempt, score) if self._parent else score
        self._had_room_at = began = self._clock()
        future = self._jobs.start(lambda: work(settings), is_large=large)
        self._scoring[attempt.folder] = _Job(future, began)

    def _finish_job(self, attempt: Attempt, followed: _Followed) -> Iterator[Result]:
        job = self._scoring.get(attempt.folder)
        if job is None or not job.future.done():
            return
        del self._scoring[attempt.folder]
        # A newer attempt may have appeared meanwhile, and this one must not pass for the newest.
        status, shown = (
            replace(one, attempt=replace(attempt, files=one.attempt.files))
            for one in job.future.result()
        )
        self._note_outcome(status.attempt, followed, status)
        if self._feed:
            self._feed.note_outcome(status)
        if status.may_pass:
            # A costly failure, such as a full disk at the very end, is retried more rarely.
            now = self._clock()
            pause = max(RETRY_SECONDS, 4 * (now - job.began))
            if self._top.is_in_bucket:  # where each try costs money
                pause = max(pause, min(2 * followed.retry_pause, _LONGEST_RETRY_SECONDS))
            followed.retry_at, followed.retry_pause = now + pause, pause
        if self._retention:
            self._retention.note_outcome(status)
        if result := followed.reported.news(status, shown):
            yield result
            name = attempt.folder.parent.parent
            has_samples = status.phase is Phase.COMPLETE and not status.record.cleaned
            if self._retention and has_samples and is_within(name, self._top):
                self._retention.note_result(name)
                self._clean(may_wait=True)

    def _clean(self, *, may_wait: bool) -> None:
        if self._retention:
            busy = {one.parent for one in self._scoring} | self._queued.keys()
            self._retention.clean(busy, may_wait=may_wait)

    def _note_outcome(self, attempt: Attempt, followed: _Followed, status: Status | None) -> None:
        """Remembers what came of a visit. With no `status`, the attempt is still being written."""
        # Our own files count as seen, so that only their removal is a change.
        files = frozenset(attempt.files) | (_files_published_by(status) if status else set())
        followed.files, followed.retry_at = hash(files), math.inf
        phase = status.phase if status else Phase.WRITING
        followed.silence.note_phase(attempt, phase)
        if phase in (Phase.WRITING, Phase.COMMITTED):
            self._early.begin(attempt, followed.silence.watch, is_old=not self._has_scanned)
        else:
            self._early.drop(attempt.folder)

    def _check_silence(self, attempt: Attempt, followed: _Followed) -> None:
        """Reports an attempt's progress, or that its ranks or workers have stopped."""
        silence = followed.silence
        status = silence.look(attempt)
        if silence.has_just_moved and attempt.can_be_resumed:  # its workers add no file to say so
            self._early.begin(attempt, silence.watch, is_old=not self._has_scanned)
        if status is None:
            return
        if status.phase is Phase.ABANDONED:
            if not attempt.is_resumable:  # its workers watch each other
                publish_abandonment(attempt, status.record.error or "")
            self._start_job(attempt, followed, abandoned=status)
        elif status.phase is Phase.COMMITTED and attempt.can_be_resumed:
            self._start_job(attempt, followed)
        elif followed.reported.has_advanced(status):
            self._on_advance(status.result())
        elif status.phase in (Phase.COMPLETE, Phase.FAILED):
            self._early.drop(attempt.folder)

    def _timed_statuses(self, step: Folder) -> list[Status]:
        attempts = self._index.attempts_of(step)
        return [read_status(one, self._watch_of(one.folder)) for one in attempts]


def _files_published_by(status: Status) -> set[str]:
    if status.phase not in (Phase.COMPLETE, Phase.FAILED):
        return set()
    has_predictions = isinstance(status.record.predictions_file, PredictionsFile)
    return {paths.METRICS, paths.PREDICTIONS} if has_predictions else {paths.METRICS}
