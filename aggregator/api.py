"""Aggregation from Python, and the one-off run that the command line shares."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.intervals import Bootstrap
from aggregator.directory.discovery import find_attempts
from aggregator.metrics.definition import Metric
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.results.partial import score_partial
from aggregator.results.process import Patience, settle
from aggregator.settings import RepeatPolicy, Settings
from aggregator.shards.markers import may_be_settled
from writer.errors import InputError
from writer.format.result import Result
from writer.format.storage import Folder, PathLike

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 0.25


def aggregate(
    root: PathLike,
    metrics: str | Iterable[str | Metric | Callable[[pd.DataFrame], Any]] | None = None,
    *,
    config: PathLike | None = None,
    repeats: RepeatPolicy = "check",
    by: str | Iterable[str] = (),
    ci: bool = False,
) -> list[Result]:
    """Score and publish what is under `root`. Returns each run, name and step's newest attempt.

    An unfinished or failed evaluation is returned with its `state` and `error`, and no metrics.
    Raises `ValueError` for an unknown metric or column, or a bad config file.
    """
    if repeats not in ("check", "first"):
        raise InputError(f"repeats= must be 'check' or 'first', but is {repeats!r}.")
    top, settings = Folder.at(root), Settings(parse_requests(metrics), load_config(config), repeats)
    breakdown = Breakdown([by] if isinstance(by, str) else list(by), Bootstrap() if ci else None)
    return breakdown.of_all(shown(run_once(top, settings), top), settings)


def history(root: PathLike) -> pd.DataFrame:
    """One row for each complete evaluation: `run`, `name`, `step`, then a column a metric."""
    import pandas as pd

    results = run_once(Folder.at(root), Settings(add_metrics=False))
    complete = [result for result in results if result.state == "complete"]
    labels = pd.DataFrame(
        [(r.run, r.name, r.step) for r in complete], columns=["run", "name", "step"]
    )
    return labels.join(pd.DataFrame([result.metrics for result in complete], dtype=float))


def run_once(top: Folder, settings: Settings) -> list[Result]:
    # Superseded attempts are scored too: the job that wrote one may be waiting for its result.
    settled = ((attempt, settle(attempt, settings).result) for attempt in find_attempts(top))
    return [
        score_partial(attempt, result, settings) if settings.allow_partial else result
        for attempt, result in settled
    ]


def run_when_finished(top: Folder, settings: Settings, wait_seconds: float) -> list[Result]:
    """As `run_once`, after waiting for there to be an evaluation and none unfinished."""
    deadline, patience = time.monotonic() + wait_seconds, Patience()
    finished: set[Folder] = set()
    while time.monotonic() < deadline:
        attempts = find_attempts(top)
        for attempt in attempts:
            if attempt.folder not in finished and may_be_settled(attempt.folder, attempt.files):
                settled = settle(attempt, settings, patience)
                if settled.result.state in ("complete", "failed"):
                    finished.add(attempt.folder)
        if attempts and all(one.superseded or one.folder in finished for one in attempts):
            break
        time.sleep(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))
    return run_once(top, settings)


def shown(results: Iterable[Result], top: Folder, *, everything: bool = False) -> list[Result]:
    """A superseded attempt is shown only when asked for, by `--all` or by its own path."""
    return [r for r in results if everything or r.state != "superseded" or r.path == top.path]
