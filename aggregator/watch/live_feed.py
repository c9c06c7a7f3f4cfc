"""Keeps the live page's state up to date with what the watcher finds and scores."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from aggregator.directory.discovery import Attempt, AttemptIndex, step_order, unplaced_attempts
from aggregator.directory.liveness import AttemptWatch, Clock
from aggregator.report.live_state import LiveState
from aggregator.report.summaries import key_of, version_of
from aggregator.results.progress import EvaluationProgress, progress_of
from aggregator.results.status import Phase, Status, read_status, status_without_numbers
from writer.format import paths
from writer.format.result import Result
from writer.storage.folder import Folder

_TICK_SECONDS, _RETRY_SECONDS = 0.25, 10.0
_PAUSE_SECONDS = {Phase.WRITING: 1.0, Phase.ABANDONED: 2.0, Phase.FAILED: 2.0}
# An abandoned attempt is read only at a sign of life, or else this often.
_STILL_SECONDS = 30.0
# Reading thousands of ranks takes long, and must leave the watcher most of its time.
_PAUSE_PER_SECOND_READ = 10
_BEING_SCORED = "Every sample is in, and it is being scored."


@dataclass(slots=True)
class _Unfinished:
    """An attempt whose progress changes although no file is added."""

    attempt: Attempt
    use_stamps: bool
    result: Result
    progress: EvaluationProgress
    read_at: float
    pause: float
    due_at: float
    signs: object

    def has_stirred(self, now: float, is_followed: bool) -> bool:
        """Looks for a new heartbeat: by a time stamp on a disk, and by a notice in a bucket."""
        folder = self.attempt.folder
        stamp = (folder / paths.WORKERS if self.attempt.is_resumable else folder).changed_at()
        before, self.signs = self.signs, (stamp, is_followed, now // _STILL_SECONDS)
        return self.signs != before


class LiveFeed:
    """Reads the steps that the watcher names, through the watcher's own index and watches.

    What was there at the start is timed from its own stamps, as `status` does. That only changes
    what is shown: the watcher tells a job to give up, or cleans, by its own clock alone.
    """

    def __init__(
        self,
        state: LiveState,
        index: AttemptIndex,
        watch_of: Callable[[Folder], AttemptWatch],
        clock: Clock,
    ) -> None:
        self._state, self._index, self._watch_of, self._clock = state, index, watch_of, clock
        self._shown: dict[Folder, list[Folder]] = {}
        self._unfinished: dict[Folder, _Unfinished] = {}
        # Why scoring gave no numbers, which the folder does not say if it could not be written.
        self._setbacks: dict[Folder, Status] = {}
        self._retry_at: dict[Folder, float] = {}
        self._ticked_at = -math.inf

    def note_changes(self, steps: Iterable[Folder]) -> None:
        """Reads these steps, the latest first. The first call is given every step."""
        for step in sorted(steps, key=lambda step: -step_order(step)[1]):
            self._read_step(step)
        self._state.is_loading = False

    def note_outcome(self, status: Status) -> None:
        """Shows what came of scoring an attempt."""
        folder, result = status.attempt.folder, status.result()
        self._setbacks.pop(folder, None)
        if status.phase is Phase.FAILED or status.may_pass:
            self._setbacks[folder] = status
        entry = self._state.entry(key_of(result))
        shown = entry and (entry.summary.fields["version"], entry.summary.fields["error"])
        if shown != (version_of(result), result.error):
            self._read_step(folder.parent)  # it may have been replaced while it was being scored

    def refresh(self, is_following: Callable[[Folder], bool]) -> None:
        """Reads the progress that is due, of those attempts that the watcher is following."""
        if (now := self._clock()) - self._ticked_at < _TICK_SECONDS:
            return
        steps = {step for step, due in self._retry_at.items() if due <= now}
        for folder, one in self._unfinished.items():
            if one.due_at > now:
                continue
            one.due_at = now + one.pause
            is_followed = is_following(folder) or one.result.state == "failed"
            if one.result.state == "abandoned" and not one.has_stirred(now, is_followed):
                continue
            if is_followed:
                steps.add(folder.parent)
            elif (quiet := one.progress.quiet_seconds) is not None:
                older = dataclasses.replace(one.progress, quiet_seconds=quiet + now - one.read_at)
                self._state.put(one.attempt, one.result, older)
        for step in steps:
            self._read_step(step)
        self._ticked_at = self._clock()

    def _read_step(self, step: Folder) -> None:
        self._retry_at.pop(step, None)
        try:
            newest = [one for one in self._index.attempts_of(step) if one.is_shown]
            before, self._shown[step] = self._shown.get(step, []), [one.folder for one in newest]
            for folder in set(before).difference(self._shown[step]):
                self._state.remove(folder)
                self._unfinished.pop(folder, None)
                self._setbacks.pop(folder, None)
            if not newest:
                del self._shown[step]
            for attempt in newest:
                self._read_attempt(attempt)
        except OSError as error:  # what we knew stands until then
            self._retry_at[step] = self._clock() + _RETRY_SECONDS
            with suppress(OSError):
                for one in [] if step in self._shown else unplaced_attempts(step, self._state.top):
                    self._shown.setdefault(step, []).append(one.folder)
                    self._show_unreadable(one, error)

    def _read_attempt(self, attempt: Attempt) -> None:
        began, known = self._clock(), self._unfinished.get(attempt.folder)
        use_stamps = known.use_stamps if known else self._state.is_loading
        try:
            status = self._with_setback(self._read_or_fail(attempt, use_stamps))
            progress = progress_of(status)
        except OSError as error:
            self._retry_at[attempt.folder.parent] = self._clock() + _RETRY_SECONDS
            self._show_unreadable(attempt, error)
            return
        result, now = status.result(), self._clock()
        self._state.put(attempt, result, progress)
        # The other ranks of a failed attempt are followed until they have stopped too.
        has_ended = status.phase is Phase.FAILED and not any(
            rank.may_be_at_work for rank in progress.ranks
        )
        if status.phase in _PAUSE_SECONDS and not has_ended:
            pause = max(_PAUSE_SECONDS[status.phase], _PAUSE_PER_SECOND_READ * (now - began))
            self._unfinished[attempt.folder] = _Unfinished(
                attempt,
                use_stamps,
                result,
                progress,
                now,
                pause,
                now + pause,
                known and known.signs,
            )
        else:
            self._unfinished.pop(attempt.folder, None)

    def _show_unreadable(self, attempt: Attempt, error: OSError) -> None:
        """Lists it with the reason. What we knew of it stands, unless scoring has since failed."""
        unread = status_without_numbers(attempt, Phase.WRITING, f"Cannot read it just now: {error}")
        result = self._setbacks.get(attempt.folder, unread).result()
        if attempt.folder in self._setbacks or not self._state.entry(key_of(result)):
            self._state.put(attempt, result, EvaluationProgress())

    def _read_or_fail(self, attempt: Attempt, use_stamps: bool) -> Status:
        try:
            return read_status(attempt, self._watch_of(attempt.folder), use_stamps=use_stamps)
        except OSError:
            raise
        except Exception as error:  # one attempt's odd records must not stop the daemon
            why = f"Unexpected {type(error).__name__}: {error}. The shards are untouched."
            return status_without_numbers(attempt, Phase.FAILED, why)

    def _with_setback(self, status: Status) -> Status:
        setback = self._setbacks.get(status.attempt.folder)
        if setback and _digest_of(setback) == _digest_of(status):
            is_unpublished = setback.phase is Phase.FAILED and setback.may_pass
            if status.phase is Phase.COMMITTED or is_unpublished:
                return dataclasses.replace(status, phase=setback.phase, record=setback.record)
        if status.phase is Phase.COMMITTED and status.evaluation:
            return status.without_numbers(Phase.COMMITTED, _BEING_SCORED)
        return status


def _digest_of(status: Status) -> str | None:
    return status.evaluation.digest if status.evaluation else None
