"""Decides which attempts of one name are current, and which are superseded.

The newest attempt of a step supersedes the others. Two or more rising steps by one launch are a
series. Once a series has redone a step of an earlier one, what earlier series wrote from that step
on is superseded too, so that a rerun's curve is never continued by an old run's.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from writer.format import paths
from writer.format.records import AttemptRecord, Start, read_if_valid, replace_record
from writer.format.resumable.records import read_each
from writer.storage.buckets.limits import is_outage
from writer.storage.folder import Folder

# An attempt's step, and the name of its folder.
Key = tuple[int, str]
Found = TypeVar("Found")


class Place(NamedTuple):
    """When an attempt was opened, and by which launch. Imports and `resume=` have no launch.

    `sequence` orders the attempts of a step, and `order` those of a name. They are equal from
    format version 3 on. `sequence` is None if no record can be read.
    """

    sequence: int | None
    order: float = math.inf
    launch: str | None = None


class Standings:
    """The attempts of one name, as they were when each step was last read. Raises `OSError`."""

    def __init__(self, name: Folder) -> None:
        self._name = name
        self.places: dict[int, Mapping[str, Place]] = {}
        self._redone: set[int] = set()
        self._series: tuple[dict[Key, float], set[Key]] | None = None

    def read_new_steps(self) -> None:
        listed = {
            int(step) for step in _if_allowed(_folders_in, self._name) or () if paths.is_step(step)
        }
        steps = sorted(listed - self.places.keys())
        found = read_each(
            self._name, lambda step: _if_allowed(places_in, self._name / str(step)), steps
        )
        for step, places in zip(steps, found, strict=True):
            self.put(step, places or {})
        for step in self.places.keys() - listed:
            self.put(step, {})

    def put(self, step: int, places: Mapping[str, Place]) -> None:
        """Replaces what is known of a step."""
        if places == self.places.get(step, {}):
            return
        self.places[step], self._series = places, None
        (self._redone.add if len(places) > 1 else self._redone.discard)(step)
        if not places:
            del self.places[step]

    def without(self, attempts: Collection[Key]) -> Standings:
        """The standings that there would be if these attempts did not exist."""
        rest = Standings(self._name)
        for step, places in self.places.items():
            rest.put(step, {name: p for name, p in places.items() if (step, name) not in attempts})
        return rest

    @property
    def cut_off(self) -> set[Key]:
        """The attempts that a later series supersedes, even where it has not redone their step."""
        return self._read_series()[1]

    def current(self, step: int) -> list[str]:
        """The step's attempts that are not superseded. There are several only if they tie."""
        places, (began, cut_off) = self.places.get(step, {}), self._read_series()

        def hides(newer: str, older: str) -> bool:
            new, old = places[newer].sequence, places[older].sequence
            if old is None:  # it may be the newest, so it is never hidden
                return False
            # A job that still runs beside its rerun must not take the rerun's steps back.
            is_behind = began.get((step, newer), math.inf) < began.get((step, older), -math.inf)
            return (new or 0) > old and not (is_behind and (step, newer) in cut_off)

        newest_first = sorted(places, key=lambda name: -(places[name].sequence or 0))
        return [
            name
            for name in places
            if (step, name) not in cut_off and not any(hides(one, name) for one in newest_first)
        ]

    def all_current(self) -> set[Key]:
        return {(step, name) for step in self.places for name in self.current(step)}

    def _read_series(self) -> tuple[dict[Key, float], set[Key]]:
        """When the series of each attempt that is in one began, and which attempts are cut off."""
        if self._series is None:
            began = _find_series(self.places) if self._redone else {}
            self._series = began, self._find_cut_off(began)
        return self._series

    def _find_cut_off(self, began: Mapping[Key, float]) -> set[Key]:
        first_redone: dict[float, int] = {}
        for step in sorted(self._redone):
            here = {began[step, name] for name in self.places[step] if (step, name) in began}
            for series in sorted(here)[1:]:
                first_redone.setdefault(series, step)
        cut_from, lowest = {}, math.inf
        for series in sorted(set(began.values()), reverse=True):
            cut_from[series], lowest = lowest, min(lowest, first_redone.get(series, math.inf))
        return {key for key, series in began.items() if key[0] >= cut_from[series]}


def _find_series(places: Mapping[int, Mapping[str, Place]]) -> dict[Key, float]:
    launches = defaultdict[str, list[tuple[float, Key]]](list)
    for step, of_step in places.items():
        for name, place in of_step.items():
            if place.launch is not None:
                launches[place.launch].append((place.order, (step, name)))
    began: dict[Key, float] = {}
    for opens in launches.values():
        opens.sort()
        steps = [key[0] for _, key in opens]
        starts = [at for at, step in enumerate(steps) if at == 0 or step < steps[at - 1]]
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=True):
            if steps[start] < steps[stop - 1]:
                began.update((key, opens[start][0]) for _, key in opens[start:stop])
    return began


def places_in(step: Folder) -> dict[str, Place]:
    """Reads the place of each attempt of a step, by the name of its folder."""
    found = {name: read_place(step / name) for name in _folders_in(step)}
    return {name: place for name, place in found.items() if place}


def read_place(attempt: Folder) -> Place | None:
    """Reads an attempt's place from any valid record. Returns None if the folder is no attempt."""
    record = read_if_valid(attempt, paths.ATTEMPT, AttemptRecord)
    if record and record.format >= 3:
        return Place(record.sequence, record.sequence, record.launch)
    try:
        files = attempt.list().files
    except PermissionError:
        return None
    listed = (
        paths.record_file(rank, kind)
        for kind in ("start", "marker")
        for rank in paths.ranks_with(kind, files)
    )
    start = next(filter(None, (read_if_valid(attempt, file, Start) for file in listed)), None)
    if (first := record or start) is None:
        return Place(None) if paths.is_attempt(files) else None
    # Earlier versions numbered each step's attempts apart, so only a time orders their steps.
    order = first.sequence if first.format >= 3 else first.written_at * 1e6
    return Place(first.sequence, order, start.launch_token if start else None)


def next_sequence(attempt: Folder) -> int:
    """A number above those of the name's other attempts. Call `note_sequence` once it is taken.

    It is at least the time in microseconds, so the order holds if either a clock or the name's
    record is wrong.
    """
    step = attempt.parent
    latest = read_if_valid(step.parent, paths.LATEST, AttemptRecord)
    others = [place.sequence or 0 for place in places_in(step).values()]
    return 1 + max(*others, latest.sequence if latest else 0, time.time_ns() // 1000)


def note_sequence(attempt: Folder, sequence: int) -> None:
    with suppress(OSError):
        record = AttemptRecord(sequence=sequence)
        replace_record(attempt.parent.parent, paths.LATEST, record)


def _if_allowed(read: Callable[[Folder], Found], folder: Folder) -> Found | None:
    """Reads a folder beside the one that we were given, where our credentials may not reach."""
    try:
        return read(folder)
    except OSError as error:
        if is_outage(error):
            raise
        return None


def _folders_in(folder: Folder) -> list[str]:
    try:
        return folder.list().folders
    except PermissionError:  # one that is closed to us must hide no other
        return []
