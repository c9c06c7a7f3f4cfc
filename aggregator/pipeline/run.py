"""From shards to numbers: verify, drop repeats, check coverage, compute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from aggregator.pipeline.batch_totals import total_batch_value
from aggregator.pipeline.column_hints import explain_no_task
from aggregator.pipeline.coverage import check_coverage
from aggregator.pipeline.dedup import Selection, select_rows
from aggregator.pipeline.reduce import Scores, score
from aggregator.pipeline.repeats import check_repeats
from aggregator.pipeline.summarise import ShardSummary, Summaries, SummaryKey, read_shards
from aggregator.planning.plan import Plan
from aggregator.settings import Settings
from aggregator.shards.evaluation import Evaluation


@dataclass(frozen=True)
class Merged:
    summaries: Summaries
    selection: Selection
    warnings: dict[str, str]


def merge(
    evaluation: Evaluation, plan: Plan, settings: Settings, ready: Mapping[SummaryKey, ShardSummary]
) -> Merged:
    """Raises `EvaluationFailed` unless the shards hold each expected sample, consistently."""
    summaries = read_shards(evaluation, plan.metrics, settings, ready)
    index = summaries.index
    selection = select_rows(index, summaries.bookkeeping.get("draw"), evaluation.rank_starts)
    warnings = {
        "task": explain_no_task(evaluation.layout),
        "repeats": check_repeats(
            evaluation, selection, index, summaries.batch_rows, settings.repeats
        ),
        "coverage": check_coverage(
            index, selection.samples, evaluation.size, len(selection.dropped)
        ),
    }
    return Merged(summaries, selection, {key: text for key, text in warnings.items() if text})


def compute_scores(
    evaluation: Evaluation, merged: Merged, plan: Plan, settings: Settings
) -> Scores:
    summaries, selection = merged.summaries, merged.selection
    scores = Scores(notes=dict(merged.warnings))
    values = score(evaluation, summaries, selection, plan.metrics, settings.on_progress)
    for name, kind in evaluation.layout.batch_values.items():
        values[f"{kind}:{name}"] = total_batch_value(
            kind, summaries.bookkeeping[name], summaries.batch_rows, selection.dropped
        )
    for key, value in {**values, **plan.inapplicable}.items():
        scores.record(key, value)
    return scores
