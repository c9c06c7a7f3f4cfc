"""Logs a warning when a new attempt supersedes finished evaluations."""

from __future__ import annotations

import logging
from contextlib import suppress

from writer.format.messages import some_of
from writer.format.progress import has_all_rows
from writer.format.result import read_published
from writer.format.standing import Standings, places_in
from writer.storage.folder import Folder

_log = logging.getLogger("gatherless")
_ADVICE = (
    "`aggregator run --all` shows every result, but --keep-last may remove superseded samples. To "
    "keep results side by side, give each its own step, name or root."
)
# Kept only for names where this process has seen a step redone, since it means reading every step.
_standings: dict[Folder, Standings] = {}


def say_what_is_hidden(attempt: Folder, *, has_closed: bool = False) -> bool:
    """Logs which finished evaluations this attempt supersedes, and tells whether it said anything.

    One that `has_closed` also says if a job that ran beside it has superseded it.
    """
    with suppress(OSError):  # it only informs
        step, name = int(attempt.parent.name), attempt.parent.parent
        places = places_in(attempt.parent)
        if len(places) < 2 and (has_closed or name not in _standings):
            return False
        standings = _standings.setdefault(name, Standings(name))
        standings.put(step, places)
        standings.read_new_steps()
        current = standings.all_current()
        hidden = standings.without({(step, attempt.name)}).all_current() - current
        if steps := sorted({at for at, one in hidden if _is_finished(name / str(at) / one)}):
            which = f"evaluation{'s of steps' if len(steps) > 1 else ' of step'} {some_of(steps)}"
            line = f"Step {step} supersedes the finished {which} in {name.path}."
            # A launch's only step, an import and `resume=` are in no series.
            if steps[-1] > step and (stay := sorted({at for at, _ in current if at > step})):
                line += f" The steps {some_of(stay)} are of no series, and are still shown."
            _log.warning("%s %s", line, _ADVICE)
            return True
        if has_closed and (step, attempt.name) not in current:
            _log.warning(
                "%s is superseded by an evaluation that began after it. %s", attempt.path, _ADVICE
            )
            return True
    return False


def _is_finished(attempt: Folder) -> bool:
    published = read_published(attempt)
    return published.state != "failed" if published else has_all_rows(attempt, attempt.list().files)
