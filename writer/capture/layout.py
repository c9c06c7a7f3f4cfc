"""Checks that each batch has the columns, types and classes of those before it."""

from __future__ import annotations

from collections.abc import Mapping

from writer.capture.batch import Batch
from writer.capture.first_batch import check_shapes
from writer.errors import InputError
from writer.format import choices, limits
from writer.format.column_types import (
    ColumnType,
    TypeConflict,
    fields_of,
    unify_column,
)
from writer.format.records import Layout
from writer.format.rows.layout import build_layout, count_classes, index_type
from writer.format.rows.pieces import arrays_in, count_values
from writer.format.shards import MAX_DECODED_BYTES
from writer.format.tasks import DeclaredTask, resolve_tasks


def extend_layout(known: Layout | None, batch: Batch, task: DeclaredTask) -> Layout:
    """The layout of `known` and `batch` together. Raises `InputError`, naming the column."""
    if batch.nbytes > limits.MAX_BATCH_VALUES:
        _check_size(batch)
    index = index_type(batch.index.type)
    columns = {name: piece.type for name, piece in batch.columns.items()}
    batch_values = {name: value.kind for name, value in batch.batch_values.items()}
    widths = batch.tensor_parts.widths if batch.tensor_parts else {}
    classes = count_classes(batch.columns, known.classes if known else {}, widths)
    slicing = batch.tensor_parts.slicing if batch.tensor_parts else None
    if known is not None:
        if slicing != known.slicing:
            raise InputError("A DTensor's placement changed. Keep it the same in every batch.")
        same_names = columns.keys() == known.columns.keys() and batch_values == known.batch_values
        if same_names and (index, columns, classes) == (known.index, known.columns, known.classes):
            return known
        if not same_names:
            raise InputError(
                f"This batch has the columns {_list_columns(columns, batch_values)}, but earlier "
                f"ones had {_list_columns(known.columns, known.batch_values)}. Log the same "
                "columns every time, or use a second Writer with another name."
            )
        _unify("index", known.index, index)
        columns = {name: _unify(name, was, columns[name]) for name, was in known.columns.items()}
        if (columns, classes) == (known.columns, known.classes):
            return known
    tasks = resolve_tasks(columns, task)
    if known is not None and not choices.tasks_to_score(known.tasks).items() <= tasks.items():
        raise InputError(
            "The types of 'pred' and 'target' changed, and with them the task. Log integers or "
            "floats throughout, or pass task= to Writer."
        )
    layout = build_layout(index, columns, batch_values, classes, tasks, slicing)
    if known is None:
        check_shapes(batch, tasks)
    return layout


def _check_size(batch: Batch) -> None:
    for name, piece in batch.columns.items():
        if count_values(piece) > limits.MAX_BATCH_VALUES:
            raise InputError(
                f"Column {name!r} has over {limits.MAX_BATCH_VALUES:,} values in one batch. "
                "Log smaller batches."
            )
        if any(one.nbytes > limits.MAX_SAMPLE_BYTES * max(len(one), 1) for one in arrays_in(piece)):
            raise InputError(
                f"Column {name!r} has over {limits.MAX_SAMPLE_BYTES:,} bytes for one sample. "
                "Log less of it, or split it over several columns."
            )
    if batch.nbytes > MAX_DECODED_BYTES - (1 << 24):
        raise InputError(f"This batch has {batch.nbytes:,} bytes. Log batches of under 16 GiB.")


def _unify(name: str, before: ColumnType, now: ColumnType) -> ColumnType:
    try:
        if name == "index" and len(fields_of(before)) != len(fields_of(now)):
            raise TypeConflict("ids with different numbers of parts")
        return unify_column(name, before, now)
    except TypeConflict as conflict:
        raise InputError(
            f"Column {name!r} changed its type or number of dimensions: it has held {conflict}. "
            "Keep both the same in every batch (.squeeze() drops a batch of one's dimension)."
        ) from None


def _list_columns(columns: dict[str, ColumnType], batch_values: Mapping[str, str]) -> str:
    marked = [f"{name} ({kind.title()})" for name, kind in batch_values.items()]
    return f"[{', '.join(sorted([*columns, *marked]))}]"
