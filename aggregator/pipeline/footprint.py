"""Estimates the memory that an evaluation needs, from its markers and one of its shards."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import no_statistics
from aggregator.metrics.tasks import profile_of
from aggregator.parallel import THREADS
from aggregator.pipeline.summarise import (
    COPIES_OF_STATISTICS,
    built_ins_of,
    summarise_shard,
)
from aggregator.planning.plan import Planned
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.take import WINDOW_BYTES
from writer.format.columns import DRAW

# Sorting ids takes their copies, and several numbers for each row.
_COPIES_OF_IDS, _DEDUP_BYTES_PER_ROW = 3, 16
_GROUPING_BYTES_PER_ROW = 192
# What a reduction that holds every row, or one resample, takes beside its statistics.
WORKING_BYTES_PER_ROW = 160
COPIES_OF_A_SHARD = 8
_COPIES_OF_A_WINDOW = 4
# Bounds for any built-in: a byte widens to eight, and chrF keeps the most for a short row.
_MOST_WIDENING, _MOST_BYTES_PER_ROW = 8, 256


@dataclass(frozen=True)
class Footprint:
    """The bytes of all rows' ids, draws and weights, and of each `statistics_key`'s statistics."""

    evaluation: Evaluation
    bookkeeping: float
    statistics: Mapping[Hashable, float]

    @staticmethod
    def of(evaluation: Evaluation, plan: Sequence[Planned], enough: int) -> Footprint:
        """Reads a shard, unless the markers show that under `enough` bytes will do."""
        plan, rows, logged = built_ins_of(plan), evaluation.rows, logged_bytes(evaluation)
        keys = dict.fromkeys(planned.statistics_key for planned in plan)
        most = logged * _MOST_WIDENING + rows * _MOST_BYTES_PER_ROW
        bound = Footprint(evaluation, logged, dict.fromkeys(keys, most))
        if not rows or bound.in_memory(plan) <= enough:
            return bound
        shard = max(evaluation.shards, key=lambda one: one.memory_bytes)
        summary = summarise_shard(shard, evaluation.layout, plan)
        by_rows = rows / shard.listed.rows
        scale = max(by_rows, logged / max(1, shard.memory_bytes))
        return Footprint(
            evaluation,
            by_rows * sum(column.nbytes for column in summary.bookkeeping.values()),
            {
                key: scale * sum(values.nbytes for values in found.values())
                for key, found in zip(keys, summary.statistics, strict=True)
                if not isinstance(found, Undefined)
            },
        )

    def in_memory(self, plan: Sequence[Planned]) -> float:
        """The bytes that these metrics need with every row held at once."""
        rows, keys = self.evaluation.rows, {planned.statistics_key for planned in plan}
        statistics = sum(self.statistics.get(key, 0) for key in keys)
        per_row = _DEDUP_BYTES_PER_ROW + grouping_bytes_per_row(self.evaluation, plan)
        # A function is given the logged columns whole.
        is_given_all = any(one.metric.statistics is no_statistics for one in plan)
        return (
            _COPIES_OF_IDS * self.bookkeeping
            + COPIES_OF_STATISTICS * statistics
            + per_row * rows
            + is_given_all * _COPIES_OF_IDS * logged_bytes(self.evaluation)
        )

    @property
    def for_reading(self) -> int:
        """The bytes that reading and merging the shards takes beside that, in memory."""
        sizes = sorted(shard.memory_bytes for shard in self.evaluation.shards)
        window = min(sum(sizes), WINDOW_BYTES)
        return max(COPIES_OF_A_SHARD * sum(sizes[-THREADS:]), _COPIES_OF_A_WINDOW * window)


def grouping_bytes_per_row(evaluation: Evaluation, plan: Sequence[Planned]) -> int:
    """What it takes to group the rows: by a column, by query, or by id where there are draws."""
    is_grouped = DRAW in evaluation.layout.columns or any(
        one.pooling or one.per or profile_of(one.context.task).groups_by_query for one in plan
    )
    return _GROUPING_BYTES_PER_ROW * is_grouped


def logged_bytes(evaluation: Evaluation) -> int:
    return sum(shard.memory_bytes for shard in evaluation.shards)
