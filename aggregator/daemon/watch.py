"""The daemon: scores each evaluation as it completes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from aggregator.daemon.file_events import FileEvents
from aggregator.daemon.jobs import Jobs
from aggregator.daemon.live_feed import LiveFeed
from aggregator.daemon.precompute import Precomputer
from aggregator.daemon.retention import Retention
from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt, AttemptIndex, is_within, step_order
from aggregator.directory.liveness import STALE_AFTER_SECONDS, AttemptWatch, Clock
from aggregator.report.live_state import LiveState
from aggregator.results.partial import score_partial
from aggregator.results.process import GracePeriod, process_attempt
from aggregator.results.publish import publish_abandonment
from aggregator.results.status import Phase, Status, is_large, is_plainly_writing, read_status
from aggregator.settings import IN_THREADS, Execution, Settings
from aggregator.sidecar.parent_job import ParentJob
from aggregator.verdicts.early import EarlyScoring, early_scorers
from aggregator.verdicts.named import Refused
from writer.format import paths
from writer.format.result import PredictionsFile, Result, read_published
from writer.format.storage import Folder

SCAN_SECONDS = 0.5
RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 3600.0
STUCK_SECONDS = 300.0
_SILENCE_CHECK_SECONDS, _PROGRESS_SECONDS = 15.0, 10.0
# Then finished evaluations get their turn.
_PRECOMPUTE_SECONDS = 0.5
_MAX_PRECOMPUTED_BYTES = 1 << 30
_DROP_PRECOMPUTED_AFTER_SECONDS = 900.0


@dataclass(slots=True)
class _Followed:
    """All that the daemon remembers of one attempt. Files and outcomes are kept as hashes."""

    watch: AttemptWatch
    grace: GracePeriod
    files: int | None = None
    changed_at: float = 0.0
    retry_at: float = math.inf
    retry_pause: float = 0.0
    check_silence_at: float = math.inf
    seal_at: float = 0.0
    is_abandoned: bool = False  # and has not moved since
    stamps: int | None = None
    moved_at: float = 0.0
    precomputer: Precomputer | None = None
    early: EarlyScoring | None = None
    reported: int | None = None
    progress_told: tuple[int, int] | None = None
    superseded: bool = False
    is_cut_off: bool = False
    cleaned: bool = False

    def check_silence_soon(self, now: float) -> None:
        self.check_silence_at = min(self.check_silence_at, now + _SILENCE_CHECK_SECONDS)

    def report_again(self) -> None:
        self.files = self.reported = None

    def drop_early_work(self) -> None:
        if self.early:
            self.early.stop(wait=False)
        self.early = self.precomputer = None


class _Job(NamedTuple):
    """The scoring of one attempt. It gives the status, and what to show, which may be partial."""

    future: Future[tuple[Status, Status]]
    began: float


class Watcher:
    """Follows the attempts under `top`, scores them and reports each outcome once.

    `on_advance` hears when an unfinished resumable attempt has come further. `page` is kept
    up to date for the live page.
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
        self._on_advance = on_advance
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

    def follow(self, job: ParentJob | None = None) -> Generator[Result, None, None]:
        """Yields each outcome, for ever or until `job` has ended. The directory need not exist."""
        with closing(FileEvents(self._top.path)) as events:
            yield from self.scan()
            while (last := job.finished_attempts() if job else None) is None:
                is_behind = min(self._due.values(), default=math.inf) <= self._clock()
                hints = events.wait(0 if is_behind else SCAN_SECONDS)
                yield from self.scan(hints | self._news_of(job))
        yield from self.scan({attempt.path for attempt in last} | self._news_of(job))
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
                followed.check_silence_soon(now)
                self._visit_at(attempt.parent, followed.check_silence_at)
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

    def _news_of(self, job: ParentJob | None) -> set[str]:
        """The paths of the job's new attempts. One that was reported too early is so again."""
        new = job.new_attempts() if job else []
        for attempt in new:
            if job and job.was_held_back(attempt):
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
            known[attempt.name] = _Followed(watch, GracePeriod(self._clock))
        return known[attempt.name]

    def _watch_of(self, attempt: Folder) -> AttemptWatch:
        return self._followed(attempt).watch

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
            self._steps[step] = {one.folder.name: self._followed(one.folder) for one in attempts}
            for folder in [one for one in self._scoring if one.parent == step]:
                if folder.name not in self._steps[step]:
                    del self._scoring[folder]  # it was deleted, and its job will publish nothing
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
        yield from self._finish_job(attempt, followed)
        if attempt.folder in self._scoring:
            return
        if followed.superseded and not attempt.superseded:  # such as by resume= opening it again
            followed.report_again()
        if attempt.is_cut_off and not followed.is_cut_off and self._leaves_a_gap(attempt):
            followed.report_again()
        followed.superseded, followed.is_cut_off = attempt.superseded, attempt.is_cut_off
        if attempt.superseded and followed.early:
            followed.drop_early_work()
        if hash(frozenset(attempt.files)) != followed.files or followed.retry_at <= self._clock():
            followed.changed_at = self._clock()
            if is_plainly_writing(attempt):
                self._note_outcome(attempt, followed, None)
            else:
                self._start_job(attempt, partial(self._score, attempt, followed))
        if attempt.folder not in self._scoring and followed.check_silence_at <= self._clock():
            self._check_silence(attempt, followed)
        yield from self._finish_job(attempt, followed)
        if attempt.folder not in self._scoring and attempt.folder.parent not in self._queued:
            if followed.early:
                followed.early.offer(attempt.files, followed.watch.tally)
            self._precompute(attempt, followed)
            self._visit_at(attempt.folder.parent, min(followed.retry_at, followed.check_silence_at))

    def _start_job(self, attempt: Attempt, work: Callable[[], Status]) -> None:
        large, step = is_large(attempt), attempt.folder.parent
        if not self._jobs.has_room(is_large=large):
            self._queued[step] = large and self._queued.get(step, True)
            return

        early = self._followed(attempt.folder).early

        def run() -> tuple[Status, Status]:
            status = work()
            if status.phase not in (Phase.FAILED, Phase.ABANDONED):
                return status, status
            if early:
                early.stop(wait=self._settings.allow_partial)
            return status, score_partial(status, self._settings, self._execution)

        self._had_room_at = began = self._clock()
        self._scoring[attempt.folder] = _Job(self._jobs.start(run, is_large=large), began)

    def _score(self, attempt: Attempt, followed: _Followed) -> Status:
        with suppress(OSError):
            if (early := followed.early) and read_status(attempt).phase is not Phase.WRITING:
                early.stop(wait=True)  # or the calls under way would be made twice
        ready = followed.precomputer.summaries if followed.precomputer else {}
        is_first = followed.reported is None
        settings = replace(self._settings, recompute=self._settings.recompute and is_first)
        return process_attempt(
            attempt, settings, self._execution, grace=followed.grace, ready=ready
        )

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
        yield from self._report(status, shown, followed)

    def _note_outcome(self, attempt: Attempt, followed: _Followed, status: Status | None) -> None:
        # Our own files count as seen, so that only their removal is a change.
        files = frozenset(attempt.files) | (_files_published_by(status) if status else set())
        followed.files, followed.retry_at = hash(files), math.inf
        followed.is_abandoned = status is not None and status.phase is Phase.ABANDONED
        if not followed.is_abandoned:
            followed.watch.tally = None  # new terms, a reused copy or damage may have changed it
        if status and status.phase not in (Phase.WRITING, Phase.COMMITTED):
            followed.drop_early_work()
            # On a disk, a paused worker that goes on adds no file here and leaves no notice.
            if not (followed.is_abandoned and attempt.can_be_resumed) or self._top.is_in_bucket:
                followed.check_silence_at = math.inf
            return
        if followed.check_silence_at == math.inf:
            followed.check_silence_at = self._clock()
        followed.check_silence_soon(self._clock())
        if attempt.superseded:
            followed.drop_early_work()
        elif not (followed.early or followed.precomputer):
            self._begin_early_work(attempt, followed)

    def _begin_early_work(self, attempt: Attempt, followed: _Followed) -> None:
        # What was unfinished before we started may well be dead, so it waits for a change.
        with suppress(Refused, OSError):  # either is reported when the attempt is scored
            if (scorers := early_scorers(attempt.folder, attempt.files, self._settings)) is None:
                return
            if scorers:
                if self._has_scanned or followed.watch.was_written_lately(attempt):
                    followed.early = EarlyScoring(attempt.folder, scorers)
            elif self._has_scanned:
                followed.precomputer = Precomputer(self._settings)

    def _check_silence(self, attempt: Attempt, followed: _Followed) -> None:
        """Reports an attempt's progress, or that its ranks or workers have stopped."""
        longest = _PROGRESS_SECONDS if attempt.can_be_resumed else _SILENCE_CHECK_SECONDS
        pause = max(SCAN_SECONDS, min(self._stale_after / 4, longest))
        followed.check_silence_at = self._clock() + pause
        if stamps := followed.watch.sample(attempt):
            self._note_stamps(attempt, followed, stamps)
            return
        status = read_status(attempt, followed.watch)
        self._note_stamps(attempt, followed, {r.rank: r.written_at for r in status.activity.ranks})
        if status.phase is Phase.ABANDONED and followed.is_abandoned:
            followed.check_silence_at += (self._clock() - followed.moved_at) / 4
        elif status.phase is Phase.ABANDONED:
            if not attempt.is_resumable:  # its workers watch each other
                publish_abandonment(attempt, status.record.error or "")
            self._start_job(attempt, lambda: status)
        elif status.phase is Phase.COMMITTED and attempt.can_be_resumed:
            if (now := self._clock()) >= followed.seal_at:  # each try reads every shard
                followed.seal_at = now + (now - followed.moved_at)
                self._start_job(attempt, partial(self._score, attempt, followed))
        elif (progress := status.record.progress) and not attempt.superseded:
            if (counts := (progress["done"], progress["live"])) != followed.progress_told:
                followed.progress_told = counts
                self._on_advance(status.result())
        elif status.phase in (Phase.COMPLETE, Phase.FAILED):
            followed.drop_early_work()
            followed.check_silence_at = math.inf

    def _note_stamps(self, attempt: Attempt, followed: _Followed, stamps: dict[int, float]) -> None:
        """Follows an attempt that moves. A still one waits for a notice, or until it is stale."""
        now, digest = self._clock(), hash(frozenset(stamps.items()))
        if digest != followed.stamps:
            has_none = not (followed.early or followed.precomputer or attempt.superseded)
            if followed.stamps is not None and attempt.can_be_resumed and has_none:
                self._begin_early_work(attempt, followed)  # its workers add no file to tell of it
            followed.stamps, followed.moved_at, followed.is_abandoned = digest, now, False
            self._tracker.follow(attempt.folder)
        elif not self._tracker.is_following(attempt.folder):
            still = now - followed.moved_at
            pause = self._stale_after - still if still < self._stale_after else still
            followed.check_silence_at = max(followed.check_silence_at, now + pause)

    def _precompute(self, attempt: Attempt, followed: _Followed) -> None:
        began = self._clock()
        if began - followed.changed_at > _DROP_PRECOMPUTED_AFTER_SECONDS:
            followed.precomputer = None
        if (precomputer := followed.precomputer) is None:
            return
        most = min(_MAX_PRECOMPUTED_BYTES, self._execution.memory.budget // 8)
        for file in precomputer.new_shards(attempt):
            if precomputer.nbytes + self._precomputed_bytes(but=followed) > most:
                return
            if self._clock() - began > _PRECOMPUTE_SECONDS:
                self._visit_at(attempt.folder.parent, began)
                return
            precomputer.add(attempt.folder, file)

    def _precomputed_bytes(self, but: _Followed) -> int:
        unfinished = (one for step in self._due for one in self._steps.get(step, {}).values())
        return sum(
            one.precomputer.nbytes for one in unfinished if one.precomputer and one is not but
        )

    def _report(self, status: Status, shown: Status, followed: _Followed) -> Iterator[Result]:
        attempt, is_complete = status.attempt, status.phase is Phase.COMPLETE
        if self._retention:
            self._retention.note_outcome(status)
        has_ended = status.phase in (Phase.FAILED, Phase.ABANDONED) and not attempt.superseded
        if not (is_complete or has_ended):
            return
        # Shard names hold a nonce, so a folder that was emptied and reused is news again.
        shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
        done = status.record.progress and status.record.progress["done"]
        rows = status.evaluation.digest if status.evaluation else (shards, done)
        before, followed.reported = followed.reported, hash((status.phase, rows))
        followed.cleaned = status.record.cleaned
        if followed.reported == before or (followed.cleaned and before is not None):
            return
        result = shown.result()
        yield replace(result, withdrawn=True) if self._leaves_a_gap(attempt) else result
        name = attempt.folder.parent.parent
        if self._retention and is_complete and not followed.cleaned and is_within(name, self._top):
            busy = {one.parent for one in self._scoring} | self._queued.keys()
            for removal in self._retention.clean(name, busy):
                self._followed(removal.folder).cleaned = True

    def _leaves_a_gap(self, attempt: Attempt) -> bool:
        """Tells whether a rerun has cut an attempt off, and has no result to put in its place."""
        if not (attempt.is_cut_off and attempt.standings):
            return False
        current = attempt.standings.current(attempt.key[0])
        results = (read_published(attempt.folder.parent / name) for name in current)
        return not any(one and one.state == "complete" for one in results)

    def _timed_statuses(self, step: Folder) -> list[Status]:
        attempts = self._index.attempts_of(step)
        return [read_status(one, self._watch_of(one.folder)) for one in attempts]


def _files_published_by(status: Status) -> set[str]:
    if status.phase not in (Phase.COMPLETE, Phase.FAILED):
        return set()
    has_predictions = isinstance(status.record.predictions_file, PredictionsFile)
    return {paths.METRICS, paths.PREDICTIONS} if has_predictions else {paths.METRICS}
