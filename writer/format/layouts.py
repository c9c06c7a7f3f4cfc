"""Joins the layouts of several writers, or says how they disagree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from writer.errors import EvaluationFailed
from writer.format import column_types
from writer.format.columns import CLASS_SCORES, join_name, leaf_of
from writer.format.records import Layout

Value = TypeVar("Value")

_SAME_CODE = "Every rank must open its Writer with the same arguments and log the same columns."


def fewest_of(column: str) -> str:
    """The key in a layout's `classes` for the shortest row of scores that were logged as lists.

    Such rows may differ in length, as in multiple choice. The column's own key has the longest.
    """
    return join_name(column, "fewest")


def varying_columns(classes: Mapping[str, int]) -> list[str]:
    """The columns whose rows of scores differ in length."""
    return [name for name, most in classes.items() if classes.get(fewest_of(name), most) < most]


def require_same(
    what: str,
    by_writer: Mapping[str, Value],
    read: Callable[[Value], object],
    who: str = "Ranks",
    fix: str = _SAME_CODE,
) -> None:
    """Raises `EvaluationFailed`, naming two writers, unless `read` gives one value for all."""
    found = [(name, read(value)) for name, value in by_writer.items()]
    for name, value in found[1:]:
        if value != found[0][1]:
            raise EvaluationFailed(
                f"{who} disagree on {what}: {found[0][0]} has {found[0][1]} and {name} has "
                f"{value}. {fix}"
            )


def merge_layouts(
    layouts: Mapping[str, Layout], who: str = "Ranks", fix: str = _SAME_CODE
) -> Layout:
    """Returns the layout that holds each writer's rows. Raises `EvaluationFailed`."""
    if not layouts:
        return Layout("int64", {}, {}, {}, {})

    def same(what: str, among: Mapping[str, Layout], read: Callable[[Layout], object]) -> None:
        require_same(what, among, read, who, fix)

    same("the columns", layouts, lambda one: sorted(one.columns))
    same("the Mean and Sum columns", layouts, lambda one: one.batch_values)
    same("the type of the index", layouts, lambda one: one.index)
    same("the sliced columns", layouts, lambda one: one.slicing and one.slicing.axes)
    first_writer, first = next(iter(layouts.items()))
    columns = dict(first.columns)
    for writer, layout in layouts.items():
        for name, column_type in layout.columns.items():
            try:
                columns[name] = column_types.unify_column(name, columns[name], column_type)
            except column_types.TypeConflict as conflict:
                raise EvaluationFailed(
                    f"{who} disagree on the type of column {name!r}: {first_writer} and {writer} "
                    f"logged {conflict}. {fix}"
                ) from None
    # A writer that has seen only empty lists knows neither the classes nor the task.
    with_classes = {writer: one for writer, one in layouts.items() if one.classes}
    with_tasks = {writer: one for writer, one in layouts.items() if _knows_its_task(one)}
    classes, fixed = _merge_classes([one.classes for one in with_classes.values()])
    same("the number of classes", with_classes, lambda one: {n: one.classes.get(n) for n in fixed})
    same("the task", with_tasks, lambda one: one.tasks)
    tasks = next((one.tasks for one in with_tasks.values()), {})
    return Layout(first.index, columns, first.batch_values, classes, tasks, first.slicing)


def _merge_classes(counts: list[dict[str, int]]) -> tuple[dict[str, int], list[str]]:
    """Gives each column's most classes, and the columns in which some writer's rows cannot vary."""
    columns = dict.fromkeys(n for one in counts for n in one if leaf_of(n) in CLASS_SCORES)
    fixed = [name for name in columns if not all(fewest_of(name) in one for one in counts)]
    merged = {}
    for name in columns:
        merged[name] = max(one.get(name, 0) for one in counts)
        if name not in fixed:
            merged[fewest_of(name)] = min(one[fewest_of(name)] for one in counts)
    return merged, fixed


def _knows_its_task(layout: Layout) -> bool:
    return bool(layout.tasks) or not any(map(column_types.is_undecided, layout.columns.values()))
