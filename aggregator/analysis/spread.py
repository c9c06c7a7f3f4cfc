"""Standard errors and paired tests that add up over the evaluations of a suite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from aggregator.analysis.intervals import Subset
from aggregator.analysis.means import WeightedMean, sign_flip_test
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import Undefined
from writer.format.arrays import Array
from writer.format.columns import IGNORED_LABEL, describes_data
from writer.format.equality import differing
from writer.format.recipes import owner_of

_RESAMPLES = 1000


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
            names = self._columns or [*self.rescorer.layout.columns]
            unequal = _unequal_rows(self.rescorer, baseline.rescorer, names)
            changed = resampling.sums(np.bincount(rows, unequal))
        variance = float(np.square(self.deviations - baseline.deviations).sum())
        count = int(np.count_nonzero(changed))
        return Difference(self.value - baseline.value, variance, by_cluster, count)

    def _resampled(self, owner: str, key: str) -> Array:
        resampling, random = self._scorer.resampling, np.random.default_rng(0)
        drawn = (resampling.resample(resampling.draw(random, 1)[0]) for _ in range(_RESAMPLES))
        values = np.array([self._scorer.score([owner], one).get(key) for one in drawn], float)
        if np.isnan(values).any():
            raise Undefined("It is null in some resamples. That needs more samples.")
        scale = math.sqrt((_RESAMPLES - 1) * (1 - resampling.variance_lost))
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


def have_same_samples(first: Rescorer, second: Rescorer) -> bool:
    """Tells whether two evaluations have the same ids, draws, targets and weights."""
    ours, theirs = (sorted(filter(describes_data, one.layout.columns)) for one in (first, second))
    return (
        (first.layout.index, [*first.keys], ours) == (second.layout.index, [*second.keys], theirs)
        and all(ids.equals(second.keys[name].cast(ids.type)) for name, ids in first.keys.items())
        and not (ours and _unequal_rows(first, second, ours).any())
    )


def _unequal_rows(first: Rescorer, second: Rescorer, names: Sequence[str]) -> Array:
    def is_padding(excess: Array) -> bool:
        return bool((excess == IGNORED_LABEL).all())

    if not set(names) <= second.layout.columns.keys():
        return np.ones(len(first.kept), bool)
    rows = min(first.rows_per_chunk, second.rows_per_chunk)
    chunks = zip(*(one.read(names, one.everything, rows) for one in (first, second)), strict=True)
    return np.concatenate(
        [np.any([differing(a[n], b[n], 0, is_padding) for n in names], axis=0) for a, b in chunks]
    )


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
