"""Reads every shard, sends its rows to their ranges of ids, and drops each range's repeats."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Statistics, concatenate_statistics
from aggregator.pipeline.batch_totals import Batches
from aggregator.pipeline.dedup import select
from aggregator.pipeline.draws import refuse_unnumbered, unnumbered
from aggregator.pipeline.kept_rows import Counts, SomeIds, counts_of, first_ids_of
from aggregator.pipeline.spilled.boundaries import choose_boundaries, comparable
from aggregator.pipeline.spilled.rows import (
    REPEATS,
    ROW,
    SpilledRange,
    SpilledRows,
    SpilledStatistics,
)
from aggregator.pipeline.spilled.sizing import COPIES_IN_A_TASK, Tasks
from aggregator.pipeline.spilled.tables import Table, divided, joined, taken
from aggregator.pipeline.summarise import bookkeeping_columns, join_bookkeeping, summarise_shard
from aggregator.planning.plan import Planned
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.workspace import Piece, columns_of
from writer.format.arrays import Array, to_numpy
from writer.format.columns import DRAW, INDEX


@dataclass(frozen=True)
class _Read:
    """What is known of some shards once their rows have been put aside."""

    batches: Batches
    first_ids: list[Any]
    unnumbered: SomeIds
    rows_by_range: Array
    statistics: Sequence[SpilledStatistics | Undefined]


def sort_rows(plan: Sequence[Planned], tasks: Tasks) -> tuple[SpilledRows, Batches]:
    """Puts aside the ids and the statistics of built-in metrics. Raises `EvaluationFailed`."""
    try:
        return _sort(plan, tasks)
    except BaseException:
        tasks.workspace.close()
        raise


def _sort(plan: Sequence[Planned], tasks: Tasks) -> tuple[SpilledRows, Batches]:
    evaluation, boundaries = tasks.evaluation, choose_boundaries(tasks)
    count, groups = len(boundaries) + 1, tasks.shard_groups(tasks.held_bytes)
    work = partial(_read_shards, evaluation, plan, boundaries)
    scattered = tasks.scatter("Reading shards", work, groups, count)
    read = [one for one, _ in scattered]
    by_range = [one for one in columns_of([pieces for _, pieces in scattered], count) if one]
    del scattered
    refuse_unnumbered(SomeIds.joined(one.unnumbered for one in read))
    _require_even_ranges(np.sum([one.rows_by_range for one in read], axis=0), tasks)

    keys = list(dict.fromkeys(planned.statistics_key for planned in plan))
    statistics = [_agreed([one.statistics[at] for one in read]) for at in range(len(keys))]
    names: list[Hashable] = [ROW, *bookkeeping_columns(evaluation.layout)]
    for one in statistics:
        names += [] if isinstance(one, Undefined) else one.stored
    order = partial(_drop_repeats, evaluation, names)
    found = tasks.scatter("Dropping repeats", order, by_range, len(names) + 1)
    ranges = [
        SpilledRange(counts, dict(zip([*names, REPEATS], pieces, strict=True)))
        for counts, pieces in found
    ]
    first_ids = [each for one in read for each in one.first_ids][:3]
    rows = SpilledRows(tasks, ranges, first_ids, dict(zip(keys, statistics, strict=True)))
    return rows, Batches.joined([one.batches for one in read])


def _read_shards(
    evaluation: Evaluation, plan: Sequence[Planned], boundaries: pa.Array, group: range
) -> tuple[_Read, list[Table | None]]:
    layout, starts = evaluation.layout, evaluation.shard_starts
    summaries = [summarise_shard(evaluation.shards[at], layout, plan) for at in group]
    bookkeeping = {
        name: join_bookkeeping([one.bookkeeping[name] for one in summaries])
        for name in bookkeeping_columns(layout)
    }
    row_type = np.int32 if starts[-1] < 2**31 else np.int64
    table: dict[Hashable, Any] = {
        ROW: np.arange(*starts[[group.start, group.stop]], dtype=row_type)
    }
    table.update(bookkeeping.items())
    described: list[SpilledStatistics | Undefined] = []
    for number in range(len(summaries[0].statistics)):
        try:
            statistics: Statistics = concatenate_statistics(
                [one.statistics[number] for one in summaries]
            )
        except Undefined as why:
            described.append(Undefined.from_error(why))
            continue
        described.append(one := SpilledStatistics.of(number, statistics))
        table |= {(number, name): _unpacked(statistics[name]) for _, name in one.stored}
    batches = Batches.joined([one.batches for one in summaries])
    del summaries
    parts = divided(table, *comparable(bookkeeping[INDEX], boundaries))
    sizes = np.array([len(part[ROW]) if part else 0 for part in parts])
    ids = first_ids_of(bookkeeping[INDEX])
    return _Read(batches, ids, unnumbered(bookkeeping), sizes, described), parts


def _unpacked(values: Any) -> Any:
    """Puts a flag in NumPy, like the zeros that stand in where no row has it."""
    is_packed = isinstance(values, pa.Array) and pa.types.is_boolean(values.type)
    return to_numpy(values) if is_packed else values


def _agreed(parts: Sequence[SpilledStatistics | Undefined]) -> SpilledStatistics | Undefined:
    found = [one for one in parts if not isinstance(one, Undefined)]
    if len(found) < len(parts):
        return next(one for one in parts if isinstance(one, Undefined))
    return SpilledStatistics.joined(found)


def _require_even_ranges(rows: Array, tasks: Tasks) -> None:
    """One id's rows cannot be parted, so a wrong index can put most of them in one range."""
    planned = tasks.evaluation.rows / tasks.count_for(tasks.held_bytes)
    if not tasks.execution.cluster and rows.max() > 2 * planned:
        tasks.execution.memory.require_room(
            COPIES_IN_A_TASK * tasks.held_bytes * rows.max() / rows.sum(),
            f"{rows.max():,} rows have one id or a few, and must be compared at once. Check that "
            "the index identifies a sample.",
        )


def _drop_repeats(
    evaluation: Evaluation, names: Sequence[Hashable], pieces: Sequence[Piece]
) -> tuple[Counts, list[Any]]:
    tables: list[Mapping[Hashable, Any]] = [piece.load() for piece in pieces]

    def column(name: Hashable) -> Any:
        # A flag that is set nowhere in a task's shards was left out.
        parts = [one[name] if name in one else np.zeros(len(one[ROW]), bool) for one in tables]
        return join_bookkeeping(parts) if isinstance(name, str) else joined(parts)

    held = {name: column(name) for name in (ROW, INDEX, DRAW) if name in names}
    selection, rows = select(evaluation, held[INDEX], held.get(DRAW), held[ROW]), held[ROW]
    kept, dropped, repeats = selection.kept.astype(np.intp), selection.dropped, None
    if len(dropped):
        draws = to_numpy(held[DRAW])[dropped] if DRAW in held else None
        repeats = rows[dropped].astype(np.int64), rows[selection.originals].astype(np.int64), draws
    ordered = [taken(held.pop(name) if name in held else column(name), kept) for name in names]
    return counts_of(selection), [*ordered, repeats]
