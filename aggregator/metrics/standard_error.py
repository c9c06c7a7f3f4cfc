"""`stderr:<metric>`, for a metric that is a mean over samples."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from aggregator.metrics.column_totals import clustered_error
from aggregator.metrics.definition import NO_DIRECTION, Context, Undefined
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import Samples
from writer.format.arrays import sum_by_row

_NOT_A_MEAN = "The metric is not a mean over samples. Use --ci for its interval."


def standard_error_of(metric: Metric) -> Metric:
    """Defines the metric's standard error, from the same statistics. Raises `Undefined`."""
    if metric.per_sample is None:
        raise Undefined(_NOT_A_MEAN)
    reduce = partial(_standard_error, metric)
    return replace(
        metric, reduce=reduce, reduce_parts=None, per_sample=None, higher_is_better=NO_DIRECTION
    )


def _standard_error(metric: Metric, samples: Samples, context: Context) -> float:
    from aggregator.metrics.classification.ignoring import ignored_among  # it loads the family

    metric.reduce(samples, context)  # a mean that is undefined has no error either
    own = metric.per_sample(samples, context) if metric.per_sample else None
    if own is None or own.counts is None:
        raise Undefined(_NOT_A_MEAN)
    counted = ~np.isnan(own.values)
    if (ignored := ignored_among(samples)) is not None:
        counted &= ~ignored
    weights = np.where(counted, own.counts, 0.0) * (1 if samples.weight is None else samples.weight)
    draws = samples.groups_of(samples.index).sizes
    totals = sum_by_row(np.where(weights > 0, own.values, 0) * weights, draws)
    counts = sum_by_row(weights, draws)
    squares = np.square(totals - totals.sum() / counts.sum() * counts).sum()
    return clustered_error(squares, int(np.count_nonzero(counts)), counts.sum())
