"""Counts of hits and misses for each class, from predicted and true labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.classification.ignoring import ALL_IGNORED
from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.classification.labelled import (
    classes_among,
    flags_of,
    has_named_classes,
    read_items,
    rows_per_range,
    unanswered,
)
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import NO_ANSWER
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array

# Up to here, labels with no scores are taken to count from 0, so that a gap shows as a class.
_MAX_COUNTED_LABEL = 1 << 16
_MAX_DENSE_CELLS = 1 << 22
_LEAST_TO_MERGE = 1 << 18
_BYTES_PER_CELL = 160  # while they are merged
_MANY_CELLS = "It counts every pair of a true and a predicted label that occurs."
_NO_THRESHOLD = "A threshold needs binary or multilabel scores, and no `pred` column."
# What a `pred` of None is counted as, among numbers and among names. Each sorts after every label.
_NO_LABEL, _NO_NAME = np.iinfo(np.int64).max, "\U0010ffff"


@dataclass(frozen=True)
class ClassCounts:
    """Weighted counts, one for each of `labels`, which are integers or strings.

    A sample with no answer is in `actual` and `unanswered` alone. A formula that goes from classes
    to the whole only through these methods also serves `by_part.PartCounts`.
    """

    labels: Array
    hits: Array
    actual: Array
    predicted: Array
    unanswered: Any = field(default=0.0, kw_only=True)

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def occurs(self) -> Array:
        return np.asarray(self.actual + self.predicted > 0)

    def total(self, values: Array) -> Any:
        return values.sum()

    def mean(self, values: Array, where: Array) -> Any:
        return values[where].mean()

    def for_each_class(self, total: Any) -> Any:
        return total

    def labels_where(self, flags: Array) -> list[Any]:
        return list(self.labels[flags].tolist())

    def require(self, holds: Any, otherwise: str) -> None:
        if not holds:
            raise Undefined(otherwise)


@dataclass(frozen=True)
class Confusion(ClassCounts):
    """The class counts, and the confusion matrix's non-zero cells.

    `rows` and `columns` are positions in `labels`.
    """

    rows: Array
    columns: Array
    cells: Array

    @property
    def size(self) -> int:
        return len(self.labels) + len(self.cells)


Counts = TypeVar("Counts", bound=ClassCounts)


def predicted_labels(rows: Rows, context: Context) -> Statistics:
    threshold = context.options["threshold"]
    if threshold != 0.5 and "pred" in context.columns:
        raise Undefined(_NO_THRESHOLD)
    if has_named_classes(context):
        return _named_labels(rows)
    items = read_items(rows, context)
    if items.pred is not None:
        pred, none = items.pred, unanswered(rows)
        if context.task == "classification" and none.any():
            pred = np.where(none, _NO_LABEL, pred.astype(np.int64))
        labels = {"target": items.listed(items.target), "pred": items.listed(pred)}
        labels[NO_ANSWER] = arrays.from_numpy(none & items.is_scored)
        # `writer.top_k` marks NaN logits with -1.
        has_nan = items.pred < 0 if "top_classes" in context.columns else None
        return {**labels, **flags_of(rows, context, has_nan, by_order=True)}
    if threshold != 0.5 and not (items.yes_or_no or context.classes == 2):
        raise Undefined(_NO_THRESHOLD)
    if items.yes_or_no:
        pred = items.given_scores > (_logit(threshold) if items.are_logits else threshold)
    elif threshold == 0.5:
        pred = items.best
    else:
        pred = items.probability_of(np.ones_like(items.target)) > threshold
    return {
        "target": items.listed(items.target),
        "pred": items.listed(pred.astype(items.target.dtype)),
        **flags_of(rows, context, items.has_nan, by_order=threshold == 0.5 and not items.yes_or_no),
    }


def _named_labels(rows: Rows) -> Statistics:
    target, pred = (rows.arrow(name).cast(pa.large_string()) for name in ("target", "pred"))
    flags = {HAS_NAN: arrays.to_numpy(target.is_null()), NO_ANSWER: unanswered(rows)}
    return {"target": target, "pred": pred.fill_null(_NO_NAME), **flags}


def is_class(labels: Array) -> Array:
    """Tells the labels from what stands in for no answer."""
    return np.asarray(labels != (_NO_NAME if labels.dtype == object else _NO_LABEL))


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def class_counts(samples: Samples, context: Context) -> ClassCounts:
    if context.task == "multilabel":
        return samples.shared(class_counts, lambda: _count_multilabel(samples, context))
    return samples.shared(class_counts, lambda: _count(samples, context, _without_cells, _added))


def confusion_of(samples: Samples, context: Context) -> Confusion:
    """Also counts each pair of labels, which for a vocabulary is many. Raises `TooLarge`."""

    def merge(parts: Sequence[Confusion], classes: int) -> Confusion:
        cells = sum(len(one.cells) for one in parts)
        samples.memory.require_room(cells * _BYTES_PER_CELL, _MANY_CELLS)
        return _merged(parts, classes)

    return samples.shared(confusion_of, lambda: _count(samples, context, lambda one: one, merge))


def _count(
    samples: Samples,
    context: Context,
    keep: Callable[[Confusion], Counts],
    merge: Callable[[Sequence[Counts], int], Counts],
) -> Counts:
    classes = classes_among(samples, context) or len(context.class_names)
    count = _count_named if has_named_classes(context) else partial(_count_labels, classes)

    def work(some: Samples) -> Counts | None:
        return keep(found) if (found := count(some)) else None

    parts, waiting = list[Counts](), 0
    for part in filter(None, samples.for_counting().by_range(work, rows_per_range(context))):
        waiting += part.size if parts else 0
        parts.append(part)
        if waiting >= max(parts[0].size, _LEAST_TO_MERGE):  # so that merging stays linear
            parts, waiting = [merge(parts, classes)], 0
    if not parts:
        raise Undefined(ALL_IGNORED)
    return _classes_only(parts[0] if len(parts) == 1 else merge(parts, classes))


def _classes_only(counts: Counts) -> Counts:
    if is_class(counts.labels[-1:]).all():
        return counts
    kept = {name: getattr(counts, name)[:-1] for name in ("labels", "hits", "actual", "predicted")}
    if isinstance(counts, Confusion):
        answered = counts.columns < len(kept["labels"])
        kept |= {name: getattr(counts, name)[answered] for name in ("rows", "columns", "cells")}
    return replace(counts, **kept, unanswered=counts.predicted[-1])


def _without_cells(found: Confusion) -> ClassCounts:
    return ClassCounts(found.labels, found.hits, found.actual, found.predicted)


def number_names(samples: Samples) -> tuple[Array, Array, Array]:
    """The class names in sorted order, and each sample's target and prediction among them."""
    encoded = pa.concat_arrays([samples["target"], samples["pred"]]).dictionary_encode()
    names, places = np.unique(np.array(encoded.dictionary.to_pylist(), object), return_inverse=True)
    target, pred = places[arrays.to_numpy(encoded.indices)].reshape(2, -1)
    return names, target, pred


