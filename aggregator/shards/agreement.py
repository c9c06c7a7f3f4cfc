"""Checks that an evaluation's segments agree with each other, and joins their layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aggregator.shards.segment import Segment
from writer.errors import EvaluationFailed
from writer.format import column_types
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
    with_classes = [segment for segment in logged if layouts[segment.rank].classes]
    with_tasks = [segment for segment in logged if _knows_its_task(layouts[segment.rank])]
    require_same("the number of classes", with_classes, lambda one: one.layout.classes)
    require_same("the task", with_tasks, lambda one: one.layout.tasks)
    classes = layouts[with_classes[0].rank].classes if with_classes else {}
    tasks = layouts[with_tasks[0].rank].tasks if with_tasks else {}
    return Layout(first.index, columns, first.batch_values, classes, tasks, first.slicing)


def _knows_its_task(layout: Layout) -> bool:
    return bool(layout.tasks) or not any(map(column_types.is_undecided, layout.columns.values()))
