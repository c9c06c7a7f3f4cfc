"""Chooses what goes into a report, which has no server to ask for more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.details import describe
from aggregator.report.page import render
from aggregator.report.summaries import key_of, summarise
from aggregator.results.progress import EvaluationProgress
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.result import Result

MAX_DETAILED = 12


def build_report(
    title: str,
    results: Sequence[Result],
    settings: Settings,
    execution: Execution,
    breakdown: Breakdown,
    progress: Mapping[str, EvaluationProgress],
) -> str:
    """Renders every step's metrics, and the details of each run and name's latest result."""
    latest = {(one.run, one.name): one for one in results if one.has_numbers}
    details, refusals = {}, []
    for result in [*latest.values()][-MAX_DETAILED:]:
        details[key_of(result)], refused = describe(result, settings, execution, breakdown)
        refusals.append(refused)
    for by in breakdown.by:
        if refusals and all(by in refused for refused in refusals):
            raise InputError(refusals[-1][by])
    evaluations = [summarise(result, progress.get(result.path)) for result in results]
    return render({"title": title, "live": False, "evaluations": evaluations, "details": details})
