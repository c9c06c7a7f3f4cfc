"""Finds the attempts under a directory, and tells the newest of each step from the superseded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from aggregator.directory.subjects import Subject, read_subject
from writer.format import paths
from writer.format.records import read_sequence
from writer.format.storage import Folder, Listing


@dataclass(frozen=True)
class Attempt:
    """An attempt's folder and files, and how it stands among its step's other attempts.

    `subject` is read only if there are others. `replaces` has the superseded ones', in order.
    """

    folder: Folder
    run: str
    files: Sequence[str]
    superseded: bool = False
    tied_with: Sequence[str] = ()
    subject: Subject | None = None
    replaces: Mapping[str, Subject] = field(default_factory=dict)
    was_named: bool = False  # the command was given this very folder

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


def find_attempts(top: Folder) -> list[Attempt]:
    """Every attempt at or under `top`, by run, name, step and age."""
    steps = sorted(set(_find_steps(top)), key=step_order)
    return [attempt for step in steps for attempt in attempts_of(step, top)]


def step_order(step: Folder) -> tuple[str, int]:
    return step.parent.path, int(step.name)


def attempts_of(step: Folder, top: Folder) -> list[Attempt]:
    """The step's attempts, oldest first. If `top` is one of them, that one alone."""
    listings = {step / name: list_or_empty(step / name) for name in list_or_empty(step).folders}
    found = [folder for folder, listing in listings.items() if holds_attempt(folder, listing)]
    sequences = {folder: read_sequence(folder) if len(found) > 1 else 0 for folder in found}
    latest = max((number for number in sequences.values() if number is not None), default=0)
    # An attempt whose age cannot be read may be the newest, so it is never hidden.
    ages = {folder: latest if number is None else number for folder, number in sequences.items()}
    newest = [folder for folder in found if ages[folder] == latest]
    found.sort(key=ages.__getitem__)
    subjects = {one: read_subject(one, listings[one].files) for one in found if len(found) > 1}
    older = {f.name: subject for f, subject in subjects.items() if subject and f not in newest}
    return [
        Attempt(
            folder,
            _run_name(step.parent.parent, top),
            listings[folder].files,
            superseded=folder not in newest,
            tied_with=[other.name for other in newest if folder in newest and other != folder],
            subject=subjects.get(folder),
            replaces=older if folder in newest else {},
            was_named=folder == top,
        )
        for folder in found
        if top not in found or folder == top
    ]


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
