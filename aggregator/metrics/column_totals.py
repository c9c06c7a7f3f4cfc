"""`mean:<column>` and `sum:<column>`, over every number in any numeric column."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aggregator.metrics.definition import Context, Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.format import arrays
from writer.format.arrays import sum_by_row
from writer.format.column_types import FLOATS, NUMBERS, ColumnType, fields_of, is_leaf, unnest
from writer.format.columns import Role, role_of
from writer.format.records import Layout


def numeric_columns(layout: Layout) -> dict[str, str]:
    """Each numeric column or key of a per-sample dict, and the logged column that holds it."""
    return {
        path: name
        for name, column_type in layout.columns.items()
        for path, leaf in paths_in(name, column_type)
        if is_leaf(unnest(leaf)[0], NUMBERS)
    }


def usual_totals(layout: Layout) -> list[str]:
    """Names the means that are reported by default: those of the spare one-number columns.

    Beside a task, integers are taken for labels.
    """
    averaged = FLOATS | {"bool"} if layout.tasks else NUMBERS
    return [
        f"mean:{name}"
        for name, column_type in layout.columns.items()
        if name and is_leaf(column_type, averaged) and role_of(name) in (Role.SPARE, Role.VERDICT)
    ]


def paths_in(path: str, column_type: ColumnType) -> Iterator[tuple[str, ColumnType]]:
    yield path, column_type
    for key, field_type in fields_of(column_type).items():
        yield from paths_in(f"{path}/{key}", field_type)


def _totals(rows: Rows, context: Context) -> Statistics:
    name = context.options["column"]
    values, counts = rows.flat(name)
    totals = sum_by_row(values.astype(np.float64), counts)
    missing = arrays.to_numpy(rows.arrow(name).is_null())
    return {"total": totals, "count": counts, HAS_NAN: np.isnan(totals) | missing}


COLUMN_METRICS = {
    "mean": Metric(
        "mean",
        _totals,
        lambda samples, context: samples.mean("total", per="count"),
        summary="The mean of every number in the column",
    ),
    "sum": Metric(
        "sum",
        _totals,
        lambda samples, context: samples.total("total"),
        summary="The sum of every number in the column",
    ),
}
