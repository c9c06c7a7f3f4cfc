"""Finds the attempts under a directory, and tells the current ones from the superseded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from writer.format import paths
from writer.format.standing import Key, Place, Standings, places_in
from writer.storage.folder import Folder, Listing


@dataclass(frozen=True)
class Attempt:
    """An attempt's folder and files, and how it stands among the other attempts of its name."""

    folder: Folder
    run: str
    files: Sequence[str]
    superseded: bool = False
    is_cut_off: bool = False  # it is superseded as a part of a series
    tied_with: Sequence[str] = ()
    was_named: bool = False  # the command was given its folder, or its step's and it is the newest
    place: Place = field(default=Place(None))
    standings: Standings | None = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> Key:
        return int(self.folder.parent.name), self.folder.name

    @property
    def is_shown(self) -> bool:
        return not self.superseded or self.was_named

    @property
    def is_resumable(self) -> bool:
        return paths.is_resumable(self.folder.name)

    @property
    def can_be_resumed(self) -> bool:
        return self.is_resumable and paths.SEAL not in self.files


def list_or_empty(folder: Folder) -> Listing:
    """Lists a folder. One that is closed to us counts as empty, so that it hides no other."""
    try:
        return folder.list()
    except PermissionError:
        return Listing([], [])


def holds_attempt(folder: Folder, listing: Listing) -> bool:
    return paths.is_step(folder.parent.name) and paths.is_attempt(listing.files)


class AttemptIndex:
    """Lists the attempts of the steps under `top`.

    Whether an attempt is superseded depends on the other steps of its name, even those outside
    `top`. So each name is read whole, once, and a step is read again only when it has changed.
    """

    def __init__(self, top: Folder) -> None:
        self._top = top
        self._names: dict[Folder, Standings] = {}
        self._cut_off: dict[Folder, set[Key]] = {}
        self._changed: set[Folder] = set()

    def update(self, steps: Iterable[Folder]) -> set[Folder]:
        """Reads these steps again. Returns the steps that a series has since cut off or let go."""
        known = set(self._names)
        for step in steps:
            with suppress(OSError):  # `attempts_of` meets the same error
                standings = self._standings_of(step.parent)
                if step.parent in known:
                    standings.put(int(step.name), places_in(step))
                    self._changed.add(step.parent)
        moved: set[Folder] = set()
        while self._changed:
            name = self._changed.pop()
            before, self._cut_off[name] = self._cut_off[name], self._names[name].cut_off
            moved.update(name / str(step) for step, _ in before ^ self._cut_off[name])
        return {step for step in moved if is_within(step, self._top) or step == self._top.parent}

    def attempts_of(self, step: Folder) -> list[Attempt]:
        """The step's attempts, oldest first. If `top` is one of them, that one alone."""
        top, number, is_new = self._top, int(step.name), step.parent not in self._names
        listings = {name: list_or_empty(step / name) for name in list_or_empty(step).folders}
        found = [name for name, listing in listings.items() if paths.is_attempt(listing.files)]
        standings = self._standings_of(step.parent)
        # Opening a resumable attempt again makes it the newest, and adds no file.
        may_have_moved = not is_new and len(found) > 1 and any(map(paths.is_resumable, found))
        if may_have_moved or standings.places.get(number, {}).keys() != set(found):
            standings.put(number, places_in(step))
            self._changed.add(step.parent)
        places, current = standings.places.get(number, {}), standings.current(number)
        found = [name for name in found if name in places]
        found.sort(key=lambda name: (name in current, places[name].sequence or 0))
        return [
            Attempt(
                step / name,
                _run_name(step.parent.parent, top),
                listings[name].files,
                superseded=name not in current,
                is_cut_off=(number, name) in standings.cut_off,
                tied_with=[other for other in current if name in current and other != name],
                was_named=top == step / name or (top == step and name == found[-1]),
                place=places[name],
                standings=standings,
            )
            for name in found
            if top.parent != step or top.name == name
        ]

    def _standings_of(self, name: Folder) -> Standings:
        if name not in self._names:
            standings = Standings(name)
            standings.read_new_steps()
            self._names[name], self._cut_off[name] = standings, standings.cut_off
        return self._names[name]


def find_attempts(top: Folder) -> list[Attempt]:
    """Every attempt at or under `top`, by run, name, step and age."""
    steps, index = sorted(set(_find_steps(top)), key=step_order), AttemptIndex(top)
    return [attempt for step in steps for attempt in index.attempts_of(step)]


def unplaced_attempts(step: Folder, top: Folder) -> list[Attempt]:
    """The step's attempts as listing alone shows them, for when their records cannot be read."""
    run = _run_name(step.parent.parent, top)
    return [Attempt(step / name, run, ()) for name in list_or_empty(step).folders]


def step_order(step: Folder) -> tuple[str, int]:
    return step.parent.path, int(step.name)


def is_within(folder: Folder, top: Folder) -> bool:
    return f"{folder.path}/".startswith(top.path_of(""))


def _find_steps(top: Folder) -> Iterator[Folder]:
    pending = [top]
    while pending:
        folder = pending.pop()
        listing = list_or_empty(folder)
        if holds_attempt(folder, listing):
            yield folder.parent
        else:
            pending.extend(folder / name for name in listing.folders)


def _run_name(root: Folder, top: Folder) -> str:
    prefix = top.path_of("")
    return root.path.removeprefix(prefix) if root.path.startswith(prefix) else root.name
