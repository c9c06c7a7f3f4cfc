"""Intervals and tests for the metrics that are a mean of the samples' own values."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from aggregator.analysis.resampling import TAIL, Interval, Resampling
from aggregator.metrics.classification.ignoring import ignored_among
from aggregator.metrics.definition import SampleValues, Undefined
from aggregator.metrics.samples import Samples
from aggregator.planning.plan import Planned
from writer.format.arrays import Array

_MOST_TO_ENUMERATE = 20


def own_values(planned: Planned, samples: Samples) -> SampleValues | None:
    """Gives each sample's value, if the metric can. One with no target or no weight has NaN."""
    own = None
    with np.errstate(all="ignore"), suppress(Undefined):
        own = planned.metric.per_sample and planned.metric.per_sample(samples, planned.context)
    if own is None:
        return None
    counted = np.ones(len(samples), bool) if samples.weight is None else samples.weight > 0
    if (ignored := ignored_among(samples)) is not None:
        counted &= ~ignored
    return own._replace(values=np.where(counted, own.values, np.nan))


@dataclass(frozen=True)
class WeightedMean:
    """A metric as `sum(weights * values)`, over the samples that `resampling` draws."""

    values: Array
    weights: Array
    parts: Array
    resampling: Resampling

    @staticmethod
    def of(planned: Planned, samples: Samples, resampling: Resampling) -> WeightedMean | None:
        own = own_values(planned, samples)
        if own is None or own.counts is None or (own.is_grouped and samples.parts):
            return None
        known = ~np.isnan(own.values)
        weights = np.where(known, own.counts, 0) * (1 if samples.weight is None else samples.weight)
        if not weights.any():
            return None
        # `per=` gives each of its values the same weight.
        parts = samples.parts.codes if samples.parts else np.zeros(len(samples), np.int64)
        totals = np.bincount(parts, weights)
        weights = weights / np.where(totals, totals * np.count_nonzero(totals), 1)[parts]
        return WeightedMean(np.where(known, own.values, 0), weights, parts, resampling)

    def wilson_interval(self) -> Interval:
        """Computes Wilson's interval, or gives None unless every value is 0 or 1."""
        if not ((self.values == 0) | (self.values == 1)).all():
            return None
        right, wrong = ((self.weights * one).sum() for one in (self.values, 1 - self.values))
        share = float(right / (right + wrong))
        z = NormalDist().inv_cdf(1 - TAIL)
        prior = z * z / self._effective_size(share)
        reach = math.sqrt(prior * share * (1 - share) + prior * prior / 4)
        low, high = ((share + prior / 2 + side) / (1 + prior) for side in (-reach, reach))
        return [low if right else 0.0, high if wrong else 1.0]

    def _effective_size(self, share: float) -> float:
        """How many independent samples of equal weight would give a share that varies as much."""
        by_cluster, weights = self.resampling.sums, self.weights
        if share in (0, 1):  # nothing shows that a cluster is worth more than one sample
            return float(1 / np.square(by_cluster(weights)).sum())
        centre: float | Array = share
        if self.resampling.nested_parts is None:  # the values of `per=` are not drawn themselves
            totals = np.bincount(self.parts, weights)
            means = np.bincount(self.parts, weights * self.values) / np.where(totals, totals, 1)
            centre = means[self.parts]
        variance = np.square(by_cluster(weights * (self.values - centre))).sum()
        variance /= 1 - self.resampling.variance_lost
        return float(1 / max(variance / (share * (1 - share)), np.square(weights).sum()))

    def paired_p_value(self, other: WeightedMean) -> float | None:
        """Runs a paired permutation test on the clusters. Gives None if the weights differ."""
        if not np.array_equal(self.weights, other.weights):
            return None
        return sign_flip_test(self.resampling.sums(self.weights * (other.values - self.values)))


def sign_flip_test(differences: Array) -> float:
    """The chance that random signs give a sum as far from 0. For equal sizes it is McNemar's."""
    sizes = np.abs(differences)
    sizes = sizes[sizes > 1e-9 * sizes.max()]
    count, observed = len(sizes), abs(differences.sum()) - 1e-9 * sizes.sum()
    if count <= _MOST_TO_ENUMERATE:
        sums = np.zeros(1)
        for size in sizes:
            sums = np.concatenate([sums - size, sums + size])
        return float(np.mean(np.abs(sums) >= observed))
    if np.allclose(sizes, sizes[0], atol=0):
        ups = np.arange(count + 1)
        log_ways = np.append(0, np.cumsum(np.log(ups[:0:-1] / ups[1:])))
        as_far = np.abs(2 * ups - count) * sizes[0] >= observed
        return float(np.exp(log_ways[as_far] - count * math.log(2)).sum())
    return 2 * NormalDist().cdf(-observed / math.sqrt(np.square(sizes).sum()))
