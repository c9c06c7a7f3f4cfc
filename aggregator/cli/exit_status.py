"""The exit statuses, and which one a list of results gets."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from aggregator.cli import display
from writer.format.result import Result
from writer.storage.folder import Folder

FAILED, BAD_USAGE, UNFINISHED, FELL_SHORT = 1, 2, 3, 4


def exit_for(results: Sequence[Result], top: Folder) -> typer.Exit:
    if not results:
        display.tell(f"No evaluations under {top.path}. Give the root that the Writer was given.")
        return typer.Exit(UNFINISHED)
    states = {result.state for result in results}
    if "failed" in states:
        return typer.Exit(FAILED)
    scored = any(result.has_numbers for result in results)
    return typer.Exit(0 if scored and states <= {"complete", "superseded"} else UNFINISHED)
