"""From shards to numbers: verify, drop repeats, check coverage, compute.

The rows are sorted into ranges of ids, and every later step is a task for each range. An evaluation
that fits in memory is one range. A larger one is spilled to temporary files, or runs on a cluster.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from aggregator.metrics.definition import Undefined, Value
from aggregator.parallel import map_in_threads, map_in_turn
from aggregator.pipeline.batch_totals import BatchValues, total_batch_values
from aggregator.pipeline.column_hints import explain_no_task, explain_weights
from aggregator.pipeline.coverage import check_coverage
from aggregator.pipeline.draws import check_draws, explain_draws
from aggregator.pipeline.footprint import Footprint
from aggregator.pipeline.kept_rows import KeptRows
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.pipeline.repeats import check_repeats
from aggregator.pipeline.selecting import Selector
from aggregator.pipeline.sorting import sort_rows
from aggregator.pipeline.summarise import NEEDS_EVERY_ROW, Ready, built_ins_of
from aggregator.pipeline.tasks import Tasks
from aggregator.planning.plan import Plan, Planned
from aggregator.settings import Execution, RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.memory import TooLarge
from writer.format import column_types
from writer.format.columns import DRAW


@dataclass(frozen=True)
class Evaluated:
    """An evaluation whose rows have passed every check.

    `rows` has the statistics of the `loaded` metrics: all the plan's, unless it is spilled.
    """

    evaluation: Evaluation
    plan: Plan
    loaded: Sequence[Planned]
    footprint: Footprint
    rows: KeptRows
    batches: BatchValues
    warnings: Mapping[str, str]

    def scores(self) -> Scores:
        """Computes the plan's metrics, and those logged for whole batches, over every sample."""
        values = _reduce(self.loaded, self.rows)
        values |= self._reduce_in_turns([one for one in self.plan.metrics if one.key not in values])
        values = {planned.key: values[planned.key] for planned in self.plan.metrics}
        dropped = self.rows.each(lambda one: one.selection.dropped)
        values |= total_batch_values(self.evaluation.layout, self.batches, dropped)
        values |= {name: values[key] for name, key in self.plan.aliases.items()}
        return Scores.of({**values, **self.plan.inapplicable}, self.warnings)

    def _reduce_in_turns(self, metrics: Sequence[Planned]) -> dict[str, Value]:
        """Reads the shards again for metrics that need every row, as many as fit at once."""
        execution, needs = self.rows.tasks.execution, self.footprint.in_memory
        values, turns = dict[str, Value](), [list[Planned]()]
        for planned in metrics:
            try:
                execution.memory.require_room(needs([planned]), NEEDS_EVERY_ROW)
            except TooLarge as error:
                values[planned.key] = Undefined.from_error(error)
                continue
            if not execution.memory.has_room(needs([*turns[-1], planned])):
                turns.append([])
            turns[-1].append(planned)
        for turn in filter(None, turns):
            values |= _reduce(turn, sort_rows(turn, Tasks(self.evaluation, execution), {})[0])
        return values


def evaluate(
    evaluation: Evaluation,
    plan: Plan,
    execution: Execution,
    *,
    repeats: RepeatPolicy,
    require_coverage: bool = True,
    ready: Ready | None = None,
    require_room: Callable[[float], None] | None = None,
) -> Evaluated:
    """Reads every shard, drops the repeats and checks what is left. It publishes nothing.

    `ready` has summaries that were made as the shards landed. With `require_room`, the rows stay in
    memory once it has accepted the bytes that they need. Otherwise the caller closes `rows.tasks`.
    Raises `EvaluationFailed` unless the shards hold each expected sample, consistently.
    """
    budget, loaded = execution.memory.spills_past, plan.metrics
    tasks = Tasks(evaluation, execution)
    if require_room:
        footprint = Footprint.of(evaluation, loaded, budget // 4)
        require_room(footprint.in_memory(loaded))
    else:
        footprint = Footprint.of(evaluation, loaded, 0 if execution.cluster else budget)
        fits = footprint.in_memory(loaded) + footprint.for_reading <= budget
        if evaluation.rows and (execution.cluster or not fits):
            loaded = [planned for planned in built_ins_of(loaded) if planned.per is None]
            tasks = Tasks.spilled(footprint, loaded, execution)
    try:
        rows, batches = sort_rows(loaded, tasks, ready or {})
        warnings = _check(plan, rows, batches, repeats, require_coverage)
    except BaseException:
        tasks.close()
        raise
    return Evaluated(evaluation, plan, loaded, footprint, rows, batches, warnings)


def _check(
    plan: Plan, rows: KeptRows, batches: BatchValues, repeats: RepeatPolicy, require_coverage: bool
) -> dict[str, str]:
    evaluation = rows.tasks.evaluation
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


def _reduce(metrics: Sequence[Planned], rows: KeptRows) -> dict[str, Value]:
    # Spilled metrics take turns, since each one's tasks use all the memory that is allowed.
    engine = map_in_threads if rows.tasks.in_memory else map_in_turn
    samples_of = Selector(rows).samples_of(metrics)
    return reduce_all(metrics, samples_of, engine, rows.tasks.execution.on_progress)
