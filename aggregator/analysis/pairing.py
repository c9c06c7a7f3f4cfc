"""Pairs the rows of two evaluations by index, and finds those whose logged values differ."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from aggregator.analysis.rescore import Rescorer
from aggregator.pipeline.dedup import order_codes
from writer.format.arrays import Array
from writer.format.columns import IGNORED_LABEL, describes_data, head_of
from writer.format.equality import IsPadding, differing


def pair_up(first: Rescorer, second: Rescorer) -> tuple[Array, Array]:
    """The positions of the shared rows in each."""
    keys = [
        pa.StructArray.from_arrays([*one.keys.values()], [*one.keys]) for one in (first, second)
    ]
    alike = first.layout.index == second.layout.index and first.keys.keys() == second.keys.keys()
    if not (alike and len(keys[0]) and len(keys[1])):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    codes = order_codes(pa.concat_arrays([keys[0], keys[1].cast(keys[0].type)]))
    _, in_a, in_b = np.intersect1d(codes[: len(keys[0])], codes[len(keys[0]) :], True, True)
    return in_a, in_b


def differences(
    first: Rescorer,
    second: Rescorer,
    names: Sequence[str],
    in_a: Array,
    in_b: Array,
    tolerance: float,
) -> dict[str, Array]:
    rows = min(first.rows_per_chunk, second.rows_per_chunk)
    found: dict[str, list[Array]] = {name: [] for name in names}
    for left, right in zip(
        first.read(names, in_a, rows), second.read(names, in_b, rows), strict=True
    ):
        for name in names:
            found[name].append(
                differing(left[name], right[name], tolerance, _padding_rule(first, name))
            )
    return {name: np.concatenate([np.zeros(0, bool), *parts]) for name, parts in found.items()}


def _padding_rule(rescorer: Rescorer, name: str) -> IsPadding:
    """Returns the test for padding, which is only what no metric counts."""
    if rescorer.layout.tasks.get(head_of(name)) == "tokens" and not describes_data(name):
        return lambda excess: True  # the targets say which positions count
    return lambda excess: bool((excess == IGNORED_LABEL).all())


def any_of(by_column: dict[str, Array], rows: int) -> Array:
    return np.asarray(np.any([np.zeros(rows, bool), *by_column.values()], axis=0))


def have_same_samples(first: Rescorer, second: Rescorer) -> bool:
    """Tells whether two evaluations have the same ids, draws, targets and weights."""
    ours, theirs = (sorted(filter(describes_data, one.layout.columns)) for one in (first, second))
    in_a, in_b = pair_up(first, second)
    return (
        ours == theirs
        and len(in_a) == len(first.kept) == len(second.kept)
        and not any_of(differences(first, second, ours, in_a, in_b, 0), len(in_a)).any()
    )
