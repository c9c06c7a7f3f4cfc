"""The daemon: scores each evaluation as it completes."""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from aggregator.daemon.file_events import FileEvents
from aggregator.daemon.parent_job import ParentJob
from aggregator.daemon.precompute import Precomputer
from aggregator.directory.changes import ChangeTracker
from aggregator.directory.discovery import Attempt, attempts_of, step_order
from aggregator.directory.liveness import STALE_AFTER_SECONDS, Clock, SilenceTimer
from aggregator.results.clean import plan_removals
from aggregator.results.partial import score_partial
from aggregator.results.process import GracePeriod, process_attempt
from aggregator.results.status import Phase, Status, is_plainly_writing, read_status
from aggregator.settings import IN_THREADS, Execution, Settings
from writer.format import paths
from writer.format.result import PredictionsFile, Result
from writer.format.storage import Folder

SCAN_SECONDS = 0.5
RETRY_SECONDS = 2.0
_SILENCE_CHECK_SECONDS = 15.0
# Then finished evaluations get their turn.
_PRECOMPUTE_SECONDS = 0.5
_MAX_PRECOMPUTED_BYTES = 1 << 30
_DROP_PRECOMPUTED_AFTER_SECONDS = 900.0


@dataclass(slots=True)
class _Followed:
    """All that the daemon remembers of one attempt. Files and outcomes are kept as hashes."""

    timer: SilenceTimer
    grace: GracePeriod
    files: int | None = None
    changed_at: float = 0.0
    retry_at: float = math.inf
    check_silence_at: float = math.inf
    precomputer: Precomputer | None = None
    reported: int | None = None
    cleaned: bool = False


