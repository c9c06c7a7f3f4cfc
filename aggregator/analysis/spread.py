"""Standard errors and paired tests that add up over the evaluations of a suite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from aggregator.analysis import pairing
from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.means import WeightedMean, sign_flip_test
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import Undefined
from writer.format.arrays import Array
from writer.format.recipes import owner_of


class Difference(NamedTuple):
    """A value less the baseline's. `by_cluster` adds up to it, if both are means."""

    value: float
    variance: float
    by_cluster: Array | None
    changed_clusters: int


class Spread:
    """How one published value varies with its samples. Raises `Undefined`.

    The squares of `deviations` add up to its variance. There is one for each cluster if the
    metric is a mean, and otherwise one for each resample of a seeded bootstrap.
    """

    def __init__(self, rescorer: Rescorer, key: str, value: float) -> None:
        self.rescorer, self.value = rescorer, value
        planned = {one.key: one for one in rescorer.metrics}
        owner = owner_of(key, planned)
        again = rescorer.score([planned[owner]]).metrics.get(key) if owner else None
        if owner is None or again is None or not math.isclose(again, value, rel_tol=1e-6):
            raise Undefined("It cannot be computed again here. Name its config with --config.")
        self._columns = planned[owner].all_columns
        self._scorer = Subset(rescorer, [planned[owner]], rescorer.everything).resampled(owner)
        if self._scorer.resampling.count < 2:
            raise Undefined("It has only one sample.")
        self._mean = self._scorer.as_mean(key)
        self.deviations = _of_mean(self._mean) if self._mean else self._resampled(owner, key)

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.deviations))

    def less(self, baseline: Spread) -> Difference:
        """Pairs it with a value that one recipe made from the same samples."""
        resampling, rows = self._scorer.resampling, self._scorer.sample_of_row
        theirs, ones = baseline._scorer.resampling, np.arange(resampling.size)
        if not (
            np.array_equal(rows, baseline._scorer.sample_of_row)
            and np.array_equal(resampling.sums(ones), theirs.sums(ones))
            and (self._mean is None) == (baseline._mean is None)
        ):
            raise Undefined("The baseline groups its rows differently.")
        ours, other, by_cluster = self._mean, baseline._mean, None
        if ours and other and np.array_equal(ours.weights, other.weights):
            by_cluster = changed = resampling.sums(ours.weights * (ours.values - other.values))
        else:
            a, b = self.rescorer, baseline.rescorer
            names, unequal = self._columns or [*a.layout.columns], np.ones(len(rows), bool)
            if set(names) <= b.layout.columns.keys():
                by_column = pairing.differences(a, b, names, a.everything, b.everything, 0)
                unequal = pairing.any_of(by_column, len(rows))
            changed = resampling.sums(np.bincount(rows, unequal))
        variance = float(np.square(self.deviations - baseline.deviations).sum())
        count = int(np.count_nonzero(changed))
        return Difference(self.value - baseline.value, variance, by_cluster, count)

    def _resampled(self, owner: str, key: str) -> Array:
        if not (found := Bootstrap().values([owner], self._scorer).get(key)):
            raise Undefined("It is null in some resamples. That needs more samples.")
        values = np.array(found)
        scale = math.sqrt((len(values) - 1) * (1 - self._scorer.resampling.variance_lost))
        return np.asarray((values - values.mean()) / scale)


def p_value(differences: Sequence[Difference]) -> float:
    """Tests whether the differences of independent evaluations add up to 0."""
    exact = [one.by_cluster for one in differences if one.by_cluster is not None]
    if len(exact) == len(differences):
        return sign_flip_test(np.concatenate(exact))
    total = abs(sum(one.value for one in differences))
    error = math.sqrt(sum(one.variance for one in differences))
    normal = 2 * NormalDist().cdf(-total / error) if error else float(not total)
    # No paired test of so few changed clusters could give less.
    return min(1.0, max(normal, 2 * 0.5 ** sum(one.changed_clusters for one in differences)))


def _of_mean(mean: WeightedMean) -> Array:
    """Gives the terms of the clustered error. For plain samples that is `scipy.stats.sem`."""
    resampling, weights = mean.resampling, mean.weights
    # With `per=`, each part varies about its own mean, unless whole parts are the clusters.
    parts = mean.parts if resampling.nested_parts is None else np.zeros_like(mean.parts)
    totals = np.bincount(parts, weights)
    centres = np.bincount(parts, weights * mean.values) / np.where(totals, totals, 1)
    sizes = resampling.strata.sizes if resampling.strata else np.array([resampling.count])
    strata = np.repeat(np.arange(len(sizes)), sizes)
    counts = np.bincount(strata, resampling.sums(weights) > 0)[strata]
    if (counts == 1).any():
        raise Undefined("It, or one of its parts, has only one sample.")
    residuals = resampling.sums(weights * (mean.values - centres[parts]))
    return np.asarray(residuals * np.sqrt(counts / np.maximum(counts - 1, 1)))
