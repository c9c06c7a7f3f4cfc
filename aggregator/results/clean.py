"""Frees disk space. It deletes only files that are ours by name, and may be cut short anywhere."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import Liveness
from aggregator.results.process import inspect
from writer.format import paths
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.format.storage import Folder

# Says that removal has begun, after which the attempt's own files no longer tell its state.
_REMOVING = ".removing"
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
_HIDDEN = re.compile(r"\.scoring\.json|\.sent\.\w+\.[0-9a-f]+\.json")


@dataclass(frozen=True)
class Removal:
    """An `old` evaluation loses its samples and keeps its metrics. The others go whole."""

    folder: Folder
    reason: Literal["superseded", "abandoned", "old"]
    files: Sequence[str]

    def carry_out(self) -> None:
        if self.reason == "old":
            self._drop_samples()
            return
        with self.folder.replace(_REMOVING):
            pass
        for file in self.files:
            if file != paths.ATTEMPT:
                self.folder.delete(file)
        # Last, because it is what keeps a half-removed attempt from passing for the newest.
        self.folder.delete(_REMOVING)
        self.folder.delete(paths.ATTEMPT)
        self.folder.delete_if_empty()

    def _drop_samples(self) -> None:
        published = read_published(self.folder)
        if published is None:
            return
        if not published.cleaned:  # first, so that the missing shards are never taken for damage
            replace_record(
                self.folder, paths.METRICS, replace(published, cleaned=True, predictions_file=None)
            )
        for file in self.files:
            self.folder.delete(file)


def plan_removals(
    attempts: Sequence[Attempt], keep_last: int | None, liveness: Liveness
) -> Iterator[Removal]:
    """`attempts` are in order of run, name, step and age."""
    for _, of_name in groupby(attempts, lambda attempt: attempt.folder.parent.parent):
        complete = []
        for _, of_step in groupby(of_name, lambda attempt: attempt.folder.parent):
            step = list(of_step)
            states = [_state_of(attempt, liveness) for attempt in step]
            scored = [one for one, state in zip(step, states, strict=True) if state == "complete"]
            # If a rerun came to nothing, the step's only numbers are in a superseded attempt.
            if "in progress" in states or (scored and all(one.superseded for one in scored)):
                continue
            for attempt, state in zip(step, states, strict=True):
                # Oldest first: the other way round, an old result could pass for the newest.
                if attempt.superseded or (state == "abandoned" and _may_go_alone(attempt, step)):
                    reason: Literal["superseded", "abandoned"] = (
                        "superseded" if attempt.superseded else "abandoned"
                    )
                    yield Removal(attempt.folder, reason, _our_files(attempt.folder))
                elif state == "complete":
                    complete.append(attempt.folder)
        for folder in (
            complete[: max(0, len(complete) - keep_last)] if keep_last is not None else ()
        ):
            if files := [file for file in _our_files(folder) if _holds_samples(file)]:
                yield Removal(folder, "old", files)


def _may_go_alone(attempt: Attempt, step: Sequence[Attempt]) -> bool:
    """Not if the step has attempts that we were not given, which would take its place."""
    beside = attempt.folder.parent.list().folders
    known = {one.folder.name for one in step}
    return not any(
        paths.is_attempt((attempt.folder.parent / n).list().files) for n in beside if n not in known
    )


def _state_of(attempt: Attempt, liveness: Liveness) -> str:
    if _REMOVING in attempt.folder.store.list(attempt.folder.path)[1]:
        return "abandoned"
    result = inspect(dataclasses.replace(attempt, superseded=False))
    if result.samples is not None:
        published = read_published(attempt.folder)
        return (
            "in progress" if published and published.predictions_file == "pending" else "complete"
        )
    pulse = liveness.pulse(attempt)
    is_quiet = pulse.quiet_seconds > 0 and pulse.quiet_seconds >= liveness.stale_after
    if any(rank.state in ("running", "silent") for rank in pulse.ranks) and not is_quiet:
        return "in progress"
    if result.state == "failed":
        return "failed"
    if pulse.abandoned_because:
        return "abandoned"
    # Every rank has committed: it is owed a score, unless a newer attempt has replaced it.
    return "unscored" if attempt.superseded and pulse.quiet_seconds == math.inf else "in progress"


def _our_files(folder: Folder) -> list[str]:
    return sorted(file for file in folder.store.list(folder.path)[1] if _is_ours(file))


def _is_ours(file: str) -> bool:
    if draft := _DRAFT.fullmatch(file):
        return draft[1] == _REMOVING or _is_ours(draft[1])
    named = file == paths.METRICS or paths.is_attempt([file]) or _HIDDEN.fullmatch(file)
    return bool(named) or _holds_samples(file)


def _holds_samples(file: str) -> bool:
    name = draft[1] if (draft := _DRAFT.fullmatch(file)) else file
    return name == paths.PREDICTIONS or paths.rank_of_shard(name) is not None
