"""Chooses what goes into a report, which has no server to ask for more."""

from __future__ import annotations

import math
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

from aggregator.analysis.breakdown import Breakdown
from aggregator.planning.directions import directions_of
from aggregator.report.details import describe
from aggregator.report.page import render
from aggregator.report.summaries import key_of, leading_metrics, summarise
from aggregator.results.progress import EvaluationProgress
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format import paths
from writer.format.result import Result

MAX_DETAILED = 12

Directions = dict[str, bool | None]


def build_report(
    title: str,
    results: Sequence[Result],
    settings: Settings,
    execution: Execution,
    breakdown: Breakdown,
    progress: Mapping[str, EvaluationProgress],
) -> str:
    """Renders every step's metrics, and the details of the best and latest steps."""
    directions = defaultdict[str, Directions](dict)
    for result in results:
        declared = directions_of(result, settings)
        directions[result.name].update({key: declared[key] for key in leading_metrics(result)})
    details, refusals = {}, []
    for result in choose_detailed(results, directions):
        details[key_of(result)], refused = describe(result, settings, execution, breakdown)
        refusals.append(refused)
    for by in breakdown.by:
        if refusals and all(by in refused for refused in refusals):
            raise InputError(refusals[-1][by])
    evaluations = [
        {**summarise(result, progress.get(result.path)), "quoted": _quoted_folders(result)}
        for result in results
    ]
    return render(
        {
            "title": title,
            "live": False,
            "evaluations": evaluations,
            "details": details,
            "directions": directions,
        }
    )


def choose_detailed(
    results: Sequence[Result], directions: Mapping[str, Directions]
) -> list[Result]:
    """Takes each run's latest and best step, from the best run down, and each name in turn.

    If there is room for every latest step, those come first.
    """
    names = defaultdict[str, dict[str, list[Result]]](lambda: defaultdict(list))
    for result in results:
        if result.has_numbers:
            names[result.name][result.run].append(result)
    ranked = (_best_and_latest([*runs.values()], directions[name]) for name, runs in names.items())
    pairs = [pair for pair in chain.from_iterable(zip_longest(*ranked)) if pair]
    first = [latest for _, latest in pairs] if len(pairs) <= MAX_DETAILED else []
    wanted = {result.path: result for result in chain(first, *pairs)}
    return [*wanted.values()][:MAX_DETAILED]


def _best_and_latest(
    runs: Sequence[Sequence[Result]], directions: Directions
) -> list[tuple[Result, Result]]:
    """Ranks the runs as the page first does: by the commonest metric that has a direction."""
    metric = max(
        (key for key, higher in directions.items() if higher is not None),
        key=lambda key: sum(key in result.metrics for result in chain(*runs)),
        default=None,
    )
    if metric is None:
        return [(steps[-1], steps[-1]) for steps in runs]

    def merit(result: Result) -> float:
        value = result.metrics.get(metric) if result.state == "complete" else None
        return -math.inf if value is None else value if directions[metric] else -value

    pairs = [(max(steps, key=merit), steps[-1]) for steps in runs]
    return sorted(pairs, key=lambda pair: merit(pair[0]), reverse=True)


def _quoted_folders(result: Result) -> dict[str, str | None]:
    """Gives what a shell command needs to name a result: its folder, and any `--results`."""
    folder = result.folder
    published_in = posixpath.dirname(folder.store.location(folder.path_of(paths.METRICS)))
    is_apart = published_in != result.path
    return {
        "path": shlex.quote(result.path),
        "results": shlex.quote(published_in) if is_apart else None,
    }
