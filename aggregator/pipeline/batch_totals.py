"""Totals of the values that were logged for whole batches, with `Mean` or `Sum`."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Outcome, Undefined
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.records import BatchValueKind

_NOT_WEIGHTED = (
    "The column `weight` cannot be applied inside a batch's value, so this is not weighted by it. "
    "Log one value for each sample, or a Mean whose weight= is the sum of the batch's weights."
)


def total_batch_value(
    kind: BatchValueKind,
    column: pa.Array,
    batch_rows: Array,
    dropped: Array,
    sample_weights: pa.Array | None,
) -> Outcome | Undefined:
    """Totals one `Mean` or `Sum` column.

    A batch counts for the share of its rows that were kept, which is exact for all or none.
    """
    ends = np.cumsum(batch_rows)
    values, weights = (arrays.to_numpy(field)[ends - 1] for field in column.flatten())
    repeats = np.bincount(np.searchsorted(ends, dropped, "right"), minlength=len(ends))
    shares = (batch_rows - repeats) / batch_rows
    if not (np.isfinite(weights) & (weights >= 0)).all():
        return Undefined("A batch's weight is negative, infinite or NaN.")
    is_unweighted = sample_weights is not None and _ignores(
        arrays.to_numpy(sample_weights), kind, weights, batch_rows
    )
    weights = shares * weights if kind == "mean" else shares
    # A mean over no tokens is NaN, and rightly has no say.
    values, weights = values[weights > 0], weights[weights > 0]
    if not len(values):
        return Undefined("Every batch has weight 0.")
    if broken := np.count_nonzero(~np.isfinite(values)):
        return Undefined(f"NaN or infinite in {broken:,} of {len(ends):,} batches.")
    total = math.fsum((values * weights).tolist())
    notes = [_NOT_WEIGHTED] * is_unweighted
    if mixed := np.count_nonzero((shares > 0) & (shares < 1)):
        notes.append(
            f"Approximate: {mixed:,} of {len(ends):,} batches held a repeated sample, which cannot "
            "be taken out of a batch's value. Log one value for each sample to make it exact."
        )
    note = " ".join(notes) or None
    return Outcome(total / math.fsum(weights.tolist()) if kind == "mean" else total, note=note)


def _ignores(
    sample_weights: Array, kind: BatchValueKind, weights: Array, batch_rows: Array
) -> bool:
    """Tells whether weighing each sample could change the total of a batch value."""
    if kind == "sum":
        return bool((sample_weights != 1).any())
    accounted_for = np.allclose(arrays.sum_by_row(sample_weights, batch_rows), weights, 1e-4, 0)
    return not (accounted_for or (sample_weights == sample_weights[0]).all())
