"""Reads every shard once, and keeps only the ids and the small per-sample statistics."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from aggregator.evaluation import Columns, Evaluation, ShardFile
from aggregator.metrics.definition import BadData, Undefined
from aggregator.metrics.plan import Planned
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics, check_statistics
from aggregator.settings import OnProgress
from aggregator.threads import map_in_threads
from writer.errors import EvaluationFailed
from writer.format import arrays, column_types
from writer.format.arrays import Array
from writer.format.records import Layout
from writer.format.shards import INDEX


@dataclass(frozen=True)
class ShardSummary:
    """`statistics` has an entry for each `Planned.statistics_key`."""

    bookkeeping: Columns
    batch_rows: Array
    statistics: Mapping[Hashable, Statistics | Undefined]


@dataclass(frozen=True)
class FirstPass:
    """Everything is by row number, repeats included."""

    bookkeeping: Columns
    batch_rows: Array
    statistics: dict[Hashable, list[Statistics | Undefined]]

    @property
    def index(self) -> pa.Array:
        return self.bookkeeping[INDEX]


def summarise_shard(shard: ShardFile, layout: Layout, plan: Sequence[Planned]) -> ShardSummary:
    kept = _bookkeeping_columns(layout)
    wanted = {*kept, *(name for planned in plan for name in planned.columns)}
    columns, batch_rows = shard.read(layout, sorted(wanted))
    rows_by_head = {planned.context.head: Rows(columns, planned.context.head) for planned in plan}
    statistics: dict[Hashable, Statistics | Undefined] = {}
    for planned in plan:
        if planned.statistics_key not in statistics:
            rows = rows_by_head[planned.context.head]
            statistics[planned.statistics_key] = _compute(planned, rows, shard.rank)
    return ShardSummary({name: columns[name] for name in kept}, batch_rows, statistics)


def read_shards(evaluation: Evaluation, plan: Sequence[Planned], report: OnProgress) -> FirstPass:
    """Raises `EvaluationFailed` for a damaged shard or an impossible value."""
    layout, summaries = evaluation.layout, []
    work = partial(summarise_shard, layout=layout, plan=plan)
    for summary in map_in_threads(work, evaluation.shards):
        summaries.append(summary)
        report("Reading shards", len(summaries), len(evaluation.shards))
    if not summaries:
        no_ids = pa.nulls(0, column_types.to_arrow(layout.index))
        return FirstPass({INDEX: no_ids}, np.zeros(0, np.int64), {})
    return FirstPass(
        {
            name: _concatenate([summary.bookkeeping[name] for summary in summaries])
            for name in _bookkeeping_columns(layout)
        },
        np.concatenate([summary.batch_rows for summary in summaries]),
        {key: [one.statistics[key] for one in summaries] for key in summaries[0].statistics},
    )


def _bookkeeping_columns(layout: Layout) -> list[str]:
    reserved = [n for n in layout.columns if n == "draw" or n.rpartition("/")[2] == "weight"]
    return [INDEX, *reserved, *layout.batch_values]


def _concatenate(parts: list[pa.Array]) -> pa.Array:
    return arrays.single(pa.chunked_array(parts))


def _compute(planned: Planned, rows: Rows, rank: int) -> Statistics | Undefined:
    try:
        with np.errstate(all="ignore"):  # NaN is found and reported by id, not by a warning
            return check_statistics(planned.metric.statistics(rows, planned.context), len(rows))
    except BadData as error:
        raise EvaluationFailed(f"Rank {rank}, {error}") from None
    except Exception as error:
        return Undefined.from_error(error)
