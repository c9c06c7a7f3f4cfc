"""Checks that an evaluation's segments agree with each other, and joins their layouts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aggregator.shards.segment import Segment
from writer.errors import EvaluationFailed
from writer.format import choices, column_types
from writer.format.columns import CLASS_SCORES, leaf_of
from writer.format.records import Layout, Start

_SAME_CODE = "Every rank must open its Writer with the same arguments and log the same columns."


def require_same(
    what: str, records: Sequence[Start | Segment], read: Callable[[Any], object]
) -> None:
    """Raises `EvaluationFailed`, naming two ranks, unless `read` gives one value for all."""
    for record in records[1:]:
        if read(record) != read(records[0]):
            raise EvaluationFailed(
                f"Ranks disagree on {what}: rank {records[0].rank} has {read(records[0])} and "
                f"rank {record.rank} has {read(record)}. {_SAME_CODE}"
            )


def merge_layouts(segments: Sequence[Segment]) -> Layout:
    """Returns the layout that holds every segment's rows. Raises `EvaluationFailed`."""
    layouts = {segment.rank: segment.layout for segment in segments if segment.layout}
    if not layouts:
        return Layout("int64", {}, {}, {}, {})
    logged = [segment for segment in segments if segment.layout]
    require_same("the columns", logged, lambda one: sorted(one.layout.columns))
    require_same("the Mean and Sum columns", logged, lambda one: one.layout.batch_values)
    require_same("the type of the index", logged, lambda one: one.layout.index)
    require_same(
        "the sliced columns", logged, lambda one: one.layout.slicing and one.layout.slicing.axes
    )
    first = layouts[logged[0].rank]
    columns = dict(first.columns)
    for rank, layout in layouts.items():
        for name, column_type in layout.columns.items():
            try:
                columns[name] = column_types.unify_column(name, columns[name], column_type)
            except column_types.TypeConflict as conflict:
                raise EvaluationFailed(
                    f"Ranks disagree on the type of column {name!r}: rank {logged[0].rank} and "
                    f"rank {rank} logged {conflict}. {_SAME_CODE}"
                ) from None
    # A rank that has seen only empty lists knows neither the classes nor the task.
    with_tasks = [segment for segment in logged if _knows_its_task(layouts[segment.rank])]
    classes = _merge_classes([one for one in logged if layouts[one.rank].classes], layouts)
    require_same("the task", with_tasks, lambda one: choices.tasks_to_score(one.layout.tasks))
    tasks = choices.tasks_to_score(layouts[with_tasks[0].rank].tasks) if with_tasks else {}
    return Layout(first.index, columns, first.batch_values, classes, tasks, first.slicing)


def _merge_classes(segments: Sequence[Segment], layouts: Mapping[int, Layout]) -> dict[str, int]:
    """Gives each column's classes: the most of any rank, where every rank lets its rows vary."""
    counts = [layouts[segment.rank].classes for segment in segments]
    columns = dict.fromkeys(n for one in counts for n in one if leaf_of(n) in CLASS_SCORES)
    fixed = [name for name in columns if not all(choices.fewest_of(name) in one for one in counts)]
    require_same(
        "the number of classes", segments, lambda one: {n: one.layout.classes.get(n) for n in fixed}
    )
    merged = {}
    for name in columns:
        merged[name] = max(one.get(name, 0) for one in counts)
        if name not in fixed:
            merged[choices.fewest_of(name)] = min(one[choices.fewest_of(name)] for one in counts)
    return merged


def _knows_its_task(layout: Layout) -> bool:
    return bool(layout.tasks) or not any(map(column_types.is_undecided, layout.columns.values()))
