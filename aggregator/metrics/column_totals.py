"""`mean:<column>` and its kind, which go over every number in any numeric column."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aggregator.metrics.definition import NO_DIRECTION, Context, SampleValues, Undefined
from aggregator.metrics.flags import Fact
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array, sum_by_row
from writer.format.column_types import FLOATS, NUMBERS, ColumnType, fields_of, is_leaf, unnest
from writer.format.columns import DRAW, Role, role_of
from writer.format.records import Layout

_SKIPPED = Fact("NaN and None are left out.")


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

    Beside a task, integers are taken for labels, except in `correct`.
    """
    averaged = {Role.SPARE: FLOATS | {"bool"} if layout.tasks else NUMBERS, Role.VERDICT: NUMBERS}
    return [
        f"mean:{name}"
        for name, column_type in layout.columns.items()
        if name and is_leaf(column_type, averaged.get(role_of(name), set()))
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


def _totals_without_nan(rows: Rows, context: Context) -> Statistics:
    values, counts = rows.flat(context.options["column"])
    known = ~np.isnan(values := values.astype(np.float64))
    skipped = (sum_by_row(~known, counts) > 0) | arrays.to_numpy(
        rows.arrow(context.options["column"]).is_null()
    )
    totals = sum_by_row(np.where(known, values, 0), counts)
    return {"total": totals, "count": sum_by_row(known, counts), _SKIPPED: skipped}


def _numbers(rows: Rows, context: Context) -> Statistics:
    values, counts = rows.flat(context.options["column"])
    numbers = arrays.lists_of(arrays.from_numpy(values.astype(np.float64)), counts)
    return {"numbers": numbers, HAS_NAN: _totals(rows, context)[HAS_NAN]}


def _count(samples: Samples, least: int) -> int:
    if (count := sum(samples.by_range(lambda some: len(some.items("numbers")[0])))) < least:
        raise Undefined(f"It needs {least} or more numbers, and there are {count}.")
    return count


def _median(samples: Samples, context: Context) -> float:
    _count(samples, 1)
    return float(np.median(samples.items("numbers")[0]))


def _std(samples: Samples, context: Context) -> float:
    def total(term: Callable[[Array], Array]) -> Any:
        return np.sum(list(samples.by_range(lambda some: term(some.items("numbers")[0]).sum())))

    count = _count(samples, 2)
    mean = total(lambda numbers: numbers) / count
    return float(np.sqrt(total(lambda numbers: np.square(numbers - mean)) / (count - 1)))


def _stderr(samples: Samples, context: Context) -> float:
    """Clusters by id, since an id's draws and the numbers of a list are not independent."""
    mean = samples.mean("total", per="count")

    def add_up(totals: Array, counts: Array) -> Array:
        return np.array([np.square(totals - mean * counts).sum(), np.count_nonzero(counts)])

    if DRAW in context.columns:
        draws = samples.groups_of(samples.index).sizes
        squares, ids = add_up(*(sum_by_row(samples[name], draws) for name in ("total", "count")))
    else:
        squares, ids = sum(
            samples.by_range(lambda some: add_up(some["total"], some["count"])), np.zeros(2)
        )
    return clustered_error(squares, ids, samples.total("count"))


def clustered_error(squares: float, ids: float, count: float) -> float:
    """The error of a mean of `count` numbers. `squares` adds up each id's squared residual."""
    if ids < 2:
        raise Undefined(f"It needs numbers from 2 or more ids, and has them from {ids:.0f}.")
    return math.sqrt(squares * ids / (ids - 1)) / count


COLUMN_METRICS = {
    metric.name: metric
    for metric in (
        mean_metric("mean", _totals, "total", summary="The mean of every number in the column"),
        Metric(
            "sum",
            _totals,
            lambda samples, context: samples.total("total"),
            per_sample=lambda samples, context: SampleValues(samples["total"]),
            summary="The sum of every number in the column",
        ),
        mean_metric(
            "nanmean",
            _totals_without_nan,
            "total",
            summary="The mean of the numbers that are not NaN or None",
        ),
        Metric("median", _numbers, _median, weighted=False, summary="The middle number"),
        Metric(
            "std",
            _numbers,
            _std,
            weighted=False,
            summary="The standard deviation, with n - 1",
            higher_is_better=NO_DIRECTION,
        ),
        Metric(
            "stderr",
            _totals,
            _stderr,
            weighted=False,
            summary="The standard error of a column's mean or of a metric, clustered by id",
            higher_is_better=NO_DIRECTION,
        ),
    )
}
