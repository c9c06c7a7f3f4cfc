"""Choosing one evaluation under a directory, and the exit status that results deserve."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from aggregator.cli import display
from aggregator.directory.discovery import Attempt, find_attempts
from writer.errors import InputError
from writer.format.result import Result, identity_of
from writer.format.storage import Folder

FAILED, BAD_USAGE, UNFINISHED, FELL_SHORT = 1, 2, 3, 4


def choose(top: Folder, name: str | None = None, step: int | None = None) -> Attempt:
    newest = [one for one in find_attempts(top) if one.is_shown]
    if not newest:
        raise InputError(f"There is no evaluation under {top.path}.")
    matching = [
        attempt
        for attempt in newest
        if name in (None, identity_of(attempt.folder)[0])
        and step in (None, identity_of(attempt.folder)[1])
    ]
    if len(matching) == 1:
        return matching[0]
    paths = [
        (one.folder if one.tied_with else one.folder.parent).path for one in matching or newest
    ]
    found = f"holds {len(matching)} evaluations" if matching else "has no such evaluation"
    raise InputError(
        f"{top.path} {found}. Which one? Give one of these:\n  " + "\n  ".join(paths[-20:])
    )


def exit_for(results: Sequence[Result], top: Folder) -> typer.Exit:
    if not results:
        display.tell(f"No evaluations under {top.path}. Give the root that the Writer was given.")
        return typer.Exit(UNFINISHED)
    states = {result.state for result in results}
    if "failed" in states:
        return typer.Exit(FAILED)
    scored = any(result.has_numbers for result in results)
    return typer.Exit(0 if scored and states <= {"complete", "superseded"} else UNFINISHED)
