"""Makes the layout of some rows, and refuses one that the aggregator could not score."""

from __future__ import annotations

from collections.abc import Mapping

from writer.errors import InputError
from writer.format import limits
from writer.format.column_types import (
    INTEGERS,
    NUMBERS,
    ColumnType,
    fields_of,
    is_leaf,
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
from writer.format.layouts import fewest_of, varying_columns
from writer.format.records import BatchValueKind, Layout, Slicing
from writer.format.rows.pieces import Dense, Piece, widths_of


def build_layout(
    index: ColumnType,
    columns: dict[str, ColumnType],
    batch_values: dict[str, BatchValueKind],
    classes: dict[str, int],
    tasks: Mapping[str, str],
    slicing: Slicing | None = None,
) -> Layout:
    """Checks a layout's parts, and joins them. Raises `InputError`, naming the column."""
    _check_reserved(columns, batch_values, tasks)
    for name in varying_columns(classes):
        if tasks.get(head_of(name)) == "multilabel":
            raise InputError(
                f"Column {name!r} has rows of {classes[fewest_of(name)]} and of "
                f"{classes[name]} labels. Give each sample a score for every label."
            )
    layout = Layout(index, columns, batch_values, classes, dict(tasks), slicing)
    if excess := limits.layout_excess(layout):
        raise InputError(f"With this batch, the evaluation would have {excess}.")
    _check_names([*columns, *batch_values])
    return layout


def _check_names(names: list[str]) -> None:
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"Column {name!r} has a name that Parquet cannot store. Rename it.")
        if name.startswith("/") and name[1:] in (*OUTPUTS, TARGET):
            raise InputError(f"Column {name!r} is under a head with no name. Log it as {name[1:]}.")


def index_type(logged: ColumnType) -> ColumnType:
    if isinstance(logged, dict):
        return {"struct": {key: index_type(part) for key, part in fields_of(logged).items()}}
    return "int64" if logged in INTEGERS else logged


def count_classes(
    columns: Mapping[str, Piece], known: dict[str, int], whole_widths: Mapping[str, int]
) -> dict[str, int]:
    """Adds these rows to a layout's `classes`. `whole_widths` are those of sliced tensors."""
    classes = dict(known)
    for name, piece in columns.items():
        if name.endswith(CLASS_SCORES) and leaf_of(name) in CLASS_SCORES:
            whole = whole_widths.get(name)
            fewest = fewest_of(name)
            widths = {whole} if whole else widths_of(piece)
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
