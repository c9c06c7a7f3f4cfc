"""The quick forms that `per=` uses: each computes a metric for every part at once.

Each returns NaN for a part where the metric is undefined, and None for data that it leaves to the
metric's own `reduce`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from aggregator.metrics.classification.class_counts import ClassCounts, is_class, number_names
from aggregator.metrics.classification.labelled import class_count, has_named_classes
from aggregator.metrics.definition import Context, Outcome, PartValues, Undefined
from aggregator.metrics.groups import Keys, stable_order
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array, lengths_of

# Gives a number or an `Outcome`. For `PartCounts`, that is a number for each part, or None.
Formula = Callable[[ClassCounts, Samples, Context], Any]


@dataclass(frozen=True)
class PartCounts(ClassCounts):
    """The counts of each class that occurs in each part. A total has a number for each part."""

    parts: Keys
    is_defined: Array

    def total(self, values: Array) -> Array:
        return self.parts.sums(values)

    def mean(self, values: Array, where: Array) -> Array:
        return np.asarray(self.total(np.where(where, values, 0)) / self.total(where))

    def for_each_class(self, total: Array) -> Array:
        return total.take(self.parts.codes)

    def labels_where(self, flags: Array) -> list[Any]:
        """Lists those of the first part that has any."""
        codes, flags = self.parts.codes, flags & self.for_each_class(self.is_defined)
        return super().labels_where(flags & (codes == codes[flags.argmax()]))

    def require(self, holds: Array, otherwise: str) -> None:
        self.is_defined[~holds] = False


class _Runs(NamedTuple):
    """The runs of equal scores in each part, ascending: their parts, positives and negatives."""

    parts: Keys
    positives: Array
    negatives: Array

    def up_to(self, counts: Array) -> Array:
        """Adds up each run's count with those below it in its part."""
        in_part = self.parts.sums(counts)
        return np.asarray(np.cumsum(counts) - (np.cumsum(in_part) - in_part).take(self.parts.codes))


def of_counts(formula: Formula, samples: Samples, context: Context) -> PartValues | None:
    """Applies a metric's own formula to the class counts of all the parts."""
    if context.task == "multilabel" or not (
        counts := samples.shared(_counts, lambda: _counts(samples, context))
    ):
        return None
    counts = replace(counts, is_defined=counts.is_defined.copy())
    try:
        found = formula(counts, samples, context)
    except Undefined:  # of the parts together, which says nothing of each
        return None
    values, note = (found.value, found.note) if isinstance(found, Outcome) else (found, None)
    return None if values is None else PartValues(np.where(counts.is_defined, values, np.nan), note)


def _counts(samples: Samples, context: Context) -> PartCounts | None:
    assert samples.parts is not None
    codes, count, weight = samples.parts.codes, samples.parts.count, samples.weight
    if has_named_classes(context):
        labels, target, pred = number_names(samples)
    else:
        (target, weight), (pred, _) = samples.items("target"), samples.items("pred")
        if not len(target):
            return None
        labels, places = _numbered(np.concatenate([target, pred]))
        target, pred = places.reshape(2, -1)
    if context.task == "tokens":
        codes = codes.repeat(lengths_of(samples["target"]))
    cells, places = _numbered((codes * len(labels) + np.stack([target, pred])).ravel())
    sides = places.reshape(2, -1)
    hits = np.bincount(sides[0], (target == pred) * (1 if weight is None else weight), len(cells))
    actual, predicted = (np.bincount(side, weight, len(cells)).astype(float) for side in sides)
    owners, classes = np.divmod(cells, len(labels))
    parts, answered = Keys(owners, count), is_class(labels)[classes]
    return PartCounts(
        labels[classes],
        hits,
        actual,
        predicted * answered,
        parts,
        is_defined=parts.sums(actual) > 0,
        unanswered=parts.sums(predicted * ~answered),
    )


def _numbered(values: Array) -> tuple[Array, Array]:
    """Equals `np.unique` with `return_inverse`, and spares its sort for small numbers."""
    if values.min() < 0 or values.max() > 2 * len(values):
        return np.unique(values, return_inverse=True)
    occurs = np.bincount(values) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1).take(values)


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
