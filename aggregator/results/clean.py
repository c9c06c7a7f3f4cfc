"""Frees disk space. It deletes only files that are ours by name, and may be cut short anywhere."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from aggregator.directory.discovery import Attempt
from aggregator.results.status import Phase, Status, status_without_numbers
from writer.format import paths
from writer.format.notices import delete_notices
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.format.storage import Folder

_HAS_OR_GETS_NUMBERS = (Phase.COMPLETE, Phase.COMMITTED)


@dataclass(frozen=True)
class Removal:
    """Files to delete from one attempt. An `old` one keeps its metrics, and others go whole."""

    folder: Folder
    reason: Literal["superseded", "abandoned", "old"]
    files: Sequence[str]

    def carry_out(self) -> None:
        if self.reason == "old":
            self._drop_samples()
            return
        self._write_first(self._mark_as_removing)
        for file in self.files:
            if file != paths.ATTEMPT:
                self.folder.delete(file)
        self._drop_hints()
        self._drop_verdicts()
        # Last, because it is what keeps a half-removed attempt from passing for the newest.
        self.folder.delete(paths.REMOVING)
        self.folder.delete(paths.ATTEMPT)
        self.folder.delete_if_empty()
        delete_notices(self.folder)

    def _mark_as_removing(self) -> None:
        with self.folder.replace(paths.REMOVING):
            pass

    def _drop_samples(self) -> None:
        published = read_published(self.folder)
        if published is None:
            return
        if not published.cleaned:  # first, so that the missing shards are never taken for damage
            cleaned = replace(published, cleaned=True, predictions_file=None)
            self._write_first(lambda: replace_record(self.folder, paths.METRICS, cleaned))
        for file in self.files:
            self.folder.delete(file)
        self._drop_hints()
        self._drop_verdicts()

    def _drop_verdicts(self) -> None:
        verdicts = self.folder / paths.VERDICTS
        if paths.VERDICTS in self.folder.store.list(self.folder.path)[0]:  # and it is no link
            for file in filter(paths.holds_verdicts, verdicts.store.list(verdicts.path)[1]):
                verdicts.delete(file)
            verdicts.delete_if_empty()

    def _drop_hints(self) -> None:
        for name in paths.HINT_FOLDERS if paths.is_resumable(self.folder.name) else ():
            hints = self.folder / name
            for file in hints.store.list(hints.path)[1]:
                if file.endswith((".json", ".tmp")):
                    hints.delete(file)
            hints.delete_if_empty()

    def _write_first(self, write: Callable[[], None]) -> None:
        """Calls `write`. On a full disk, it first deletes as few of the files as make room."""
        # What can be made again goes before the shards, and those before the records.
        spare = sorted(
            (file for file in self.files if file != paths.ATTEMPT),
            key=lambda file: (not paths.holds_samples(file), paths.is_shard(file)),
        )
        for file in spare:
            try:
                return write()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            self.folder.delete(file)
        return write()


def plan_removals(
    statuses: Sequence[Status], keep_last: int | None, *, resumable: bool = False
) -> Iterator[Removal]:
    """Decides what can go. `statuses` are in order of run, name, step and age, and timed.

    Only with `resumable` does an attempt go whole that a job could open again.
    """
    for _, of_name in groupby(statuses, lambda status: status.attempt.folder.parent.parent):
        complete = []
        for _, of_step in groupby(of_name, lambda status: status.attempt.folder.parent):
            step = [_given_up_if_half_removed(status) for status in of_step]
            if resumable:
                step = [_given_up_if_idle(status) for status in step]
            scored = [one.attempt for one in step if one.phase is Phase.COMPLETE]
            # If a rerun came to nothing, the step's only numbers are in a superseded attempt.
            if any(map(_is_in_use, step)) or (scored and all(one.superseded for one in scored)):
                continue
            attempts = [status.attempt for status in step]
            # Oldest first: the other way round, an old result could pass for the newest.
            for attempt, status in zip(attempts, step, strict=True):
                if why_kept(status, step) or not (resumable or _may_go_unasked(status)):
                    continue
                if attempt.superseded:
                    yield Removal(attempt.folder, "superseded", _our_files(attempt.folder))
                elif status.phase is Phase.ABANDONED and _may_go_alone(attempt, attempts):
                    yield Removal(attempt.folder, "abandoned", _our_files(attempt.folder))
                elif status.phase is Phase.COMPLETE:
                    complete.append(status)
        old = [] if keep_last is None else complete[: max(0, len(complete) - keep_last)]
        for status in old:
            files = list(filter(paths.holds_samples, _our_files(status.attempt.folder)))
            if files or not status.record.cleaned or _has_verdicts(status):
                yield Removal(status.attempt.folder, "old", files)


def may_go_later(status: Status) -> bool:
    """Tells whether more could be removed at an attempt's step, with no change to its files."""
    has_samples = status.phase is Phase.COMPLETE and not status.record.cleaned
    return _is_in_use(status) or (has_samples and not status.attempt.superseded)


