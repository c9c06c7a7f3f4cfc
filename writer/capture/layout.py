"""Checks that each batch has the columns, types and classes of those before it."""

from __future__ import annotations

from collections.abc import Mapping

from writer.capture.batch import Batch
from writer.capture.buffers import Dense, arrays_in, count_values
from writer.capture.first_batch import warn_of_shapes
from writer.errors import InputError
from writer.format import choices, limits
from writer.format.column_types import (
    INTEGERS,
    NUMBERS,
    ColumnType,
    TypeConflict,
    fields_of,
    is_leaf,
    unify_column,
    unnest,
)
from writer.format.columns import (
    CLASS_SCORES,
    DRAW,
    OUTPUTS,
    TARGET,
    WEIGHT,
    head_of,
    join_name,
    leaf_of,
)
from writer.format.records import Layout
from writer.format.shards import MAX_DECODED_BYTES
from writer.format.tasks import DeclaredTask, resolve_tasks


def extend_layout(known: Layout | None, batch: Batch, task: DeclaredTask) -> Layout:
    """The layout of `known` and `batch` together. Raises `InputError`, naming the column."""
    if batch.nbytes > limits.MAX_BATCH_VALUES:
        _check_size(batch)
    index = _index_type(batch.index.type)
    columns = {name: piece.type for name, piece in batch.columns.items()}
    batch_values = {name: value.kind for name, value in batch.batch_values.items()}
    classes = _count_classes(batch, known.classes if known else {})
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
    _check_reserved(columns, batch_values, tasks)
    if known is not None and not choices.tasks_to_score(known.tasks).items() <= tasks.items():
        raise InputError(
            "The types of 'pred' and 'target' changed, and with them the task. Log integers or "
            "floats throughout, or pass task= to Writer."
        )
    for name in choices.varying_columns(classes):
        if tasks.get(head_of(name)) == "multilabel":
            raise InputError(
                f"Column {name!r} has rows of {classes[choices.fewest_of(name)]} and of "
                f"{classes[name]} labels. Give each sample a score for every label."
            )
    stored = choices.tasks_to_store(tasks, classes)
    layout = Layout(index, columns, batch_values, classes, stored, slicing)
    if excess := limits.layout_excess(layout):
        raise InputError(f"With this batch, the evaluation would have {excess}.")
    if known is None:
        _check_names([*columns, *batch_values])
        warn_of_shapes(batch, tasks)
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


def _check_names(names: list[str]) -> None:
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"Column {name!r} has a name that Parquet cannot store. Rename it.")
        if name.startswith("/") and name[1:] in (*OUTPUTS, TARGET):
            raise InputError(f"Column {name!r} is under a head with no name. Log it as {name[1:]}.")


def _index_type(logged: ColumnType) -> ColumnType:
    if isinstance(logged, dict):
        return {"struct": {key: _index_type(part) for key, part in fields_of(logged).items()}}
    return "int64" if logged in INTEGERS else logged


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


def _count_classes(batch: Batch, known: dict[str, int]) -> dict[str, int]:
    classes = dict(known)
    for name, piece in batch.columns.items():
        if name.endswith(CLASS_SCORES) and leaf_of(name) in CLASS_SCORES:
            whole = batch.tensor_parts.widths.get(name) if batch.tensor_parts else None
            fewest = choices.fewest_of(name)
            widths = {whole} if whole else piece.widths()
            if 0 in widths:
                raise InputError(f"Column {name!r} has no classes. Give one score a class.")
            is_list = not isinstance(piece, Dense) and unnest(piece.type)[1] == 1
            if widths and (fewest in classes or (is_list and name not in classes)):
                classes[name] = max(classes.get(name, 0), *widths)
                classes[fewest] = min(classes.get(fewest, classes[name]), *widths)
                continue
            for width in widths:
                if classes.setdefault(name, width) != width:
                    raise InputError(
                        f"Column {name!r} has {width} classes, but earlier rows had "
                        f"{classes[name]}. Its last dimension must be the classes, and not change. "
                        "Where samples have different numbers of choices, log every batch as a "
                        f"list of rows: list({leaf_of(name)})."
                    )
    return classes


def _check_reserved(
    columns: dict[str, ColumnType], batch_values: Mapping[str, str], tasks: Mapping[str, str]
) -> None:
    weights = [join_name(head, WEIGHT) for head in ("", *tasks)]
    for name, allowed, meaning in (
        *((name, NUMBERS, "one number a sample, its weight") for name in weights),
        (DRAW, INTEGERS, "one integer a row, which numbers the generations for an index"),
    ):
        if name in batch_values or (name in columns and not is_leaf(columns[name], allowed)):
            raise InputError(
                f"Column {name!r} is reserved for {meaning}. Rename it if you mean something else."
            )


def _list_columns(columns: dict[str, ColumnType], batch_values: Mapping[str, str]) -> str:
    marked = [f"{name} ({kind.title()})" for name, kind in batch_values.items()]
    return f"[{', '.join(sorted([*columns, *marked]))}]"
