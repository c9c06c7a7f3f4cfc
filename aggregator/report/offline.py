"""Chooses what goes into a report, which has no server to ask for more."""

from __future__ import annotations

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.details import describe, reason_for
from aggregator.report.page import render
from aggregator.report.summaries import directions_and_leading, key_of, summarise
from aggregator.report.task_table import choose_cells, describe_table
from aggregator.results.leading import Contenders, best_step
from aggregator.results.progress import EvaluationProgress
from aggregator.settings import Execution, Settings
from writer.format import paths
from writer.format.messages import without_secrets
from writer.format.result import Result

MAX_DETAILED = 12

_Pair = tuple[Result, Result]


def build_report(
    title: str,
    results: Sequence[Result],
    settings: Settings,
    execution: Execution,
    breakdown: Breakdown,
    progress: Mapping[str, EvaluationProgress],
    flags: Mapping[str, str],
) -> str:
    """Renders every step's metrics, and the details of the best and latest steps.

    `flags` has the options for each command that the page offers.
    """
    summaries = {one.path: summarise(one, settings, progress.get(one.path)) for one in results}
    by_name = directions_and_leading(summaries.values())
    contenders = {path: summary.contenders for path, summary in summaries.items()}
    detailed = choose_detailed(results, contenders, by_name["leading"])
    described = {key_of(one): describe(one, settings, execution, breakdown) for one in detailed}
    breakdown.check_columns([analysed for _, analysed in described.values()])
    evaluations = [{**summaries[r.path].fields, "quoted": _quoted_folders(r)} for r in results]
    details = {key: found for key, (found, _) in described.items()}
    data = {"title": title, "live": False, "evaluations": evaluations, "details": details}
    if len({one.name for one in results}) > 1:
        keys, left_out = choose_cells(evaluations)
        cells = [one for one in results if key_of(one) in keys]
        try:
            table = describe_table(cells, by_name["leading"], None, settings, execution)
            data["tasks"] = {"found": {"table": table, "left_out": left_out}}
        except Exception as error:  # the rest of the report is still worth having
            data["tasks"] = {"error": without_secrets(reason_for(error))}
    return render(data | by_name | {"flags": flags})


def choose_detailed(
    results: Sequence[Result],
    contenders: Mapping[str, Contenders],
    leading: Mapping[str, str | None],
) -> list[Result]:
    """Chooses the evaluations to show in detail, by each name's `leading` metric.

    Those are each run's latest and best step, from the best run down, and each name in turn. If
    there is room for every latest step, those come first. `contenders` are by a result's path.
    """
    names = defaultdict[str, dict[str, list[Result]]](lambda: defaultdict(list))
    for result in results:
        if result.has_numbers:
            names[result.name][result.run].append(result)
    pairs = _in_turn(
        _best_and_latest(runs.values(), contenders, leading[name]) for name, runs in names.items()
    )
    first = [latest for _, latest in pairs] if len(pairs) <= MAX_DETAILED else []
    wanted = {result.path: result for result in chain(first, *pairs)}
    return [*wanted.values()][:MAX_DETAILED]


def _best_and_latest(
    runs: Iterable[Sequence[Result]], contenders: Mapping[str, Contenders], metric: str | None
) -> list[_Pair]:
    """Puts the best runs first. Runs with different recipes are ranked apart, and take turns."""
    by_method, unranked = defaultdict[str, list[tuple[float, _Pair]]](list), []
    for results in runs:
        steps = [contenders[one.path] for one in results]
        if found := best_step(steps, metric):
            best = next(one for one in steps[found[0]] if one.key == found[1])
            by_method[best.method].append((best.merit, (results[found[0]], results[-1])))
        else:
            unranked.append((results[-1], results[-1]))
    ranked = (sorted(alike, key=lambda one: -one[0]) for alike in by_method.values())
    return _in_turn([pair for _, pair in alike] for alike in ranked) + unranked


def _in_turn(lists: Iterable[list[_Pair]]) -> list[_Pair]:
    return [pair for pair in chain.from_iterable(zip_longest(*lists)) if pair]


def _quoted_folders(result: Result) -> dict[str, str | None]:
    """Gives what a shell command needs to name a result: its folder, and any `--results`."""
    folder = result.folder
    published_in = posixpath.dirname(folder.store.location(folder.path_of(paths.METRICS)))
    is_apart = published_in != result.path
    return {
        "path": shlex.quote(result.path),
        "results": shlex.quote(published_in) if is_apart else None,
    }
