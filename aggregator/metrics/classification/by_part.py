"""The quick forms that `per=` uses: each computes a metric for every part at once.

Each returns NaN for a part where the metric is undefined, and None for data that it leaves to the
metric's own `reduce`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aggregator.metrics.classification.class_counts import ClassCounts, is_class, number_names
from aggregator.metrics.classification.labelled import class_count, has_named_classes
from aggregator.metrics.definition import Context
from aggregator.metrics.groups import Keys, stable_order
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array

Fraction = Callable[[ClassCounts], tuple[Array, Array]]


class _Runs(NamedTuple):
    """The runs of equal scores in each part, ascending: their parts, positives and negatives."""

    parts: Keys
    positives: Array
    negatives: Array

    def up_to(self, counts: Array) -> Array:
        """Adds up each run's count with those below it in its part."""
        in_part = self.parts.sums(counts)
        return np.asarray(np.cumsum(counts) - (np.cumsum(in_part) - in_part).take(self.parts.codes))


def _counts(samples: Samples, context: Context) -> tuple[Keys, ClassCounts] | None:
    """Counts each class that occurs in each part, and says which part each count is of."""
    if context.task != "classification" or (parts := samples.parts) is None:
        return None

    def count() -> tuple[Keys, ClassCounts]:
        if has_named_classes(context):
            labels, target, pred = number_names(samples)
        else:
            labels, places = _numbered(np.concatenate([samples["target"], samples["pred"]]))
            target, pred = places.reshape(2, -1)
        cells, places = _numbered((parts.codes * len(labels) + np.stack([target, pred])).ravel())
        (actual, predicted), weight = places.reshape(2, -1), samples.weight
        hits = np.bincount(actual, (target == pred) * (1 if weight is None else weight), len(cells))
        totals = (np.bincount(side, weight, len(cells)) for side in (actual, predicted))
        owners, classes = np.divmod(cells, len(labels))
        return Keys(owners, parts.count), ClassCounts(labels[classes], hits, *totals)

    return samples.shared(_counts, count)


def _numbered(values: Array) -> tuple[Array, Array]:
    """Equals `np.unique` with `return_inverse`, and spares its sort for small numbers."""
    if values.min() < 0 or values.max() > 2 * len(values):
        return np.unique(values, return_inverse=True)
    occurs = np.bincount(values) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1).take(values)


def summed_ratio(fraction: Fraction, samples: Samples, context: Context) -> Array | None:
    if (found := _counts(samples, context)) is None:
        return None
    numerator, denominator = map(found[0].sums, fraction(found[1]))
    return np.asarray(numerator / denominator)


def mean_ratio(fraction: Fraction, samples: Samples, context: Context) -> Array | None:
    """Averages a ratio over the classes for which it is defined."""
    if (found := _counts(samples, context)) is None:
        return None
    parts, (numerator, denominator) = found[0], fraction(found[1])
    defined = (denominator > 0) & is_class(found[1].labels)
    return np.asarray(
        parts.sums(np.where(defined, numerator / denominator, 0)) / parts.sums(defined)
    )


def binary_ratio(fraction: Fraction, samples: Samples, context: Context) -> Array | None:
    if has_named_classes(context) or (found := _counts(samples, context)) is None:
        return None
    parts, counts = found
    if not np.isin(counts.labels, (0, 1)).all():
        return None
    numerator, denominator = (parts.sums(one * counts.labels) for one in fraction(counts))
    return np.asarray(numerator / denominator)


def _runs(samples: Samples, context: Context) -> _Runs | None:
    parts, is_binary = samples.parts, context.task == "classification" and class_count(context) == 2
    if parts is None or not is_binary or context.choices_vary or samples.weight is not None:
        return None

    def find() -> _Runs:
        by_score = np.argsort(samples["score"])
        order = by_score.take(stable_order(parts.codes.take(by_score), parts.count))
        codes, scores = parts.codes.take(order), samples["score"].take(order)
        is_new = (codes[1:] != codes[:-1]) | (scores[1:] != scores[:-1])
        starts = np.flatnonzero(np.append(True, is_new))
        positives = np.add.reduceat(samples["target"].take(order), starts, dtype=np.int64)
        negatives = np.diff(starts, append=len(order)) - positives
        return _Runs(Keys(codes.take(starts), parts.count), positives, negatives)

    return samples.shared(_runs, find)


def auroc(samples: Samples, context: Context) -> Array | None:
    if (runs := _runs(samples, context)) is None:
        return None
    parts, positives, negatives = runs
    beaten = parts.sums(positives * (runs.up_to(negatives) - negatives / 2))
    return np.asarray(beaten / (parts.sums(positives) * parts.sums(negatives)))


def average_precision(samples: Samples, context: Context) -> Array | None:
    if (runs := _runs(samples, context)) is None:
        return None
    parts, positives, negatives = runs
    found, called = (
        parts.sums(counts).take(parts.codes) - runs.up_to(counts) + counts
        for counts in (positives, positives + negatives)
    )
    return np.asarray(parts.sums(positives * found / called) / parts.sums(positives))


def calibration_error(samples: Samples, bins: Array, gaps: Array) -> Array:
    """Takes each sample's bin, and its weighted gap between confidence and outcome."""
    assert samples.parts is not None
    width = int(bins.max()) + 1
    cells, places = _numbered(samples.parts.codes * width + bins)
    errors = Keys(cells // width, samples.parts.count).sums(np.abs(np.bincount(places, gaps)))
    return np.asarray(errors / samples.parts.sums(samples.weight))
