"""From shards to numbers: verify, drop repeats, check coverage, compute.

`run`, `watch` and partial results come through `evaluate`, which works in memory or by ranges.
Analysis and scorers need every row at hand, and come through `evaluate_in_memory`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from aggregator.metrics.definition import Undefined, Value
from aggregator.parallel import map_in_threads, map_in_turn
from aggregator.pipeline.batch_totals import Batches, total_batch_values
from aggregator.pipeline.column_hints import explain_no_task, explain_weights
from aggregator.pipeline.coverage import check_coverage
from aggregator.pipeline.dedup import Selection, select
from aggregator.pipeline.draws import check_draws, explain_draws, refuse_unnumbered, unnumbered
from aggregator.pipeline.footprint import Footprint
from aggregator.pipeline.kept_rows import KeptRows, RowsInMemory
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.pipeline.repeats import check_repeats
from aggregator.pipeline.selecting import Selector
from aggregator.pipeline.spilled.rows import SpilledRows
from aggregator.pipeline.spilled.samples import spilled_samples
from aggregator.pipeline.spilled.sizing import Tasks
from aggregator.pipeline.spilled.sorting import sort_rows
from aggregator.pipeline.summarise import (
    NEEDS_EVERY_ROW,
    ShardSummary,
    Summaries,
    SummaryKey,
    built_ins_of,
    summarise_all,
)
from aggregator.planning.plan import Plan, Planned
from aggregator.settings import Execution, RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.memory import TooLarge
from writer.format import column_types
from writer.format.columns import DRAW

Ready = Mapping[SummaryKey, ShardSummary]


@dataclass(frozen=True)
class InMemory:
    """Every row's ids and statistics, and which rows are kept."""

    evaluation: Evaluation
    summaries: Summaries
    selection: Selection
    execution: Execution

    @staticmethod
    def read(
        evaluation: Evaluation, metrics: Sequence[Planned], execution: Execution, ready: Ready
    ) -> InMemory:
        summaries = summarise_all(evaluation, metrics, execution, ready)
        refuse_unnumbered(unnumbered(summaries.bookkeeping))
        selection = select(evaluation, summaries.index, summaries.bookkeeping.get(DRAW))
        return InMemory(evaluation, summaries, selection, execution)

    @property
    def rows(self) -> KeptRows:
        return RowsInMemory(self.evaluation, self.summaries.bookkeeping, self.selection)

    @cached_property
    def selector(self) -> Selector:
        return Selector(self.evaluation, self.summaries, self.selection, self.execution.memory)

    def reduce(self, metrics: Sequence[Planned]) -> dict[str, Value]:
        samples_of = self.selector.samples_of(metrics)
        return reduce_all(metrics, samples_of, map_in_threads, self.execution.on_progress)


@dataclass(frozen=True)
class Evaluated:
    """An evaluation whose rows have passed every check, with the statistics that a plan needs."""

    evaluation: Evaluation
    plan: Plan
    rows: KeptRows
    batches: Batches
    warnings: Mapping[str, str]
    reduce: Callable[[Sequence[Planned]], dict[str, Value]]

    def scores(self) -> Scores:
        """Computes the plan's metrics, and those logged for whole batches, over every sample."""
        values = self.reduce(self.plan.metrics)
        values |= total_batch_values(self.evaluation.layout, self.batches, self.rows)
        values |= {name: values[key] for name, key in self.plan.aliases.items()}
        return Scores.of({**values, **self.plan.inapplicable}, self.warnings)


def evaluate(
    evaluation: Evaluation,
    plan: Plan,
    execution: Execution,
    *,
    repeats: RepeatPolicy,
    require_coverage: bool = True,
    ready: Ready | None = None,
) -> Evaluated:
    """Reads every shard, drops the repeats and checks what is left. It publishes nothing.

    `ready` has summaries that were made as the shards landed. Raises `EvaluationFailed` unless the
    shards hold each expected sample, consistently. The caller closes the `rows`.
    """
    budget, metrics = execution.memory.spills_past, plan.metrics
    footprint = Footprint.of(evaluation, metrics, 0 if execution.cluster else budget)
    fits = footprint.in_memory(metrics) + footprint.for_reading <= budget
    rows: KeptRows
    if (fits and not execution.cluster) or not evaluation.rows:
        held = InMemory.read(evaluation, metrics, execution, ready or {})
        rows, batches, reduce = held.rows, held.summaries.batches, held.reduce
    else:
        by_range = [planned for planned in built_ins_of(metrics) if planned.per is None]
        rows, batches = sort_rows(by_range, Tasks.of(footprint, by_range, execution))
        reduce = partial(_reduce_spilled, rows, footprint, execution)
    try:
        warnings = _check(evaluation, plan, rows, batches, repeats, require_coverage)
    except BaseException:
        rows.close()
        raise
    return Evaluated(evaluation, plan, rows, batches, warnings, reduce)


def evaluate_in_memory(
    evaluation: Evaluation,
    plan: Plan,
    execution: Execution,
    *,
    repeats: RepeatPolicy,
    require_coverage: bool = True,
    require_room: Callable[[float], None],
) -> InMemory:
    """Reads and checks as `evaluate` does, once `require_room` has accepted the bytes it needs."""
    footprint = Footprint.of(evaluation, plan.metrics, execution.memory.spills_past // 4)
    require_room(footprint.in_memory(plan.metrics))
    held = InMemory.read(evaluation, plan.metrics, execution, {})
    _check(evaluation, plan, held.rows, held.summaries.batches, repeats, require_coverage)
    return held


def _check(
    evaluation: Evaluation,
    plan: Plan,
    rows: KeptRows,
    batches: Batches,
    repeats: RepeatPolicy,
    require_coverage: bool,
) -> dict[str, str]:
    layout = evaluation.layout
    warnings: dict[str, str | None] = {
        **evaluation.notes,
        "draws": explain_draws(plan.metrics, rows.counts),
        "weight": explain_weights(layout),
        "task": explain_no_task(layout),
        "repeats": check_repeats(evaluation, rows, int(batches.rows.max(initial=0)), repeats),
    }
    if require_coverage:
        index_type = column_types.to_arrow(layout.index)
        warnings["coverage"] = check_coverage(rows, evaluation.size, index_type)
        if DRAW in layout.columns:
            warnings["draw_counts"] = check_draws(rows, evaluation.draws)
    return {key: text for key, text in warnings.items() if text}


def _reduce_spilled(
    rows: SpilledRows, footprint: Footprint, execution: Execution, metrics: Sequence[Planned]
) -> dict[str, Value]:
    """Reduces by ranges. Users' and grouped metrics are read in, as many as fit at once."""
    by_range = [one for one in built_ins_of(metrics) if one.per is None]
    values = reduce_all(
        by_range, partial(spilled_samples, rows), map_in_turn, execution.on_progress
    )
    memory, turns = execution.memory, [list[Planned]()]
    for planned in (one for one in metrics if one.key not in values):
        try:
            memory.require_room(footprint.in_memory([planned]), NEEDS_EVERY_ROW)
        except TooLarge as error:
            values[planned.key] = Undefined.from_error(error)
            continue
        if not memory.has_room(footprint.in_memory([*turns[-1], planned])):
            turns.append([])
        turns[-1].append(planned)
    for turn in filter(None, turns):
        values |= InMemory.read(footprint.evaluation, turn, execution, {}).reduce(turn)
    return {planned.key: values[planned.key] for planned in metrics}
