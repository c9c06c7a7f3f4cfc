"""Brings an attempt's published files up to date, and does no work twice.

`metrics.json` goes first and `predictions.parquet` second. Each is replaced whole, so a second
aggregator or a restart is harmless.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from msgspec.structs import replace

from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.run import Merged, compute_scores, merge
from aggregator.pipeline.summarise import ShardSummary, SummaryKey
from aggregator.planning.config import Config
from aggregator.planning.plan import Plan
from aggregator.planning.signatures import NOT_COMPUTED, requests_for
from aggregator.results.predictions import write_predictions
from aggregator.results.rank_health import rank_health
from aggregator.settings import Settings
from aggregator.shards.evaluation import Evaluation
from writer.format import paths
from writer.format.records import Scoring, replace_record
from writer.format.result import PredictionsFile, Published, identity_of, read_published
from writer.format.storage import Folder

Value = TypeVar("Value")


def current_result(evaluation: Evaluation) -> Published | None:
    """The published numbers, if they were computed from these very markers."""
    published = read_published(evaluation.folder)
    if published and published.state == "complete":
        return published if published.markers_digest == evaluation.digest else None
    return None


def publish_result(
    evaluation: Evaluation,
    files: Sequence[str],
    settings: Settings,
    ready: Mapping[SummaryKey, ShardSummary],
) -> Published:
    """Raises `EvaluationFailed` for a bad evaluation, and `OSError` if publishing fails."""
    before = current_result(evaluation)
    plan = Plan([], {})
    # Leaving the config out is no change to it, so what was computed with it stands.
    no_config = settings.config == Config()
    if before is None or settings.add_metrics:
        named = (name for marker in evaluation.markers for name in marker.metrics)
        plan = choose_metrics(
            evaluation.markers[0].name,
            named,
            evaluation.layout,
            settings,
            lenient=before is not None,
            earlier=requests_for(before.signatures) if before and no_config else (),
        )
    has_predictions = False
    if before is not None:
        plan = plan.without(before.signatures, whatever_options=no_config)
        if before.cleaned:
            return _too_late_for(plan.signatures() if settings.metrics else (), before)
        written = isinstance(before.predictions_file, PredictionsFile)
        has_predictions = written and paths.PREDICTIONS in files
        if not plan.signatures() and (has_predictions or not settings.predictions):
            return before
        settings = settings.accepting_repeats() if "repeats" in before.notes else settings

    with _announced(evaluation.folder):
        merged = merge(evaluation, plan, settings, ready)
        published = _describe(evaluation, merged, plan, settings)
    # Read again: another aggregator may have added its own metrics meanwhile.
    published = _add_to(current_result(evaluation), published)
    ours_to_write = settings.predictions and not has_predictions and not published.cleaned
    if ours_to_write:
        published = replace(published, predictions_file="pending")
    replace_record(evaluation.folder, paths.METRICS, published)
    if not ours_to_write:
        return published

    kept = merged.selection.kept
    del merged  # the statistics are no longer needed, and can be large
    listed = write_predictions(evaluation, kept, settings.on_progress)
    published = replace(_add_to(current_result(evaluation), published), predictions_file=listed)
    replace_record(evaluation.folder, paths.METRICS, published)
    return published


def _too_late_for(keys: Iterable[str], cleaned: Published) -> Published:
    why = dict.fromkeys(keys, "The samples were removed, so it cannot be computed now.")
    return replace(
        cleaned, metrics={**dict.fromkeys(why), **cleaned.metrics}, notes={**cleaned.notes, **why}
    )


@contextmanager
def _announced(attempt: Folder) -> Iterator[None]:
    """Written first, this also finds an unwritable folder before the work and not after."""
    replace_record(attempt, paths.SCORING, Scoring(host=socket.gethostname()))
    try:
        yield
    finally:
        with suppress(OSError):
            attempt.delete(paths.SCORING)


def _describe(evaluation: Evaluation, merged: Merged, plan: Plan, settings: Settings) -> Published:
    scores, selection = compute_scores(evaluation, merged, plan, settings), merged.selection
    name, step, attempt = identity_of(evaluation.folder)
    return Published(
        name=name,
        step=step,
        attempt=attempt,
        state="complete",
        world_size=evaluation.world_size,
        samples=selection.samples,
        duplicates=len(selection.dropped),
        coverage="unverified" if evaluation.size is None else "verified",
        metrics=scores.metrics,
        notes=scores.notes,
        meta=next((m.meta for m in evaluation.markers if m.meta is not None), None),
        tasks=evaluation.layout.tasks,
        signatures={**plan.signatures(), **dict.fromkeys(scores.raised, NOT_COMPUTED)},
        tables=scores.tables,
        health=rank_health(
            evaluation.markers, selection.samples, len(selection.kept), len(selection.dropped)
        ),
        markers_digest=evaluation.digest,
    )


def _add_to(before: Published | None, new: Published) -> Published:
    if before is None:
        return new
    return replace(
        new,
        metrics=_overlay(before.metrics, new.metrics, new.signatures),
        notes=_overlay(before.notes, new.notes, new.signatures),
        tables=_overlay(before.tables, new.tables, new.signatures),
        signatures={**before.signatures, **new.signatures},
        predictions_file=before.predictions_file,
        cleaned=before.cleaned,
    )


def _overlay(
    old: Mapping[str, Value], new: Mapping[str, Value], recomputed: Iterable[str]
) -> dict[str, Value]:
    """`new` over `old`, less what is left of a recomputed metric's earlier parts and notes."""
    prefixes = tuple(f"{key}/" for key in recomputed)
    still_good = {k: v for k, v in old.items() if k in new or not f"{k}/".startswith(prefixes)}
    return {**still_good, **new}
