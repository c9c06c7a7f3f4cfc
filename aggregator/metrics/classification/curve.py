"""One class's ROC and precision-recall curve, as counts at each positive's score."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aggregator.metrics.definition import Undefined
from writer.format.arrays import Array

# The weight of some negatives: in all, below each threshold, at or below it, and at or above it.
# The last is None for whole numbers, which subtract exactly.
Counted = tuple[float, Array, Array, Array | None]


@dataclass(eq=False, slots=True)
class Curve:
    """One class's distinct positive scores, ascending, and the weight at and below each."""

    thresholds: Array
    positives: Array
    negatives: float
    negatives_below: Array
    negatives_up_to: Array
    # Kept apart for weights, since a large one below would swamp a difference.
    negatives_from: Array | None = None

    @staticmethod
    def of(scores: Array, weight: Array | None) -> Curve:
        """Makes the curve of these positives, with no negatives yet. May reorder `scores`."""
        thresholds, positives = tally(scores, weight)
        return Curve(thresholds, positives, 0.0, np.zeros(len(positives)), np.zeros(len(positives)))

    def count(self, scores: Array, weight: Array | None) -> Counted:
        """Counts negatives, among which NaN marks a place that holds none. May reorder them."""
        if weight is None:
            return self._count_each_once(scores)
        present = ~np.isnan(scores)
        scores, weight, size = scores[present], weight[present], len(self.thresholds) + 1
        before, through = (
            np.bincount(self.thresholds.searchsorted(scores, side), weight, size)
            for side in ("right", "left")
        )
        below, up_to = np.cumsum(before)[:-1], np.cumsum(through)[:-1]
        return float(weight.sum()), below, up_to, sums_from_each(before[1:])

    def _count_each_once(self, scores: Array) -> Counted:
        # A good model scores most negatives below every positive, and those need no sorting.
        are_low = scores < (self.thresholds[0] if len(self.thresholds) else np.inf)
        if (low := int(np.count_nonzero(are_low))) > len(scores) // 4:
            scores = scores.compress(~are_low)
        else:
            low = 0
        scores.sort()
        total = float(low + scores.searchsorted(scores.dtype.type(np.nan)))
        up_to = below = scores.searchsorted(self.thresholds)
        if len(scores) and (is_tied := scores.take(below, mode="clip") == self.thresholds).any():
            up_to, tied = below.copy(), np.flatnonzero(is_tied)
            up_to[tied] = scores.searchsorted(self.thresholds[tied], "right")
        return (total, below + low, up_to + low, None) if low else (total, below, up_to, None)

    def add(self, total: float, below: Array, up_to: Array, from_here: Array | None) -> None:
        if from_here is not None:
            self.negatives_from = self.false_positives() + from_here
        self.negatives += total
        self.negatives_below += below
        self.negatives_up_to += up_to

    def false_positives(self) -> Array:
        """The weight of the negatives at or above each threshold."""
        known = self.negatives_from
        return self.negatives - self.negatives_below if known is None else known

    def auroc(self) -> float:
        require("positive", len(self.thresholds))
        require("negative", self.negatives)
        return float(self.pairs_in_order() / (self.positives.sum() * self.negatives))

    def average_precision(self) -> float:
        require("positive", len(self.thresholds))
        summed, found = self.summed_precision()
        return summed / found

    def pairs_in_order(self) -> float:
        """The weight of the pairs in which the positive scores higher. A tie counts half."""
        beaten = self.negatives_below + self.negatives_up_to
        beaten *= self.positives
        return float(beaten.sum() / 2)

    def summed_precision(
        self, positives_above: float = 0, negatives_above: float = 0
    ) -> tuple[float, float]:
        """Adds up the precision at each positive, given what lies above this part of a curve.

        Also returns the weight of the positives from here up.
        """
        found = sums_from_each(self.positives) + positives_above
        wrong = self.false_positives() + negatives_above
        return float((self.positives * (found / (found + wrong))).sum()), float(found[0])


def sums_from_each(values: Array) -> Array:
    """Adds up each value with all those after it."""
    return np.cumsum(values[::-1])[::-1]


def with_absent_classes(curves: dict[int, Curve], has_negatives: Array) -> dict[int, Curve]:
    """Adds the classes with no positives, which share two curves, as there may be a million."""
    empty = [Curve.of(np.zeros(0), None) for _ in range(2)]
    empty[1].negatives = 1.0
    every = dict(enumerate(map(empty.__getitem__, has_negatives.tolist())))
    every.update(curves)
    return every


def tally(scores: Array, weight: Array | None) -> tuple[Array, Array]:
    """Returns the distinct scores that have weight, ascending, and theirs. May reorder `scores`."""
    if weight is None:
        scores.sort()
    else:
        order = np.flatnonzero(weight)[np.argsort(scores[weight > 0], kind="stable")]
        scores, weight = scores[order], weight[order]
    starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))[: len(scores)]
    if weight is None:
        return scores[starts], np.diff(starts, append=len(scores)).astype(np.float64)
    return scores[starts], np.add.reduceat(weight, starts)


def require(kind: str, count: float) -> None:
    if not count:
        raise Undefined(f"There are no {kind} samples.")
