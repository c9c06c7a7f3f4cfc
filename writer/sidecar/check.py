"""Asks the aggregator before training whether it will accept a job's `metrics=` and flags."""

from __future__ import annotations

import json
import re
import subprocess
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from writer.background import BackgroundCall
from writer.errors import InputError
from writer.format.job_metrics import is_from_job
from writer.format.messages import suggest
from writer.sidecar.process import aggregator_command

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class _Answer:
    """What `aggregator check` printed."""

    bad_flags: str | None = None
    unknown: Sequence[str] = ()  # a message for each name
    custom: Sequence[str] = ()  # names of users' metrics that the flags do not supply
    supplies: bool = False  # whether the flags name any metric
    names: Sequence[str] | None = None  # all that a result can hold, where that is known


_accepted: dict[tuple[tuple[str, ...], ...], _Answer] = {}
_in_background: dict[tuple[tuple[str, ...], ...], BackgroundCall[str | None]] = {}


def check_metrics(metrics: Sequence[str], flags: Sequence[str] | None, *, wait: bool) -> None:
    """Raises `InputError` for what is certain to fail, and warns of what may.

    `flags` are those of the job's own aggregator, or None if it has none.
    """
    if all(map(is_from_job, metrics)) and not flags:
        return
    answer = _ask(tuple(metrics), tuple(flags or ()))
    if answer.bad_flags:
        raise InputError(f"`aggregator watch` refuses aggregate={flags!r}. {answer.bad_flags}")
    problems = [f"In metrics=: {message}" for message in answer.unknown]
    problems += [
        f"metrics= names the custom metric {name!r}, but an aggregator imports only what it is "
        + (
            "given itself. Start it with --metrics or a config file that names this metric."
            if flags is None
            else f"given itself. Pass aggregate={[*flags, '--metrics', name]!r}."
        )
        for name in answer.custom
    ]
    fails_whole = bool(answer.unknown) and not answer.supplies
    if problems and flags is not None and (wait or fails_whole):
        raise InputError(" ".join(problems))
    for problem in problems:
        warnings.warn(problem, stacklevel=3)


def check_in_background(
    metrics: Sequence[str], flags: Sequence[str]
) -> BackgroundCall[str | None] | None:
    """Starts to look for a name that will fail the evaluation, unless there is none to check."""
    key = tuple(metrics), tuple(flags)
    is_known = key in _accepted and not _accepted[key].unknown
    if is_known or all(map(is_from_job, metrics)):
        return None
    earlier = _in_background.get(key)
    # A config file that would supply the name may have been corrected.
    if not earlier or (flags and earlier.done() and earlier.result()):
        _in_background[key] = BackgroundCall(lambda: _explain_fatal_names(*key), "check")
    return _in_background[key]


def _explain_fatal_names(metrics: tuple[str, ...], flags: tuple[str, ...]) -> str | None:
    # The flags may import the user's code, so they are looked at only if a name is unknown.
    if _ask(metrics, ()).unknown and not (answer := _ask(metrics, flags)).supplies:
        return " ".join(f"In metrics=: {message}" for message in answer.unknown)
    return None


def why_never_reported(key: str, metrics: Sequence[str], flags: Sequence[str]) -> str | None:
    """Says why no result of the job's own aggregator can give `key`, which may have a prefix."""
    names = _ask(tuple(metrics), tuple(flags)).names
    if names is None or ":" in key:  # such as mean:loss, which may come from the columns
        return None
    if any(re.search(rf"(^|[_/]){re.escape(name)}($|[/@(])", key) for name in names):
        return None
    hint = suggest(key.rpartition("/")[2], names)
    return f"is not among the metrics that will be computed.{hint} Name one, or add it to metrics=."


def _ask(metrics: tuple[str, ...], flags: tuple[str, ...]) -> _Answer:
    if (known := _accepted.get((metrics, flags))) is None:
        known = _run_check(metrics, flags)
        if not known.bad_flags and not (flags and (known.unknown or known.custom)):
            _accepted[metrics, flags] = known  # otherwise a file may be corrected for the next call
    return known


def _run_check(metrics: tuple[str, ...], flags: tuple[str, ...]) -> _Answer:
    command = aggregator_command("check", json.dumps({"metrics": metrics, "flags": flags}))
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        return _Answer(**json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        warnings.warn(
            f"metrics= could not be checked early ({type(error).__name__}).", stacklevel=1
        )
        return _Answer()