class Watcher:
    """Follows the attempts under `top`, scores them and reports each outcome once."""

    def __init__(
        self,
        top: Folder,
        settings: Settings,
        execution: Execution = IN_THREADS,
        *,
        stale_after: float = STALE_AFTER_SECONDS,
        keep_last: int | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._top, self._settings, self._execution = top, settings, execution
        self._stale_after, self._keep_last, self._clock = stale_after, keep_last, clock
        self._tracker = ChangeTracker(top, clock)
        self._steps: dict[Folder, dict[str, _Followed]] = {}
        # When to visit a step although no file changes, so that a scan skips the finished ones.
        self._due: dict[Folder, float] = {}
        self._has_scanned = False

    def follow(self, job: ParentJob | None = None) -> Generator[Result, None, None]:
        """Yields each outcome, for ever or until `job` has ended. The directory need not exist."""
        with closing(FileEvents(self._top.path)) as events:
            yield from self.scan()
            while (last := job.finished_attempts() if job else None) is None:
                is_behind = min(self._due.values(), default=math.inf) <= self._clock()
                yield from self.scan(events.wait(0 if is_behind else SCAN_SECONDS))
        yield from self.scan({attempt.path for attempt in last})
        while any(self._followed(attempt).grace.is_running for attempt in last):
            time.sleep(SCAN_SECONDS)
            yield from self.scan()

    def scan(self, hinted_paths: set[str] | None = None) -> Iterator[Result]:
        """Yields the outcomes that are new since the last scan."""
        now = self._clock()
        steps = self._tracker.changed_steps(hinted_paths or ())
        steps.update(step for step, due in self._due.items() if due <= now)
        for step in sorted(steps, key=step_order):
            self._due.pop(step, None)
            try:
                yield from self._visit_step(step)
            except OSError:  # it could not be listed just now
                self._due[step] = self._clock() + RETRY_SECONDS
        self._has_scanned = True

    def _followed(self, attempt: Folder) -> _Followed:
        known = self._steps.setdefault(attempt.parent, {})
        if attempt.name not in known:
            timer = SilenceTimer(self._stale_after, clock=self._clock)
            known[attempt.name] = _Followed(timer, GracePeriod(self._clock))
        return known[attempt.name]

    def _visit_at(self, step: Folder, when: float) -> None:
        if when < self._due.get(step, math.inf):
            self._due[step] = when

    def _visit_step(self, step: Folder) -> Iterator[Result]:
        attempts = attempts_of(step, self._top)
        self._steps[step] = {one.folder.name: self._followed(one.folder) for one in attempts}
        for attempt in attempts:
            followed = self._followed(attempt.folder)
            files = hash(frozenset(attempt.files))
            if files != followed.files or followed.retry_at <= self._clock():
                yield from self._process(attempt, followed)
                followed.changed_at = self._clock()
            if followed.check_silence_at <= self._clock():
                yield from self._check_silence(attempt, followed)
            self._precompute(attempt, followed)
            self._visit_at(step, min(followed.retry_at, followed.check_silence_at))
        if not attempts:
            del self._steps[step]

    def _process(self, attempt: Attempt, followed: _Followed) -> Iterator[Result]:
        files, status = frozenset(attempt.files), None
        if not is_plainly_writing(attempt):
            began, ready = (
                self._clock(),
                followed.precomputer.summaries if followed.precomputer else {},
            )
            status = process_attempt(
                attempt, self._settings, self._execution, grace=followed.grace, ready=ready
            )
            files |= _files_published_by(status)  # so that only their removal is a change
        followed.files, followed.retry_at = hash(files), math.inf
        if status and status.may_pass:
            # A costly failure, such as a full disk at the very end, is retried more rarely.
            now = self._clock()
            followed.retry_at = now + max(RETRY_SECONDS, 4 * (now - began))
        if status and status.phase in (Phase.COMPLETE, Phase.FAILED):
            followed.precomputer, followed.check_silence_at = None, math.inf
        else:
            if followed.check_silence_at == math.inf:
                followed.check_silence_at = self._clock()
            # What was unfinished before we started may well be dead, so it waits for a change.
            if attempt.superseded:
                followed.precomputer = None
            elif self._has_scanned and not followed.precomputer:
                followed.precomputer = Precomputer(self._settings)
        if status:
            yield from self._report(status, followed)

    def _check_silence(self, attempt: Attempt, followed: _Followed) -> Iterator[Result]:
        """Reports an abandoned attempt, which is then left alone until its files change."""
        pause = max(SCAN_SECONDS, min(self._stale_after / 4, _SILENCE_CHECK_SECONDS))
        followed.check_silence_at = self._clock() + pause
        status = read_status(attempt, followed.timer)
        if status.phase not in (Phase.WRITING, Phase.COMMITTED):
            followed.precomputer, followed.check_silence_at = None, math.inf
        if status.phase is Phase.ABANDONED:
            yield from self._report(status, followed)

    def _precompute(self, attempt: Attempt, followed: _Followed) -> None:
        began = self._clock()
        if began - followed.changed_at > _DROP_PRECOMPUTED_AFTER_SECONDS:
            followed.precomputer = None
        if (precomputer := followed.precomputer) is None:
            return
        for file in precomputer.new_shards(attempt):
            if precomputer.nbytes + self._precomputed_bytes(but=followed) > _MAX_PRECOMPUTED_BYTES:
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

    def _report(self, status: Status, followed: _Followed) -> Iterator[Result]:
        attempt, is_complete = status.attempt, status.phase is Phase.COMPLETE
        has_ended = status.phase in (Phase.FAILED, Phase.ABANDONED) and not attempt.superseded
        if not (is_complete or has_ended):
            return
        # Shard names hold a nonce, so a folder that was emptied and reused is news again.
        shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
        before, followed.reported = followed.reported, hash((status.phase, shards))
        followed.cleaned = status.record.cleaned
        if followed.reported == before or (followed.cleaned and before is not None):
            return
        yield score_partial(status, self._settings, self._execution).result()
        if is_complete and not (followed.cleaned or attempt.superseded or self._keep_last is None):
            self._clean_before(attempt.folder.parent, max(0, self._keep_last - 1))

    def _clean_before(self, latest: Folder, keep: int) -> None:
        """Cleans earlier steps, but not the one just scored, whose job may be about to read it."""
        name = latest.parent
        if not f"{name.path}/".startswith(self._top.path_of("")):
            return  # the other steps lie outside what we were given
        steps = (name / step for step in name.list().folders if paths.is_step(step))
        earlier = [s for s in steps if step_order(s) < step_order(latest) and not self._is_clean(s)]
        statuses = [
            read_status(attempt, self._followed(attempt.folder).timer)
            for step in sorted(earlier, key=step_order)
            for attempt in attempts_of(step, self._top)
        ]
        for removal in list(plan_removals(statuses, keep)):
            removal.carry_out()
            self._followed(removal.folder).cleaned = True

    def _is_clean(self, step: Folder) -> bool:
        known = self._steps.get(step)
        return bool(known and all(one.cleaned for one in known.values()))


def _files_published_by(status: Status) -> set[str]:
    if status.phase not in (Phase.COMPLETE, Phase.FAILED):
        return set()
    has_predictions = isinstance(status.record.predictions_file, PredictionsFile)
    return {paths.METRICS, paths.PREDICTIONS} if has_predictions else {paths.METRICS}