def why_kept(status: Status, step: Sequence[Status]) -> str | None:
    """Says what a superseded attempt is of, if no newer one in `step` is the same evaluation."""
    subject = status.attempt.subject
    if not (subject and status.attempt.superseded and status.phase in _HAS_OR_GETS_NUMBERS):
        return None
    newer = step[[one.attempt.folder for one in step].index(status.attempt.folder) + 1 :]
    subjects = [one.attempt.subject for one in newer if one.phase in _HAS_OR_GETS_NUMBERS]
    differences = [one.difference(subject) for one in subjects if one]
    return differences[-1] if differences and all(differences) else None


def why_resumable_is_kept(status: Status) -> str | None:
    """Says why an attempt that would otherwise go is kept for its `resume=`."""
    if _may_go_unasked(status) or status.activity.may_be_writing:
        return None
    return "can be resumed" if status.attempt.can_be_resumed else "has a resume= of its own"


def _may_go_unasked(status: Status) -> bool:
    attempt = status.attempt
    is_reusable = attempt.can_be_resumed or (attempt.is_resumable and attempt.superseded)
    return not is_reusable or _is_half_removed(attempt.folder)


def _given_up_if_idle(status: Status) -> Status:
    if status.attempt.can_be_resumed and not status.activity.may_be_writing:
        return status.without_numbers(Phase.ABANDONED, "No worker is live.")
    return status


def _is_half_removed(folder: Folder) -> bool:
    return paths.REMOVING in folder.store.list(folder.path)[1]


def _given_up_if_half_removed(status: Status) -> Status:
    if _is_half_removed(status.attempt.folder):
        return status_without_numbers(status.attempt, Phase.ABANDONED, "It is being removed.")
    return status


def _is_in_use(status: Status) -> bool:
    """Tells whether a rank or an aggregator may still be at work on the attempt."""
    if status.cause and isinstance(status.cause.__cause__, OSError):
        return True  # it could not be read just now, so it may hold the step's only numbers
    if status.phase is Phase.COMPLETE:
        return status.record.predictions_file == "pending"
    if status.phase is Phase.COMMITTED:  # it is owed a score, unless a newer one has replaced it
        return not status.attempt.superseded
    return status.phase is Phase.WRITING or status.activity.may_be_writing


def _may_go_alone(attempt: Attempt, step: Sequence[Attempt]) -> bool:
    """Tells that the step has no attempt but those given, since it would become the newest."""
    beside = attempt.folder.parent.list().folders
    known = {one.folder.name for one in step}
    return not any(
        paths.is_attempt((attempt.folder.parent / n).list().files) for n in beside if n not in known
    )


def _has_verdicts(status: Status) -> bool:
    if not (status.evaluation and status.evaluation.scored):
        return False
    return any(map(paths.holds_verdicts, (status.attempt.folder / paths.VERDICTS).list().files))


def _our_files(folder: Folder) -> list[str]:
    return sorted(filter(paths.is_ours, folder.store.list(folder.path)[1]))
