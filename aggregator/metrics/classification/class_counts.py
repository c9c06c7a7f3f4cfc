"""Counts of hits and misses for each class, from predicted and true labels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from aggregator.metrics.classification.labelled import class_count, read_items
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format.arrays import Array

# Up to here, labels with no scores are taken to count from 0, so that a gap shows as a class.
_MAX_COUNTED_LABEL = 1 << 16
_MAX_DENSE_CELLS = 1 << 22


@dataclass(frozen=True)
class ClassCounts:
    """Weighted counts, one for each of `labels`."""

    labels: Array
    hits: Array
    actual: Array
    predicted: Array


@dataclass(frozen=True)
class Confusion(ClassCounts):
    """The class counts, and the confusion matrix's non-zero cells.

    `rows` and `columns` are positions in `labels`.
    """

    rows: Array
    columns: Array
    cells: Array


def predicted_labels(rows: Rows, context: Context) -> Statistics:
    items, threshold = read_items(rows, context), context.options["threshold"]
    if threshold != 0.5 and (
        items.pred is not None or not (items.yes_or_no or context.classes == 2)
    ):
        raise Undefined("A threshold needs binary or multilabel scores, and no `pred` column.")
    if items.pred is not None:
        labels = {"target": items.listed(items.target), "pred": items.listed(items.pred)}
        if "top_classes" in context.columns:  # `writer.top_k` marks NaN logits with -1
            return {**labels, HAS_NAN: items.any_in_row(items.pred < 0)}
        return labels
    if items.yes_or_no:
        pred = items.given_scores > (_logit(threshold) if items.are_logits else threshold)
    elif threshold == 0.5:
        pred = items.best
    else:
        pred = items.probability_of(np.ones_like(items.target)) > threshold
    return {
        "target": items.listed(items.target),
        "pred": items.listed(pred.astype(items.target.dtype)),
        HAS_NAN: items.any_in_row(items.has_nan),
    }


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def class_counts(samples: Samples, context: Context) -> ClassCounts:
    if context.task == "multilabel":
        return samples.shared(class_counts, lambda: _count_multilabel(samples))
    return confusion_of(samples, context)


def confusion_of(samples: Samples, context: Context) -> Confusion:
    def count() -> Confusion:
        counted = samples.for_counting()
        (target, weight), (pred, _) = counted.items("target"), counted.items("pred")
        return count_confusion(
            target, pred, weight, class_count(context) or len(context.class_names)
        )

    return samples.shared(confusion_of, count)


def count_confusion(target: Array, pred: Array, weight: Array | None, classes: int) -> Confusion:
    """Counts each pair of true and predicted label.

    There are at least `classes` classes, and more if the labels say so.
    """
    if not len(target) or (weight is not None and not weight.any()):
        raise Undefined("There is nothing to score: every target is ignored.")
    lowest, highest = min(target.min(), pred.min()), int(max(target.max(), pred.max()))
    if lowest >= 0 and highest < max(classes, _MAX_COUNTED_LABEL):
        labels = np.arange(max(classes, highest + 1))
    else:
        labels = np.union1d(target, pred)
        target, pred = np.searchsorted(labels, target), np.searchsorted(labels, pred)
    size = len(labels)
    codes = np.multiply(
        target, size, dtype=np.promote_types(target.dtype, np.min_scalar_type(-size * size))
    )
    codes += pred
    if size == 2 and weight is None:  # `bincount` would first widen every code to 64 bits
        cells = np.array([np.count_nonzero(codes == code) for code in range(4)])
        codes, cells = np.flatnonzero(cells), cells[cells > 0]
    elif size * size <= min(_MAX_DENSE_CELLS, 4 * len(codes)):
        dense = np.bincount(codes, weight)
        codes = np.flatnonzero(dense)
        cells = dense[codes]
    elif weight is None:
        codes, cells = np.unique(codes, return_counts=True)
    else:
        codes, inverse = np.unique(codes, return_inverse=True)
        cells = np.bincount(inverse, weight)
        codes, cells = codes[cells > 0], cells[cells > 0]
    rows, columns = np.divmod(codes, size)
    hits = np.bincount(rows, np.where(rows == columns, cells, 0), size)
    actual, predicted = np.bincount(rows, cells, size), np.bincount(columns, cells, size)
    return Confusion(labels, hits, actual, predicted, rows, columns, cells)


def _count_multilabel(samples: Samples) -> ClassCounts:
    target, pred, weight = samples["target"] != 0, samples["pred"] != 0, samples.weight

    def total(flags: Array) -> Array:
        rows, labels = np.nonzero(flags)
        counts = np.bincount(labels, None if weight is None else weight[rows], flags.shape[1])
        return counts.astype(np.float64)

    return ClassCounts(np.arange(target.shape[1]), total(target & pred), total(target), total(pred))
