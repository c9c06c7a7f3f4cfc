"""The curves of a resample of many classes, from one ranking of the samples it was drawn from.

A resample only changes how often each sample counts, so no score is read or sorted again.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from aggregator.metrics.classification.curve import Curve, sums_from_each, with_absent_classes
from aggregator.metrics.classification.negatives import (
    negative_scores,
    reread_items,
    rows_per_chunk,
)
from aggregator.metrics.definition import Context
from aggregator.metrics.groups import stable_order
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples
from writer.format import arrays
from writer.format.arrays import Array

_ENTRIES_PER_BLOCK = 1 << 16  # their weights stay in the cache
_BYTES_PER_ENTRY = 64  # while they are sorted, and a share for all else
_LEAST_SHARE = 1e-4  # a difference that is this share of its terms has 12 digits


@dataclass(frozen=True)
class _Slots:
    """Lists of samples, whose weights are added up again and again."""

    count: int
    # For some slots that are not empty: their numbers, their samples, and where each begins.
    blocks: list[tuple[Array, Array, Array]]

    @staticmethod
    def of(slots: Array, samples: Array, count: int) -> _Slots:
        samples, sizes = samples.take(stable_order(slots, count)), np.bincount(slots)
        filled = np.flatnonzero(sizes)
        edges = np.append(0, np.cumsum(sizes[filled]))
        cuts = np.unique(
            [*edges.searchsorted(range(0, len(slots), _ENTRIES_PER_BLOCK)), len(filled)]
        )
        blocks = [
            (filled[a:b], samples[edges[a] : edges[b]], edges[a:b] - edges[a])
            for a, b in pairwise(cuts.tolist())
        ]
        return _Slots(count, blocks)

    def sums(self, weight: Array) -> Array:
        sums = np.zeros(self.count)
        for slots, samples, starts in self.blocks:
            sums[slots] = np.add.reduceat(weight.take(samples), starts)
        return sums


@dataclass(frozen=True)
class Ranking:
    """Where each item's score lies among the positives' scores, which are by class and ascending.

    `negatives` has two slots for each of those: the scores equal to it, and those between it and
    the next. It leaves out the scores below a class's first, which for a good model are most.
    """

    thresholds: Array
    class_starts: Array
    positives: _Slots
    negatives: _Slots
    not_negatives: _Slots  # by class
    items: Array  # in each sample
    weight: Array | None

    def curves(self, drawn: Array) -> dict[int, Curve] | None:
        """Returns None if one class has so much of the weight that rounding hides the others'."""
        counts = np.bincount(drawn, minlength=len(self.items)).astype(np.float64)
        weight = counts if self.weight is None else counts * self.weight
        totals = self._negatives_by_class(weight)
        if self.weight is not None:
            has_negatives = self._negatives_by_class((weight > 0).astype(np.float64)) > 0
            if (totals[has_negatives] < _LEAST_SHARE * (weight * self.items).sum()).any():
                return None
            totals[~has_negatives] = 0
        positives = self.positives.sums(weight)
        equal, between = self.negatives.sums(weight).reshape(-1, 2).T
        from_here = self._sums_from_each_in_class(equal + between)
        below = np.repeat(totals, np.diff(self.class_starts)) - from_here
        present = np.flatnonzero(positives)
        columns = [
            one[present] for one in (self.thresholds, positives, below, below + equal, from_here)
        ]
        edges = present.searchsorted(self.class_starts)
        curves = {}
        for label in np.flatnonzero(np.diff(edges)).tolist():
            thresholds, found, *rest = (one[edges[label] : edges[label + 1]] for one in columns)
            curves[label] = Curve(thresholds, found, float(totals[label]), *rest)
        return with_absent_classes(curves, totals > 0)

    def _sums_from_each_in_class(self, values: Array) -> Array:
        starts = self.class_starts
        if self.weight is not None:
            return np.concatenate(list(map(sums_from_each, np.split(values, np.unique(starts)))))
        summed = np.append(sums_from_each(values), 0)  # whole numbers subtract exactly
        return np.asarray(summed[:-1] - np.repeat(summed[starts[1:]], np.diff(starts)))

    def _negatives_by_class(self, weight: Array) -> Array:
        return np.asarray((weight * self.items).sum() - self.not_negatives.sums(weight))


def rank_once(samples: Samples, context: Context, classes: int) -> Ranking | None:
    """Ranks every score, or returns None if that does not fit in memory."""
    (target, _), (scores, _) = samples.items("target"), samples.items("score")
    everyone = np.arange(len(samples), dtype=np.int32)
    is_listed = not isinstance(samples["target"], np.ndarray)
    lengths = arrays.lengths_of(samples["target"]) if is_listed else np.ones(len(samples), int)
    order = np.lexsort((scores, target))
    order = order[~np.isnan(scores[order])]  # an ignored sample's may be NaN
    owners, target, scores = everyone.repeat(lengths)[order], target[order], scores[order]
    is_new = np.append(True, (target[1:] != target[:-1]) | (scores[1:] != scores[:-1]))[
        : len(order)
    ]
    thresholds, starts = scores[is_new], target[is_new].searchsorted(np.arange(classes + 1))
    labels = np.flatnonzero(np.diff(starts))

    def place(rows: Rows, _: Array | None, some: Samples | None) -> tuple[Array, ...]:
        items, slots, places = reread_items(rows, some, context), [], []
        for label, column in zip(labels, negative_scores(items, labels), strict=True):
            own = thresholds[starts[label] : starts[label + 1]]
            places.append(high := np.flatnonzero(column >= own[0]))
            at = own.searchsorted(found := column.take(high), "right") - 1
            slots.append((2 * (starts[label] + at) + (found > own.take(at))).astype(np.int32))
        none, truth = np.zeros(0, np.int32), items.target
        missing = np.nonzero(truth.T) if items.yes_or_no else (truth, np.arange(len(truth)))
        return np.concatenate([none, *slots]), np.concatenate([none, *places]), *missing

    items = lengths if context.task == "tokens" else np.ones(len(samples), int)
    step, entries, chunks = rows_per_chunk(context, classes), 0, []
    for number, (slots, places, lacking, others) in enumerate(samples.by_chunk(place, step)):
        span = slice(number * step, (number + 1) * step)
        of_item = everyone[span].repeat(items[span])
        chunks.append((slots, of_item[places], lacking, of_item[others]))
        entries += len(slots) + len(lacking)
        if not samples.memory.has_room(entries * _BYTES_PER_ENTRY):
            return None
    slots, places, lacking, others = map(np.concatenate, zip(*chunks, strict=True))
    del chunks
    return Ranking(
        thresholds,
        starts,
        _Slots.of(np.cumsum(is_new) - 1, owners, len(thresholds)),
        _Slots.of(slots, places, 2 * len(thresholds)),
        _Slots.of(lacking, others, classes),
        items,
        samples.weight,
    )
