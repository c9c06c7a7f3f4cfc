"""Reads a shard, and keeps only its ids and its small per-sample statistics."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData, Stopped, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import (
    Statistics,
    check_statistics,
    concatenate_statistics,
    no_statistics,
)
from aggregator.parallel import TaskLost, map_in_threads
from aggregator.pipeline.batch_totals import BatchValues
from aggregator.planning.plan import Planned
from aggregator.settings import Execution
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns, ShardFile
from aggregator.shards.take import read_rows_at
from aggregator.spilling.memory import TooLarge
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.columns import DRAW, INDEX, Role, role_of
from writer.format.records import Layout, Shard

# A reduction holds a statistic by shard, joined and in order, and then works on it.
COPIES_OF_STATISTICS = 5
NEEDS_EVERY_ROW = "It cannot be computed by ranges, so it holds every row at once."
_LEAST_ROWS_PER_COPY = 1 << 16  # fewer are not worth a thread
_MOST_TEXT_BYTES = 2**31 - 2  # in one of Arrow's ordinary arrays

# A shard's name, checksum, bytes and rows, and the method that it was summarised by.
SummaryKey = tuple[str, str, int, int, str]


@dataclass(frozen=True)
class ShardSummary:
    """One shard's ids, and its statistics for each `statistics_key` in the plan's order."""

    bookkeeping: Columns
    batches: BatchValues
    statistics: Sequence[Statistics | Undefined]

    @property
    def nbytes(self) -> int:
        groups = [self.bookkeeping, *(s for s in self.statistics if not isinstance(s, Undefined))]
        return sum(values.nbytes for group in groups for values in group.values())


# Summaries that were made as the shards landed.
Ready = Mapping[SummaryKey, ShardSummary]


def summarise_shard(shard: ShardFile, layout: Layout, plan: Sequence[Planned]) -> ShardSummary:
    kept = bookkeeping_columns(layout)
    wanted = {*kept, *layout.batch_values, *(name for planned in plan for name in planned.columns)}
    columns, batch_rows = shard.read(layout, sorted(wanted))
    rows_by_head = {planned.context.head: Rows(columns, planned.context.head) for planned in plan}
    statistics: dict[Hashable, Statistics | Undefined] = {}
    for planned in plan:
        if planned.statistics_key not in statistics:
            rows = rows_by_head[planned.context.head]
            statistics[planned.statistics_key] = _compute(planned, rows, shard.rank)
    bookkeeping = {name: columns[name] for name in kept}
    batches = BatchValues.of(columns, batch_rows, layout)
    return ShardSummary(bookkeeping, batches, list(statistics.values()))


def method_of(layout: Layout, plan: Sequence[Planned]) -> str:
    """Identifies all that a shard's summary depends on, beside the shard."""
    return repr((layout, [(planned.key, planned.recipe()) for planned in plan]))


def summary_key(shard: Shard, method: str) -> SummaryKey:
    return shard.file, shard.crc32, shard.bytes, shard.rows, method


def find_ready(
    evaluation: Evaluation, plan: Sequence[Planned], ready: Ready
) -> list[ShardSummary | None]:
    """Finds each shard's summary, if it has been made already and for this plan."""
    method = method_of(evaluation.layout, plan) if ready else ""
    return [ready.get(summary_key(shard.listed, method)) for shard in evaluation.shards]


def built_ins_of(plan: Sequence[Planned]) -> list[Planned]:
    """Returns the built-in metrics whose statistics come from each shard alone."""
    return [planned for planned in plan if not (planned.metric.is_users or planned.pooling)]


def users_statistics(
    evaluation: Evaluation, planned: Planned, execution: Execution
) -> Statistics | Undefined:
    """Computes a user's statistics in a pass of their own, which ends at the first failure."""
    if planned.metric.statistics is no_statistics:
        return {}
    layout, shards, found = evaluation.layout, evaluation.shards, list[Statistics]()

    def read(shard: ShardFile) -> tuple[Rows, int]:
        columns, _ = shard.read(layout, sorted({INDEX, *planned.columns}))
        return Rows(columns, planned.context.head), shard.rank

    if execution.user_engine:
        computed = execution.user_engine(lambda shard: _compute(planned, *read(shard)), shards)
    else:
        computed = (_compute(planned, *rows) for rows in map_in_threads(read, shards))
    nbytes = 0
    try:
        for statistics in computed:
            if isinstance(statistics, Undefined):
                return statistics
            found.append(statistics)
            nbytes += sum(values.nbytes for values in statistics.values())
            execution.memory.require_room(nbytes * COPIES_OF_STATISTICS, NEEDS_EVERY_ROW)
            execution.on_progress(f"Computing {planned.key}", len(found), len(shards))
        return concatenate_statistics(found)
    except TaskLost as lost:
        return Stopped(f"{lost}.")
    except (TooLarge, Undefined) as error:
        return Undefined.from_error(error)


def read_again(
    evaluation: Evaluation, planned: Planned, rows: Array, rows_per_chunk: int
) -> Iterator[Rows]:
    """Reads a metric's columns at some row numbers, for a second pass."""
    for chunk in read_rows_at(evaluation, rows, [INDEX, *planned.columns], rows_per_chunk):
        yield Rows(chunk, planned.context.head)


def as_weights(column: pa.Array) -> Array:
    return arrays.to_numpy(column).astype(np.float64)


def bookkeeping_columns(layout: Layout) -> list[str]:
    reserved = [n for n in layout.columns if n == DRAW or role_of(n) is Role.WEIGHT]
    return [INDEX, *reserved]


def join_bookkeeping(parts: list[pa.Array]) -> pa.Array:
    """Joins ids, draws or weights, however much text they come to."""
    if len(parts) == 1:
        return parts[0]
    if pa.types.is_integer(parts[0].type) and not any(part.null_count for part in parts):
        # NumPy asks for huge pages, so it faults far less often than Arrow.
        return arrays.from_numpy(_join_in_threads([arrays.to_numpy(part) for part in parts]))
    is_long = any(part.type != parts[0].type for part in parts)  # some have been joined before
    if is_long or sum(part.nbytes for part in parts) > _MOST_TEXT_BYTES:
        parts = [part.cast(_with_long_offsets(part.type)) for part in parts]
    return arrays.single(pa.chunked_array(parts))


def _join_in_threads(parts: list[Array]) -> Array:
    if (rows := sum(map(len, parts))) < _LEAST_ROWS_PER_COPY * len(parts):
        return np.concatenate(parts)
    whole = np.empty(rows, np.result_type(*{part.dtype for part in parts}))
    places = np.split(whole, np.cumsum([len(part) for part in parts[:-1]]))
    list(map_in_threads(lambda pair: np.copyto(*pair), zip(places, parts, strict=True)))
    return whole


def _with_long_offsets(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_long_offsets(field.type)) for field in kind])
    return pa.large_string() if pa.types.is_string(kind) else kind


def _compute(planned: Planned, rows: Rows, rank: int) -> Statistics | Undefined:
    try:
        with np.errstate(all="ignore"):  # NaN is found and reported by id, not by a warning
            return check_statistics(planned.metric.statistics(rows, planned.context), len(rows))
    except BadData as error:
        raise EvaluationFailed(f"Rank {rank}, {error}") from None
    except Exception as error:
        return Undefined.from_error(error)