def _count_labels(classes: int, samples: Samples) -> Confusion | None:
    (target, weight), (pred, _) = samples.items("target"), samples.items("pred")
    if not len(target) or (weight is not None and not weight.any()):
        return None
    return count_confusion(target, pred, weight, classes)


def _count_named(samples: Samples) -> Confusion:
    names, target, pred = number_names(samples)
    return replace(count_confusion(target, pred, samples.weight, len(names)), labels=names)


def _labels_of(parts: Sequence[ClassCounts], classes: int) -> Array:
    """The labels that `count_confusion` would give for all the parts' items."""
    labels = np.unique(np.concatenate([one.labels for one in parts]))
    if labels.dtype == object:
        return labels
    if labels[0] >= 0 and labels[-1] < max(classes, _MAX_COUNTED_LABEL):
        return np.arange(labels[-1] + 1)
    return np.unique(np.concatenate([one.labels[one.occurs] for one in parts]))


def _added(parts: Sequence[ClassCounts], classes: int) -> ClassCounts:
    labels = _labels_of(parts, classes)
    sums = np.zeros((3, len(labels)))
    for one in parts:
        occurs = np.flatnonzero(one.occurs)
        found = np.array([one.hits, one.actual, one.predicted])
        sums[:, labels.searchsorted(one.labels[occurs])] += found[:, occurs]
    return ClassCounts(labels, *sums)


def _merged(parts: Sequence[Confusion], classes: int) -> Confusion:
    """Counts the parts' cells, as items with those weights."""
    labels = _labels_of(parts, classes)
    target = np.concatenate([labels.searchsorted(one.labels[one.rows]) for one in parts])
    pred = np.concatenate([labels.searchsorted(one.labels[one.columns]) for one in parts])
    cells = np.concatenate([one.cells for one in parts])
    found = count_confusion(target, pred, cells, len(labels))
    return replace(found, labels=labels, cells=found.cells.astype(cells.dtype))


def count_confusion(target: Array, pred: Array, weight: Array | None, classes: int) -> Confusion:
    """Counts each pair of true and predicted label.

    There are at least `classes` classes, and more if the labels say so.
    """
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


def unmeasured_labels(samples: Samples, context: Context) -> list[int]:
    """The labels of a multilabel task that no sample of any weight has a known target for."""

    def are_unknown(some: Samples) -> Any:
        counted = some["target"] if some.weight is None else some["target"][some.weight > 0]
        return (counted == UNKNOWN).all(axis=0)

    def find() -> list[int]:
        found = samples.by_range(are_unknown, rows_per_range(context))
        return np.flatnonzero(reduce(np.logical_and, found)).tolist()

    return samples.shared(unmeasured_labels, find) if context.task == "multilabel" else []


def _count_multilabel(samples: Samples, context: Context) -> ClassCounts:
    def count(some: Samples) -> Array:
        target, weight = some["target"] == 1, some.weight
        pred = (some["pred"] != 0) & (some["target"] != UNKNOWN)

        def total(flags: Array) -> Array:
            rows, labels = np.nonzero(flags)
            return np.bincount(labels, None if weight is None else weight[rows], flags.shape[1])

        return np.array([total(target & pred), total(target), total(pred)], np.float64)

    counts = reduce(np.add, samples.by_range(count, rows_per_range(context)))
    return ClassCounts(np.arange(counts.shape[1]), *counts)
