"""What the page shows of one evaluation, read from its samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import extras_for
from aggregator.report.chart_data import charts_of, extras_for_charts
from aggregator.report.selection import first_pages
from aggregator.report.slice_data import slicings_of
from aggregator.report.summaries import MAX_RANKS, shown_metrics
from aggregator.results.leading import contenders_of
from aggregator.settings import Execution, Settings
from writer.errors import EvaluationFailed, GatherlessError
from writer.format.messages import without_secrets
from writer.format.result import CLEANED, Result, read_published
from writer.format.result_text import group_notes


def describe(
    result: Result, settings: Settings, execution: Execution, breakdown: Breakdown
) -> tuple[dict[str, Any], Result]:
    """Builds one evaluation's details, and returns them with the analysed result.

    What cannot be built is left out, and `damage` says why.
    """
    details: dict[str, Any] = {"pictures": [], "worst": [], "proof": None, "slices": []}
    shown, problems = shown_metrics(result, contenders_of(result, settings)), list[str]()
    with _noting(problems, "samples"):
        extras = [*extras_for(result.tasks), *extras_for_charts(result.tasks)]
        rescorer = Rescorer(result, settings, execution, extras)
        details["proof"] = _proof(rescorer)
        with _noting(problems, "slices"):
            result = breakdown.of_rescorer(rescorer)
            found = slicings_of(rescorer, breakdown, result.slices, shown)
            details["slices"], details["unsliced"] = found
        with _noting(problems, "charts"):
            details["pictures"] = list(charts_of(rescorer))
        with _noting(problems, "worst samples"):
            details["worst"] = first_pages(rescorer, shown)
    notes = {k: v for k, v in result.notes.items() if k in shown or k not in result.metrics}
    if problems and _is_cleaned(result):
        problems, notes = [], {**notes, "cleaned": CLEANED}
    ranks = result.health.get("ranks", [])
    slowest = sorted(ranks, key=lambda rank: -rank["wall_seconds"])[:MAX_RANKS]
    return {
        **details,
        "damage": without_secrets(" ".join(dict.fromkeys(problems))) or None,
        "notes": {names: without_secrets(note) for names, note in group_notes(notes).items()},
        "meta": result.meta,
        "launch": result.launch,
        "weights": result.weights,
        "intervals": {key: result.intervals.get(key) for key in shown},
        "health": {**result.health, "ranks": slowest},
    }, result


@contextmanager
def _noting(problems: list[str], part: str) -> Iterator[None]:
    """Turns an error into a sentence, so that the rest of the page is still shown."""
    try:
        yield
    except EvaluationFailed as failure:
        problems.append(
            f"The stored samples are damaged or missing. {failure} "
            "The metrics shown were computed before that."
        )
    except Exception as error:
        problems.append(f"The {part} could not be shown: {reason_for(error).removesuffix('.')}.")


def reason_for(error: Exception) -> str:
    """Gives an expected error's message, and an unexpected one's type too."""
    return str(error) if isinstance(error, GatherlessError | OSError) else repr(error)


def _is_cleaned(result: Result) -> bool:
    """Also reads the record again, since `clean` may have run while the shards were read."""
    try:
        return result.cleaned or bool((now := read_published(result.folder)) and now.cleaned)
    except OSError:
        return False


def _proof(rescorer: Rescorer) -> dict[str, Any]:
    shards = [shard for segment in rescorer.evaluation.segments for shard in segment.shards]
    return {
        "markers": rescorer.evaluation.world_size,
        "workers": rescorer.result.workers,
        "redone": rescorer.result.redone,
        "shards": len(shards),
        "bytes": sum(shard.bytes for shard in shards),
        "rows": len(rescorer.kept) + (rescorer.result.duplicates or 0),
        "duplicates": rescorer.result.duplicates,
        "samples": rescorer.result.samples,
        "size": rescorer.evaluation.size,
    }
