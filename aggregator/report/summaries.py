"""A short summary of each evaluation, for the table of runs and the API."""

from __future__ import annotations

import dataclasses
import hashlib
import statistics
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from aggregator.results.directions import directions_of
from aggregator.results.leading import Contenders, contenders_of, leading_metric, wholes_first
from aggregator.results.methods import is_table, method_of
from aggregator.results.progress import EvaluationProgress
from aggregator.settings import Settings
from writer.format import paths
from writer.format.messages import describe_value
from writer.format.progress import RankProgress
from writer.format.result import Result

_MAX_METRICS = 40
MAX_RANKS = 256
_FIELDS = ("run", "name", "step", "attempt", "state", "world_size", "samples", "error")


class Summary(NamedTuple):
    """One evaluation's `fields` for the page, and what `directions_and_leading` needs of it."""

    fields: dict[str, Any]
    directions: dict[str, bool | None]
    contenders: Contenders


def key_of(result: Result) -> str:
    """Returns the key by which the page asks for an evaluation, in place of its path."""
    return _digest(result.path)


def version_of(result: Result) -> str:
    """Returns a text that changes whenever the samples, or what was computed from them, do."""
    computed = (result.signatures, result.metrics, result.notes)
    return _digest(repr((result.markers_digest, result.state, result.cleaned, computed)))


def shown_metrics(
    result: Result, contenders: Contenders, most: int = _MAX_METRICS
) -> dict[str, float | None]:
    """Returns the first metrics, and among them any that could lead."""
    keys = wholes_first(result)
    kept = {*islice(dict.fromkeys([*(one.key for one in contenders), *keys]), most)}
    return {sys.intern(key): result.metrics[key] for key in keys if key in kept}


def summarise(result: Result, settings: Settings, progress: EvaluationProgress | None) -> Summary:
    if progress is None:
        progress = EvaluationProgress(result.samples if result.coverage == "verified" else None)
    contenders, declared = contenders_of(result, settings), directions_of(result, settings)
    shown, ranks = shown_metrics(result, contenders), _worst_first(progress.ranks)[:MAX_RANKS]
    metrics = {key: value for key, value in shown.items() if not is_table(key, result)}
    fields = {
        "key": key_of(result),
        "version": version_of(result),
        **{name: getattr(result, name) for name in _FIELDS},
        "size": progress.size,
        "resumable": paths.is_resumable(result.folder.name),
        "resume": None if result.resume is None else describe_value("resume", result.resume),
        "progress": progress.totals or result.progress,
        "quiet_seconds": None if progress.quiet_seconds is None else round(progress.quiet_seconds),
        "metrics": metrics,
        "methods": _methods(result, metrics),
        "more_metrics": len(result.metrics) - len(shown),
        "ranks": [
            {
                **dataclasses.asdict(rank),
                "expected": rank.rows if rank.state == "committed" else progress.share,
            }
            for rank in ranks
        ],
        "more_ranks": len(progress.ranks) - len(ranks),
    }
    return Summary(fields, {key: declared[key] for key in metrics}, contenders)


def directions_and_leading(summaries: Iterable[Summary]) -> dict[str, Any]:
    """Gives each name's `directions` and `leading` metric. A run's steps must come in order."""
    directions: dict[str, dict[str, bool | None]] = {}
    runs: dict[str, dict[str, list[Contenders]]] = {}
    for one in summaries:
        name, run = one.fields["name"], one.fields["run"]
        directions.setdefault(name, {}).update(one.directions)
        runs.setdefault(name, {}).setdefault(run, []).append(one.contenders)
    leading = {name: leading_metric(*steps.values()) for name, steps in runs.items()}
    return {"directions": directions, "leading": leading}


def _methods(result: Result, keys: Iterable[str]) -> dict[str, str]:
    """Says how each value was made. To keep it short, the commonest way is given once, under ""."""
    methods = {key: method_of(key, result) for key in keys}
    usual = statistics.mode(methods.values()) if methods else ""
    return {"": usual, **{key: one for key, one in methods.items() if one != usual}}


def _worst_first(ranks: Sequence[RankProgress]) -> list[RankProgress]:
    """Orders ranks: the dead, the silent, the idle, the slow, and last those that ended well."""

    def health(rank: RankProgress) -> tuple[bool, bool, bool, bool, float]:
        has_ended = rank.state in ("committed", "gone")
        pace = rank.rate if rank.state == "live" else rank.rows  # workers begin at any time
        return not rank.reason, has_ended, rank.is_at_work, rank.is_logging, pace

    return sorted(ranks, key=health)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
