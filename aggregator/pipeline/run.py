"""From shards to numbers: verify, drop repeats, check coverage, compute.

`run`, `watch`, partial results and analysis all come through `evaluate`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from aggregator.parallel import map_in_threads
from aggregator.pipeline.batch_totals import total_batch_value
from aggregator.pipeline.column_hints import explain_no_task, explain_weights
from aggregator.pipeline.coverage import check_coverage
from aggregator.pipeline.dedup import Selection, select_by_worker, select_rows
from aggregator.pipeline.draws import check_draws, explain_draws
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.pipeline.repeats import check_repeats
from aggregator.pipeline.selecting import Selector
from aggregator.pipeline.summarise import ShardSummary, Summaries, SummaryKey, summarise_all
from aggregator.planning.plan import Plan
from aggregator.settings import Execution, RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from writer.errors import EvaluationFailed
from writer.format.arrays import ids_at, to_numpy
from writer.format.columns import DRAW, WEIGHT
from writer.format.messages import some_of


@dataclass(frozen=True)
class Evaluated:
    """An evaluation whose rows have passed every check, with the statistics that a plan needs."""

    evaluation: Evaluation
    plan: Plan
    summaries: Summaries
    selection: Selection
    warnings: Mapping[str, str]
    execution: Execution

    @cached_property
    def selector(self) -> Selector:
        return Selector(self.evaluation, self.summaries, self.selection)

    def scores(self) -> Scores:
        """Computes the plan's metrics, and those logged for whole batches, over every sample."""
        metrics, report = self.plan.metrics, self.execution.on_progress
        values = reduce_all(metrics, self.selector.samples_of(metrics), map_in_threads, report)
        summaries, dropped = self.summaries, self.selection.dropped
        for name, kind in self.evaluation.layout.batch_values.items():
            values[f"{kind}:{name}"] = total_batch_value(
                kind,
                summaries.bookkeeping[name],
                summaries.batch_rows,
                dropped,
                summaries.bookkeeping.get(WEIGHT),
            )
        values |= {name: values[key] for name, key in self.plan.aliases.items()}
        return Scores.of({**values, **self.plan.inapplicable}, self.warnings)


def evaluate(
    evaluation: Evaluation,
    plan: Plan,
    execution: Execution,
    *,
    repeats: RepeatPolicy,
    require_coverage: bool = True,
    ready: Mapping[SummaryKey, ShardSummary] | None = None,
) -> Evaluated:
    """Reads every shard, drops the repeats and checks what is left. It publishes nothing.

    `ready` has summaries that were made as the shards landed. Raises `EvaluationFailed` unless the
    shards hold each expected sample, consistently.
    """
    summaries = summarise_all(evaluation, plan.metrics, execution, ready or {})
    index, draw = summaries.index, summaries.bookkeeping.get(DRAW)
    if draw is not None and draw.null_count:
        ids = ids_at(index, np.flatnonzero(to_numpy(draw.is_null()))[:8])
        raise EvaluationFailed(
            f"Column 'draw' is None at ids {some_of(ids, draw.null_count)}. Number every row."
        )
    if evaluation.seal:
        selection = select_by_worker(index, draw, evaluation.draws or 1, evaluation.rank_starts)
    else:
        selection = select_rows(index, draw, evaluation.rank_starts)
    warnings: dict[str, str | None] = {
        **evaluation.notes,
        "draws": explain_draws(plan.metrics, selection),
        "weight": explain_weights(evaluation.layout),
        "task": explain_no_task(evaluation.layout),
        "repeats": check_repeats(evaluation, selection, summaries, repeats),
    }
    if require_coverage:
        warnings["coverage"] = check_coverage(
            index, selection.samples, evaluation.size, len(selection.dropped)
        )
        warnings["draw_counts"] = check_draws(index, draw, selection, evaluation.draws)
    found = {key: text for key, text in warnings.items() if text}
    return Evaluated(evaluation, plan, summaries, selection, found, execution)
