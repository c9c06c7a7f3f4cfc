"""AUROC and average precision of two classes at any size, by ranges of scores.

Each range of samples sorts its scores and cuts them at the same places. Each range of scores then
needs only its own pieces, and the weight of the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from aggregator.metrics.classification.curve import Curve, require, tally
from aggregator.metrics.classification.labelled import rows_per_range
from aggregator.metrics.definition import Context
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array

# Changing any of these changes the last bits of a result.
LEAST_SCORES_PER_RANGE = 1 << 19
_MOST_RANGES = 256
_SAMPLE_STRIDE = 251

# Ascending scores, and their weights unless each has 1.
_Run: TypeAlias = tuple[Array, Array | None]


@dataclass(frozen=True)
class Areas:
    """The sums behind both areas. It answers as a `Curve` does."""

    positives: float
    negatives: float
    pairs_in_order: float
    summed_precision: float

    def auroc(self) -> float:
        require("positive", self.positives)
        require("negative", self.negatives)
        return self.pairs_in_order / (self.positives * self.negatives)

    def average_precision(self) -> float:
        require("positive", self.positives)
        return self.summed_precision / self.positives


def areas_by_ranges(samples: Samples, context: Context) -> Areas | None:
    """Computes the areas, or returns None for so few scores that one range holds them."""
    if context.task != "tokens" and len(samples) < 2 * LEAST_SCORES_PER_RANGE:
        return None
    rows = rows_per_range(context)
    sample = np.sort(np.concatenate(list(samples.by_range(_some_scores, rows))))
    count = min(_MOST_RANGES, len(sample) * _SAMPLE_STRIDE // LEAST_SCORES_PER_RANGE)
    if count < 2:
        return None
    bounds = np.unique(sample[np.arange(1, count) * len(sample) // count])
    rows = max(rows, len(samples) // _MOST_RANGES)
    summaries, gather = samples.for_counting().exchange(
        partial(_split, bounds), rows, len(bounds) + 1
    )
    negatives, positives = weights = np.sum(summaries, axis=0)
    below = np.append(0, np.cumsum(negatives)[:-1])
    above = np.cumsum(np.append(weights, [[0], [0]], axis=1)[:, :0:-1], axis=1)[:, ::-1]
    pairs, precision = zip(*gather(partial(_sums, above)), strict=True)
    in_order = math.fsum([*pairs, *(below * positives).tolist()])
    return Areas(float(positives.sum()), float(negatives.sum()), in_order, math.fsum(precision))


def _some_scores(samples: Samples) -> Array:
    if isinstance(samples.source.statistics["score"], np.ndarray):
        return np.asarray(samples.take(np.arange(0, len(samples), _SAMPLE_STRIDE))["score"])
    return samples.items("score")[0][::_SAMPLE_STRIDE].copy()


def _split(bounds: Array, samples: Samples) -> tuple[Array, list[tuple[_Run, _Run]]]:
    """Cuts the negatives and the positives at `bounds`, and weighs each piece."""
    (target, weight), (scores, _) = samples.items("target"), samples.items("score")
    sides, weights = [], []
    for label in (0, 1):
        chosen = np.flatnonzero(target == label)
        ordered, counts = _sorted(
            scores.take(chosen), None if weight is None else weight.take(chosen)
        )
        spans = [
            slice(*ends) for ends in pairwise([0, *ordered.searchsorted(bounds), len(ordered)])
        ]
        runs = [(ordered[span], None if counts is None else counts[span]) for span in spans]
        sides.append([_without_ties(*run) for run in runs])
        weights.append([len(some) if each is None else each.sum() for some, each in runs])
    return np.array(weights, np.float64), list(zip(*sides, strict=True))


def _sorted(scores: Array, weight: Array | None) -> _Run:
    if weight is not None:
        return tally(scores, weight)
    scores.sort()
    return scores, None


def _without_ties(scores: Array, weight: Array | None) -> _Run:
    """Tallies a run that one score dominates, since no cut can part what is equal."""
    is_tied = weight is None and len(scores) > 8 and scores[0] == scores[len(scores) // 2]
    return tally(scores, None) if is_tied else (scores, weight)


def _sums(above: Array, number: int, pieces: Sequence[tuple[_Run, _Run]]) -> tuple[float, float]:
    """Counts the pairs in order within one range of scores, and adds up its precision."""
    negatives, positives = (_joined(runs) for runs in zip(*pieces, strict=True))
    curve = Curve.of(*positives)
    if not len(curve.thresholds):
        return 0.0, 0.0
    curve.add(*curve.count(*negatives))
    return curve.pairs_in_order(), curve.summed_precision(*above[::-1, number])[0]


def _joined(runs: Sequence[_Run]) -> _Run:
    scores = np.concatenate([scores for scores, _ in runs])
    if all(weight is None for _, weight in runs):
        return scores, None
    return scores, np.concatenate([np.ones(len(some)) if w is None else w for some, w in runs])
