"""Checks that each batch has the columns, types and classes of those before it.

The first batch's shapes are checked too, so that a slip shows before the whole evaluation has run.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from writer.capture.batch import Batch
from writer.errors import InputError
from writer.format import arrays, limits
from writer.format.column_types import (
    FLOATS,
    ColumnType,
    TypeConflict,
    fields_of,
    is_leaf,
    unify_column,
    unnest,
)
from writer.format.columns import CLASS_SCORES, OUTPUTS, PRED, TARGET, join_name
from writer.format.records import Layout
from writer.format.rows.layout import build_layout, count_classes, index_type
from writer.format.rows.pieces import Dense, Piece, arrays_in, count_values, widths_of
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
    if known is not None and not known.tasks.items() <= tasks.items():
        raise InputError(
            "The types of 'pred' and 'target' changed, and with them the task. Log integers or "
            "floats throughout, or pass task= to Writer."
        )
    layout = build_layout(index, columns, batch_values, classes, tasks, slicing)
    if known is None:
        _check_first_batch(batch, tasks)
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


def _check_first_batch(batch: Batch, tasks: Mapping[str, str]) -> None:
    # Later batches need no check: had this one been transposed and not square, it was refused.
    for name, fix in batch.maybe_transposed.items():
        raise InputError(
            f"Column {name!r} is a list of {batch.rows} by {batch.rows}, so its entries may be "
            "samples or positions. If a DataLoader's default collate made it, they are positions: "
            f"pass {fix}. If they are samples, pass tuple(values)."
        )
    for message in (*_misshapen(batch, tasks), *_not_labels(batch, tasks)):
        warnings.warn(message, stacklevel=4)


def _misshapen(batch: Batch, tasks: Mapping[str, str]) -> Iterator[str]:
    """Finds the outputs that the built-in metrics will refuse. A user's own metric may not."""
    for head, task in tasks.items():
        target = batch.columns.get(join_name(head, TARGET))
        if task not in ("multilabel", "tokens", "regression") or batch.tensor_parts:
            continue
        for leaf in ("pred",) if task == "regression" else OUTPUTS:
            output = batch.columns.get(name := join_name(head, leaf))
            if not (isinstance(output, Dense) and isinstance(target, Dense)):
                continue
            has_classes = task == "tokens" and leaf in CLASS_SCORES
            shape = output.shape[:-1] if has_classes else output.shape
            if _without_last_ones(shape) != _without_last_ones(target.shape):
                needs = "[B, T, C] for a target of [B, T]" if has_classes else "the target's shape"
                yield (
                    f"Column {name!r} is {list(output.shape)} and its target is "
                    f"{list(target.shape)}, so the built-in {task} metrics will fail the "
                    f"evaluation. They need {needs}."
                )


def _not_labels(batch: Batch, tasks: Mapping[str, str]) -> Iterator[str]:
    """Finds the rows of several values that classification cannot read as one-hot."""
    fails = "so the built-in classification metrics will fail the evaluation"
    for head, task in tasks.items():
        if task != "classification" or batch.tensor_parts:
            continue
        outputs = (join_name(head, leaf) for leaf in CLASS_SCORES)
        scores = next((batch.columns[name] for name in outputs if name in batch.columns), None)
        classes = max({2, *widths_of(scores)}) if scores else None
        for leaf in (PRED, TARGET):
            piece = batch.columns.get(name := join_name(head, leaf))
            if piece is None or (width := max(widths_of(piece), default=1)) == 1:
                continue
            # Beside listed scores, a one-hot row may be padded to a length that is yet to come.
            if classes and (width < classes or (width > classes and isinstance(scores, Dense))):
                yield (
                    f"Column {name!r} has {width} values a sample, but the scores are for "
                    f"{classes} classes, {fails}. Give one label a sample, or a one-hot row with "
                    "a value for each class."
                )
            elif leaf == PRED and _holds_scores(piece):
                yield (
                    f"Column {name!r} has {width} floats a sample. They are not one-hot, "
                    f"{fails}. If they are scores, name the column `logits` or `probs`."
                )


def _holds_scores(piece: Piece) -> bool:
    """Whether it has floats other than 0 and 1. Those on a device are not read."""
    if not is_leaf(unnest(piece.type)[0], FLOATS):
        return False
    if not all(array.is_filled for array in arrays_in(piece)):
        return False
    return not np.isin(arrays.to_numpy(arrays.flatten(piece.to_arrow())[0]), (0, 1)).all()


def _without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_last_ones(shape[:-1]) if shape[-1:] == (1,) else shape
