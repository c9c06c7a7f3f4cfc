"""Reads every shard, sends its rows to their ranges of ids, and drops each range's repeats."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Statistics, concatenate_statistics, joined
from aggregator.pipeline.batch_totals import BatchValues
from aggregator.pipeline.dedup import Selection, order_codes, select
from aggregator.pipeline.draws import refuse_unnumbered, unnumbered
from aggregator.pipeline.kept_rows import Counts, IdRange, KeptRows, SomeIds, StoredStatistics
from aggregator.pipeline.summarise import (
    Ready,
    ShardSummary,
    bookkeeping_columns,
    built_ins_of,
    find_ready,
    join_bookkeeping,
    summarise_shard,
    users_statistics,
)
from aggregator.pipeline.tables import Table, divided, taken
from aggregator.pipeline.tasks import COPIES_IN_A_TASK, Tasks
from aggregator.planning.plan import Planned
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import ShardFile
from aggregator.spilling.workspace import Held, Piece, columns_of
from writer.format import column_types
from writer.format.arrays import Array, ids_at, take_rows, to_numpy
from writer.format.columns import DRAW, INDEX
from writer.format.records import Layout

_ROW = ("row",)  # each row's number in the whole evaluation. No column has such a name.
_SAMPLE_PER_RANGE = 400  # which makes a range's size right to about 5%


@dataclass(frozen=True)
class _Read:
    """What is known of some shards once their rows have gone to their ranges."""

    batches: BatchValues
    first_ids: list[Any]
    unnumbered: SomeIds
    rows_by_range: list[int]
    statistics: Sequence[StoredStatistics | Undefined]


def sort_rows(plan: Sequence[Planned], tasks: Tasks, ready: Ready) -> tuple[KeptRows, BatchValues]:
    """Sorts the ids and a plan's statistics into ranges. Raises `EvaluationFailed`.

    The plan may have users' metrics only if the tasks are in memory.
    """
    evaluation, built_ins = tasks.evaluation, built_ins_of(plan)
    boundaries = _choose_boundaries(tasks)
    shards = list(zip(evaluation.shards, find_ready(evaluation, built_ins, ready), strict=True))
    groups = [
        (int(evaluation.shard_starts[group.start]), shards[group.start : group.stop])
        for group in tasks.shard_groups(tasks.held_bytes)
    ]
    work = partial(_read_shards, evaluation.layout, built_ins, boundaries, tasks.in_memory)
    count = len(boundaries) + 1
    scattered = tasks.scatter("Reading shards", work, groups, count)
    read = [one for one, _ in scattered]
    # An evaluation with no rows has one empty range.
    by_range = list(filter(None, columns_of([pieces for _, pieces in scattered], count))) or [[]]
    del scattered
    refuse_unnumbered(SomeIds.joined(one.unnumbered for one in read))
    _require_even_ranges(np.sum([one.rows_by_range for one in read], axis=0), tasks)

    keys = dict.fromkeys(planned.statistics_key for planned in built_ins)
    by_key = zip(keys, zip(*(one.statistics for one in read), strict=True), strict=False)
    statistics = {key: _agreed(parts) for key, parts in by_key}
    names: list[Hashable] = [*bookkeeping_columns(evaluation.layout)]
    for one in statistics.values():
        names += [] if isinstance(one, Undefined) else one.columns
    order = partial(_drop_repeats, evaluation, names, tasks.in_memory)
    ranges = []
    for counts, pieces in tasks.scatter("Dropping repeats", order, by_range, 1 + len(names)):
        selected, *columns = filter(None, pieces)
        by_name = dict(zip(names, columns, strict=True))
        ranges.append(IdRange(counts, tasks.in_memory, by_name, selected))
    first_ids = [each for one in read for each in one.first_ids][:3]
    rows = KeptRows(tasks, ranges, first_ids, statistics)
    users = {one.statistics_key: one for one in plan if one.metric.is_users and not one.pooling}
    for planned in users.values() if read else ():
        rows = _with_users_statistics(rows, planned)
    return rows, BatchValues.joined([one.batches for one in read])


def _choose_boundaries(tasks: Tasks) -> pa.Array:
    """Returns the first id of each range but the first, from a random sample of the ids."""
    evaluation, count = tasks.evaluation, tasks.count_for(tasks.held_bytes)
    if count == 1:
        return _no_values(evaluation.layout, INDEX)
    sizes = np.ceil(tasks.shares() * count * _SAMPLE_PER_RANGE).astype(int)
    work, groups = partial(_sample_ids, evaluation, sizes), tasks.shard_groups(tasks.held_bytes)
    ids = pa.concat_arrays(list(tasks.map("Sampling ids", work, groups)))
    codes = order_codes(ids)
    chosen = np.argsort(codes)[np.arange(1, count) * len(ids) // count]
    return take_rows(ids, chosen[np.unique(codes[chosen], return_index=True)[1]])


def _sample_ids(evaluation: Evaluation, sizes: Array, group: range) -> pa.Array:
    parts = []
    for at in group:
        ids = evaluation.shards[at].read(evaluation.layout, [INDEX])[0][INDEX]
        parts.append(taken(ids, np.random.default_rng(at).integers(len(ids), size=sizes[at])))
    return pa.concat_arrays(parts)


def _no_values(layout: Layout, name: str) -> pa.Array:
    return pa.nulls(0, column_types.to_arrow({INDEX: layout.index, **layout.columns}[name]))


def _read_shards(
    layout: Layout,
    plan: Sequence[Planned],
    boundaries: pa.Array,
    in_memory: bool,
    group: tuple[int, Sequence[tuple[ShardFile, ShardSummary | None]]],
) -> tuple[_Read, list[Table | None]]:
    """Summarises consecutive shards that begin at a row number, and divides their rows."""
    first_row, shards = group
    summaries = [ready or summarise_shard(shard, layout, plan) for shard, ready in shards]
    bookkeeping = {
        name: join_bookkeeping([one.bookkeeping[name] for one in summaries])
        for name in bookkeeping_columns(layout)
    }
    ids, table = bookkeeping[INDEX], dict[Hashable, Any](bookkeeping.items())
    if not in_memory:  # there, a row's number is its position
        stop = first_row + len(ids)
        table[_ROW] = np.arange(first_row, stop, dtype=np.int32 if stop < 2**31 else np.int64)
    described: list[StoredStatistics | Undefined] = []
    for number in range(len(summaries[0].statistics)):
        try:
            statistics = concatenate_statistics([one.statistics[number] for one in summaries])
        except Undefined as why:
            described.append(Undefined.from_error(why))
            continue
        unset = frozenset(name for name, values in statistics.items() if _is_unset(values))
        described.append(stored := _describe(number, statistics, unset))
        table |= {(number, name): _unpacked(statistics[name]) for _, name in stored.columns}
    batches = BatchValues.joined([one.batches for one in summaries])
    del summaries
    parts = divided(table, *_comparable(ids, boundaries)) if len(boundaries) else [table]
    sizes = [len(part[INDEX]) if part else 0 for part in parts]
    first_ids = ids_at(ids, np.arange(min(3, len(ids))))
    return _Read(batches, first_ids, unnumbered(bookkeeping), sizes, described), [*parts]


def _comparable(ids: pa.Array, boundaries: pa.Array) -> tuple[Array, Array]:
    """Gives ids and boundaries as integers that are ordered as they are."""
    if pa.types.is_integer(ids.type):
        return to_numpy(ids), to_numpy(boundaries)
    codes = order_codes(join_bookkeeping([ids, boundaries]))
    return codes[: len(ids)], codes[len(ids) :]


def _describe(number: int, statistics: Statistics, unset: frozenset[str]) -> StoredStatistics:
    shapes = {name: getattr(values, "shape", ())[1:] for name, values in statistics.items()}
    return StoredStatistics(number, shapes, unset, sum(one.nbytes for one in statistics.values()))


def _is_unset(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype == bool and values.ndim == 1 and not values.any()
    return bool(pa.types.is_boolean(values.type) and values.false_count == len(values))


def _unpacked(values: Any) -> Any:
    """Puts a flag in NumPy, like the zeros that stand in where no row has it."""
    is_packed = isinstance(values, pa.Array) and pa.types.is_boolean(values.type)
    return to_numpy(values) if is_packed else values


def _agreed(parts: Sequence[StoredStatistics | Undefined]) -> StoredStatistics | Undefined:
    found = [one for one in parts if not isinstance(one, Undefined)]
    if len(found) < len(parts):
        return next(one for one in parts if isinstance(one, Undefined))
    if any(one.shapes != found[0].shapes for one in found):
        return Undefined("Shards gave statistics of different names or shapes.")
    unset = frozenset.intersection(*(one.unset for one in found))
    return replace(found[0], unset=unset, nbytes=sum(one.nbytes for one in found))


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
    evaluation: Evaluation, names: Sequence[Hashable], in_memory: bool, pieces: Sequence[Piece]
) -> tuple[Counts, list[Any]]:
    """Selects one range's rows, and gives what an `IdRange` holds."""
    tables: list[dict[Hashable, Any]] = [piece.load() for piece in pieces]
    sizes = [len(one[INDEX]) for one in tables]

    def parts_of(name: Hashable) -> list[Any]:
        # A flag that is set nowhere in a task's shards was left out.
        pairs = zip(tables, sizes, strict=True)
        parts = [one.pop(name) if name in one else np.zeros(size, bool) for one, size in pairs]
        if isinstance(name, str):
            return [join_bookkeeping(parts or [_no_values(evaluation.layout, name)])]
        return parts

    columns: Mapping[Hashable, list[Any]] = {name: parts_of(name) for name in names}
    (index,), (draw,) = columns[INDEX], columns.get(DRAW, [None])
    numbers = None if in_memory else joined(parts_of(_ROW))
    found = select(evaluation, index, draw, numbers)
    counts = Counts(found.samples, len(found.kept), len(found.dropped))
    draws = None if draw is None else to_numpy(draw)[found.dropped]
    if numbers is None:
        return counts, [(found, draws), *columns.values()]
    kept = found.kept.astype(np.intp)
    dropped, originals = (numbers[one].astype(np.int64) for one in (found.dropped, found.originals))
    selection = Selection(numbers.take(kept), dropped, originals, found.samples)
    return counts, [(selection, draws), *([taken(joined(one), kept)] for one in columns.values())]


def _with_users_statistics(rows: KeptRows, planned: Planned) -> KeptRows:
    found, whole = (
        users_statistics(rows.tasks.evaluation, planned, rows.tasks.execution),
        rows.whole,
    )
    if isinstance(found, Undefined):
        return replace(rows, statistics={**rows.statistics, planned.statistics_key: found})
    stored = _describe(len(rows.statistics), found, frozenset())
    columns = dict(whole.columns)
    columns.update(((stored.number, name), Held([values])) for name, values in found.items())
    statistics = {**rows.statistics, planned.statistics_key: stored}
    return replace(rows, ranges=[replace(whole, columns=columns)], statistics=statistics)
