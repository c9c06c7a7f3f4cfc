"""`--by COLUMN`: each metric for each value of a logged column, or each bin of a number."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.column_totals import paths_in
from aggregator.metrics.rows import Rows
from aggregator.planning.plan import Planned
from writer.errors import InputError
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.column_types import NUMBERS, is_leaf
from writer.format.columns import INDEX
from writer.format.messages import suggest
from writer.format.records import Layout

MAX_SLICES = 1000
_QUANTILE_BINS = 5

Slice = dict[str, Any]
RowGroups = list[tuple[Any, Array]]


def sliceable(layout: Layout) -> dict[str, str]:
    """Each column or dict key with one number or string a sample, and the column that holds it."""
    return {
        path: name
        for name, column_type in layout.columns.items()
        for path, leaf in paths_in(name, column_type)
        if is_leaf(leaf, NUMBERS | {"string"})
    }


def group_rows(rescorer: Rescorer, by: str, limit: int = MAX_SLICES) -> RowGroups:
    """Each value or bin, and its positions. `by` is `COLUMN`, or `COLUMN:edge,edge`."""
    columns = sliceable(rescorer.layout)
    columns |= {path: INDEX for path, _ in paths_in(INDEX, rescorer.layout.index) if path != INDEX}
    path, _, edges = (by, "", "") if by in columns or ":" not in by else by.rpartition(":")
    if path not in columns:
        raise InputError(
            f"Cannot slice by {path!r}.{suggest(path, columns)} The columns with one number or "
            f"string a sample are: {', '.join(columns) or 'none'}."
        )
    names = [] if columns[path] == INDEX else [columns[path]]  # the id is always read
    chunks = [Rows(chunk).arrow(path) for chunk in rescorer.read(names, rescorer.everything)]
    if not chunks:
        return []
    values = pa.concat_arrays(chunks)
    binned = edges or pa.types.is_floating(values.type)
    labels, codes = _bins(values, by, edges) if binned else _categories(values)
    if len(labels) > limit:
        hint = f" Bin it with --by {path}:10,100." if pa.types.is_integer(values.type) else ""
        raise InputError(f"{path!r} has {len(labels):,} values, and the limit is {limit:,}.{hint}")
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return [(label, group) for label, group in zip(labels, groups, strict=False) if len(group)]


def score_slices(rescorer: Rescorer, metrics: Sequence[Planned], groups: RowGroups) -> list[Slice]:
    return [
        {
            "value": value,
            "samples": rescorer.count_samples(positions),
            "metrics": (scores := rescorer.score(metrics, positions)).metrics,
            "notes": {key: note for key, note in scores.notes.items() if key in scores.metrics},
            "intervals": {},
        }
        for value, positions in groups
    ]


def add_intervals(one: Slice, bootstrap: Bootstrap, subset: Subset) -> None:
    one["intervals"], notes = bootstrap.of_values(subset)
    one["notes"] |= notes


def _categories(values: pa.Array) -> tuple[list[Any], Array]:
    encoded = values.dictionary_encode(null_encoding="encode")
    labels = encoded.dictionary.to_pylist()
    order = sorted(range(len(labels)), key=lambda at: (labels[at] is None, labels[at]))
    return [labels[at] for at in order], np.argsort(order)[arrays.to_numpy(encoded.indices)]


def _bins(values: pa.Array, by: str, written: str) -> tuple[list[Any], Array]:
    if pa.types.is_string(values.type):
        raise InputError(f"--by {by}: only a number can be binned.")
    numbers = arrays.to_numpy(values).astype(np.float64)
    finite, missing = numbers[np.isfinite(numbers)], np.isnan(numbers)
    # In the column's own precision, a logged 0.7 is 0.7 and not just under it.
    width = np.float32 if pa.types.is_float32(values.type) else np.float64
    if written:
        edges = _written_edges(by, written)
    elif len(distinct := np.unique(numbers[~missing])) <= 2 * _QUANTILE_BINS:
        shortest = [float(str(one)) for one in distinct.astype(width)]
        labels = [one if np.isfinite(one) else str(one) for one in shortest]
        return [*labels, None], np.searchsorted(distinct, numbers)  # NaN sorts last
    else:
        edges = _quantile_edges(finite)
    ends = ["-inf", *(repr(edge).removesuffix(".0") for edge in edges.tolist()), "inf"]
    labels = [f"[{low}, {high})" for low, high in pairwise(ends)]
    with np.errstate(over="ignore"):
        codes = np.searchsorted(edges.astype(width), numbers, "right")
    return [*labels, None], np.where(missing, len(labels), codes)


def _written_edges(by: str, written: str) -> Array:
    with suppress(ValueError):
        edges = np.unique([float(edge) for edge in written.split(",")])
        if np.isfinite(edges).all():
            return edges
    raise InputError(f"--by {by}: write the bins' edges as in age:18,65.")


def _quantile_edges(numbers: Array) -> Array:
    """Finds edges for equal bins, rounded but not so far that a bin gains or loses a number."""
    exact = np.quantile(numbers, np.linspace(0, 1, _QUANTILE_BINS + 1)[1:-1])
    wanted = np.searchsorted(exact, numbers, "right")
    for digits in range(6, 17):
        edges = np.array([float(f"{edge:.{digits}g}") for edge in exact])
        if (np.searchsorted(edges, numbers, "right") == wanted).all():
            return np.unique(edges)
    return np.unique(exact)
