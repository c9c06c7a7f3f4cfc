"""Aggregation from Python, and the one-off run that the command line shares."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.estimate import early_look
from aggregator.analysis.intervals import Bootstrap
from aggregator.directory.discovery import find_attempts
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.results.methods import recipe_changes
from aggregator.results.process import GracePeriod, process_attempt
from aggregator.results.status import Phase, is_plainly_writing
from aggregator.settings import IN_THREADS, Execution, RepeatPolicy, Settings
from aggregator.spilling.memory import Memory
from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.result import Result
from writer.storage.folder import Folder, PathLike

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 0.25


def aggregate(
    root: PathLike,
    metrics: Any = None,
    *,
    config: PathLike | None = None,
    repeats: RepeatPolicy = "check",
    by: str | Iterable[str] = (),
    ci: bool = False,
    resample_by: str | None = None,
    recompute: bool = False,
    allow_partial: bool = False,
    memory: int | str | None = None,
) -> list[Result]:
    """Score and publish what is under `root`. Returns each run, name and step's current attempt.

    `metrics` is a name or a metric of your own, a list of those, or a mapping from the name to
    report to each. Your own metrics are always computed, on the calling thread. Past `memory`,
    in bytes or as in "2GiB", the work spills to the temporary folder.
    An unfinished or failed evaluation is returned with its `state` and `error`, and no metrics.
    With `allow_partial`, one that only lacks samples is scored, as an estimate if it is resumable.
    Raises `ValueError` for an unknown metric or column, or a bad config file.
    """
    if repeats not in ("check", "first"):
        raise InputError(f"repeats= must be 'check' or 'first', but is {repeats!r}.")
    top = Folder.at(root)
    settings = Settings(
        metrics=parse_requests(metrics),
        config=load_config(config),
        repeats=repeats,
        recompute=recompute,
        allow_partial=allow_partial,
    )
    bootstrap = Bootstrap(by=resample_by) if ci or resample_by else None
    breakdown = Breakdown([by] if isinstance(by, str) else list(by), bootstrap)
    execution = Execution(memory=Memory.parse(memory))
    return breakdown.of_all(shown(run_once(top, settings, execution)), settings, execution)


def history(root: PathLike) -> pd.DataFrame:
    """Returns a row for each complete evaluation that is not superseded.

    The columns are `run`, `name`, `step` and `launch`, and then the metrics.
    """
    import pandas as pd

    results = run_once(Folder.at(root), Settings(add_metrics=False, predictions=False))
    complete = [result for result in results if result.state == "complete"]
    doubts = [(r, r.notes[key]) for r in complete for key in ("ranks", "attempt") if key in r.notes]
    if doubts:  # the table has no place for notes
        (first, note), steps = doubts[0], some_of(sorted({r.step for r, _ in doubts}))
        warnings.warn(f"There are notes on steps {steps}. {first.path}: {note}", stacklevel=2)
    for change in recipe_changes(complete):
        warnings.warn(
            f"In {change.run} {change.name}, {change.metric} is made another way from the steps "
            f"{some_of(change.steps)} on, as by another scorer or other options, so its values are "
            "not one curve. To make them alike, aggregate again while the samples are there.",
            stacklevel=2,
        )
    labels = pd.DataFrame(
        [(r.run, r.name, r.step, r.launch) for r in complete],
        columns=["run", "name", "step", "launch"],
    )
    return labels.join(pd.DataFrame([result.metrics for result in complete], dtype=float))


def table(
    root: PathLike,
    metrics: str | Iterable[str] = (),
    *,
    baseline: str | None = None,
    config: PathLike | None = None,
) -> pd.DataFrame:
    """Returns a row for each run and step, with each name's leading metric and their average.

    `metrics` chooses the columns, as in "gsm8k/exact_match". `baseline` is "RUN" or "RUN:STEP".
    Each value has its `stderr` and `mark`, and with a baseline its `difference`, `p` and `verdict`.
    `attrs["notes"]` says why any is missing. Raises `ValueError` for an unknown metric or baseline.
    """
    from aggregator.analysis.table import build_table
    from aggregator.files.table_formats import as_frame

    settings = Settings(config=load_config(config), add_metrics=bool(config), predictions=False)
    results = run_once(Folder.at(root), settings)
    chosen = [metrics] if isinstance(metrics, str) else list(metrics)
    return as_frame(build_table(results, chosen, baseline, settings, IN_THREADS))


def run_once(top: Folder, settings: Settings, execution: Execution = IN_THREADS) -> list[Result]:
    """Brings every attempt under `top` up to date, and returns their results."""
    # Superseded attempts are scored too: the job that wrote one may be waiting for its result.
    statuses = (process_attempt(attempt, settings, execution) for attempt in find_attempts(top))
    return [early_look(status, settings, execution).result() for status in statuses]


def run_when_finished(
    top: Folder, settings: Settings, execution: Execution, wait_seconds: float
) -> list[Result]:
    """Runs once, after waiting for there to be an evaluation and none unfinished."""
    deadline = time.monotonic() + wait_seconds
    graces = defaultdict[Folder, GracePeriod](GracePeriod)
    finished: set[Folder] = set()
    once = dataclasses.replace(settings, recompute=False)  # the last pass does that
    while time.monotonic() < deadline:
        attempts = find_attempts(top)
        for attempt in attempts:
            if attempt.folder not in finished and not is_plainly_writing(attempt):
                status = process_attempt(attempt, once, execution, grace=graces[attempt.folder])
                if status.phase in (Phase.COMPLETE, Phase.FAILED):
                    finished.add(attempt.folder)
        if attempts and all(one.superseded or one.folder in finished for one in attempts):
            break
        time.sleep(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))
    return run_once(top, settings, execution)


def shown(results: Iterable[Result], *, everything: bool = False) -> list[Result]:
    """Leaves out superseded attempts, unless `--all` or their own path asks for them."""
    return [r for r in results if everything or r.state != "superseded" or r.was_named]
