"""Writes one evaluation's predictions to a file, in the format that its name asks for."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.files.export import coco, nuscenes
from aggregator.files.export.npy import write_npy
from aggregator.files.export.tabular import FORMATS
from aggregator.metrics.definition import Context
from aggregator.metrics.tasks import profile_of
from aggregator.planning.plan import Setup
from aggregator.planning.requests import options_in
from aggregator.spilling.memory import Memory
from writer.errors import InputError
from writer.format.arrays import Array, to_numpy
from writer.format.column_arrays import ArrayColumn
from writer.format.columns import INDEX, PRED, split_name
from writer.format.messages import some_of
from writer.format.result import Result, open_predictions
from writer.storage.folder import Folder

ENDINGS = (*FORMATS, ".npy", ".json")
_COPIES_OF_A_TABLE = 4
_HOLDS_ALL = "--order-by and a .json file hold their columns whole."

# A `.json` file is the benchmark's own submission, written from `index`, `pred` and `target`.
SUBMISSIONS: dict[str, Callable[[pa.Table, BinaryIO, Context], str | None]] = {
    "coco": coco.write,
    "nuscenes": nuscenes.write,
}


def export(
    result: Result,
    output: str,
    columns: Sequence[str],
    order_by: str | None,
    setup: Setup,
    memory: Memory,
    rows: pq.ParquetFile | None = None,
) -> str:
    """Writes `output`, which appears whole or not at all, and returns a line for the user.

    Its name has one of the `ENDINGS`. `rows` stand in for the result's merged predictions.
    """
    suffix = os.path.splitext(output)[1].lower()
    predictions = rows or open_predictions(result, timeout=0)
    logged = predictions.schema_arrow.names
    for name in [*(columns if suffix != ".npy" else ()), *filter(None, [order_by])]:
        if name not in logged:
            raise InputError(f"There is no column {name!r}. There are {some_of(logged, shown=50)}.")
    wanted = _choose_columns(suffix, columns, logged)
    target = Folder.at(output)
    order = _order(_read_whole(predictions, [order_by], memory)) if order_by else None
    if suffix == ".npy":
        column = ArrayColumn(predictions, wanted[0], result.folder)
        with target.parent.replace(target.name) as stream:
            write_npy(column, stream, order)
        return f"Wrote {column.rows:,} rows to {output}."
    with target.parent.replace(target.name) as stream:
        if suffix in FORMATS and order is None:
            remark = FORMATS[suffix](_by_row_group(predictions, wanted), stream)
        else:
            table = _read_whole(predictions, wanted, memory)
            table = table if order is None else table.take(order)
            if suffix in FORMATS:
                remark = FORMATS[suffix](table.to_reader(), stream)
            else:
                remark = _write_submission(result, table, stream, setup)
    count = predictions.metadata.num_rows
    return f"Wrote {count:,} rows to {output}.{f' {remark}' if remark else ''}"


def _by_row_group(predictions: pq.ParquetFile, names: list[str]) -> pa.RecordBatchReader:
    numbers = range(predictions.num_row_groups)
    tables = (predictions.read_row_group(number, names).select(names) for number in numbers)
    schema = pa.schema(map(predictions.schema_arrow.field, names))
    batches = (batch for table in tables for batch in table.to_batches())
    return pa.RecordBatchReader.from_batches(schema, batches)


def _read_whole(predictions: pq.ParquetFile, names: list[str], memory: Memory) -> pa.Table:
    groups = map(predictions.metadata.row_group, range(predictions.num_row_groups))
    parts = (group.column(at) for group in groups for at in range(group.num_columns))
    starts = tuple(f"{name}." for name in names)
    nbytes = sum(
        part.total_uncompressed_size
        for part in parts
        if f"{part.path_in_schema}.".startswith(starts)
    )
    memory.require_room(_COPIES_OF_A_TABLE * nbytes, _HOLDS_ALL)
    return predictions.read(columns=list(dict.fromkeys(names))).select(names)


def _order(table: pa.Table) -> Array:
    import pyarrow.compute as pc

    (column,) = table.column_names
    try:  # stable, so ties stay in index order
        order = pc.sort_indices(table, [(column, "ascending")])
    except pa.ArrowException:
        raise InputError(f"Cannot order by {column!r}: it must hold numbers or text.") from None
    return to_numpy(order)


def _choose_columns(suffix: str, named: Sequence[str], logged: Sequence[str]) -> list[str]:
    if suffix not in (".txt", ".npy", ".json"):
        return list(dict.fromkeys([INDEX, *(named or logged)]))
    wanted = list(named) or (["pred"] if "pred" in logged else [])
    if len(wanted) != 1:
        raise InputError(f"A {suffix} file takes one --column, of {some_of(logged, shown=50)}.")
    if suffix != ".json":
        return wanted
    target = f"{wanted[0].removesuffix('pred')}target"  # torchvision keeps the image id there
    return [INDEX, *wanted, *([target] if target in logged else [])]


def _write_submission(
    result: Result, table: pa.Table, stream: BinaryIO, setup: Setup
) -> str | None:
    head, column = split_name(table.column_names[1])
    task = result.tasks.get(head, "")
    if (submission := profile_of(task).submission) is None or column != PRED:
        raise InputError(
            "A .json file is a COCO results file or a nuScenes submission, so it takes the `pred` "
            "column of a detection or detection3d task. For any other, use .jsonl."
        )
    # An option declared in a metric's name, such as the box format, holds here too.
    same_task = (one for one in result.recipes.values() if one and one.task == task)
    options = {**options_in(same_task), **setup.options}
    context = dataclasses.replace(setup.context(task, head, {}), options=options)
    return SUBMISSIONS[submission](
        table.rename_columns([INDEX, "pred", "target"][: table.num_columns]), stream, context
    )
