"""Totals of the values that were logged for whole batches, with `Mean` or `Sum`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from aggregator.metrics.definition import Undefined, Value
from aggregator.shards.shard_file import Columns
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.columns import WEIGHT
from writer.format.records import BatchValueKind, Layout

_NOT_WEIGHTED = (
    "The column `weight` cannot be applied inside a batch's value. Log one value for each sample, "
    "or a weighted Mean whose weight= is the sum of the batch's weights."
)
_NO_LABELS = (
    "A loss is NaN if every label of its batch is ignored, and where a sampler pads, a rank's last "
    "sample has a batch of its own. Pass Mean(loss, weight=(labels != -100).sum())."
)
_PARTLY_REPEATED = (
    "batches are partly repeats, which cannot be taken out of a batch's value. Log one value for "
    "each sample, under a new value if you use resume=. Or, if a sampler pads, call "
    "indexed(loader) after any prepare() and without keep_batches or drop_last."
)


@dataclass(frozen=True)
class BatchValues:
    """For each logged batch: its rows, and each `Mean` or `Sum` as its value and its weight.

    `sample_weights` has the sum, the lowest and the highest of its samples' weights.
    """

    rows: Array
    values: Mapping[str, Array]
    sample_weights: Array | None = None

    @staticmethod
    def of(columns: Columns, rows: Array, layout: Layout) -> BatchValues:
        starts, sample_weights = np.cumsum(rows) - rows, None
        values = {
            name: np.column_stack(
                [arrays.to_numpy(one)[starts + rows - 1] for one in columns[name].flatten()]
            )
            for name in layout.batch_values
        }
        if values and WEIGHT in columns:
            weights = arrays.to_numpy(columns[WEIGHT]).astype(np.float64)
            ways = np.add, np.minimum, np.maximum
            sample_weights = np.column_stack([way.reduceat(weights, starts) for way in ways])
        return BatchValues(rows, values, sample_weights)

    @staticmethod
    def joined(parts: Sequence[BatchValues]) -> BatchValues:
        if not parts:
            return BatchValues(np.zeros(0, np.int64), {})
        weights = [one.sample_weights for one in parts if one.sample_weights is not None]
        return BatchValues(
            np.concatenate([one.rows for one in parts]),
            {name: np.concatenate([one.values[name] for one in parts]) for name in parts[0].values},
            np.concatenate(weights) if weights else None,
        )


def total_batch_values(
    layout: Layout, batches: BatchValues, dropped: Iterable[Array]
) -> dict[str, Value]:
    """Totals each `Mean` and `Sum` column. `dropped` gives the numbers of the repeated rows."""
    if not layout.batch_values:
        return {}
    ends, repeats = np.cumsum(batches.rows), np.zeros(len(batches.rows), np.int64)
    for rows in dropped:
        np.add.at(repeats, np.searchsorted(ends, rows, "right"), 1)
    return {
        f"{kind}:{name}": _total(kind, batches, name, repeats)
        for name, kind in layout.batch_values.items()
    }


def _total(kind: BatchValueKind, batches: BatchValues, name: str, repeats: Array) -> Value:
    """A batch that holds only repeats is left out."""
    (values, weights), is_kept = batches.values[name].T, repeats == 0
    if not (np.isfinite(weights) & (weights >= 0)).all():
        return Undefined("A batch's weight is negative, infinite or NaN.")
    if mixed := np.count_nonzero(~is_kept & (repeats < batches.rows)):
        return Undefined(f"{mixed:,} of {len(repeats):,} {_PARTLY_REPEATED}")
    if batches.sample_weights is not None and _ignores(batches.sample_weights, kind, weights):
        return Undefined(_NOT_WEIGHTED)
    weights = is_kept * (weights if kind == "mean" else 1.0)
    # A mean over no tokens is NaN, and rightly has no say.
    values, weights = values[weights > 0], weights[weights > 0]
    if not len(values):
        return Undefined("Every batch has weight 0.")
    if broken := np.count_nonzero(~np.isfinite(values)):
        found = f"NaN or infinite in {broken:,} of {len(repeats):,} batches."
        return Undefined(f"{found} {_NO_LABELS}" if kind == "mean" else found)
    total = math.fsum((values * weights).tolist())
    return total / math.fsum(weights.tolist()) if kind == "mean" else total


def _ignores(sample_weights: Array, kind: BatchValueKind, weights: Array) -> bool:
    """Tells whether weighing each sample could change the total of a batch value."""
    sums, extremes = sample_weights[:, 0], sample_weights[:, 1:]
    if kind == "sum":
        return bool((extremes != 1).any())
    return not (np.allclose(sums, weights, 1e-4, 0) or (extremes == extremes[0, 0]).all())
