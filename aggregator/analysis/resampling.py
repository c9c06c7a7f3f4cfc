"""Decides what a bootstrap draws for a metric: samples, ids, groups, or the values of a column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aggregator.metrics.definition import Undefined
from aggregator.metrics.groups import Groups, Keys
from writer.format import arrays
from writer.format.arrays import Array


class Resample(NamedTuple):
    """Positions among a metric's samples, which may repeat.

    `clusters` cuts them into what was drawn, and `ids` into each id's draws or query's documents.
    `parts` replaces the values of `per=`, where one that was drawn twice counts as two.
    """

    positions: Array
    clusters: Groups
    ids: Groups
    parts: Keys | None


@dataclass(frozen=True)
class Resampling:
    """Draws clusters of samples with replacement, within each stratum if there are strata."""

    size: int
    order: Array | None = None  # the samples, by cluster. With None, each is a cluster.
    clusters: Groups | None = None
    strata: Groups | None = None  # of clusters
    ids: Array | None = None
    nested_parts: Keys | None = None

    @staticmethod
    def of(size: int, ids: Keys | None, by: Keys | None, parts: Keys | None) -> Resampling:
        """Plans for samples that have these ids, values of `--resample-by` and of `per=`.

        `ids` is None where each sample has its own. Raises `Undefined`.
        """
        if by and ids and not lies_within(ids, by):
            raise Undefined("The rows of one id or query have several values of --resample-by.")
        if not (by or ids or parts):
            return Resampling(size)
        units = by or ids or Keys(np.arange(size), size)
        (order, clusters), strata = units.arranged(), None
        is_nested = parts is not None and lies_within(parts, units)
        if parts and not is_nested and lies_within(units, parts):
            by_part, strata = parts.take(order[clusters.starts]).arranged()
            at, clusters = clusters.take(by_part)
            order = order[at]
        codes = ids.codes if ids else None
        return Resampling(size, order, clusters, strata, codes, parts if is_nested else None)

    @property
    def count(self) -> int:
        """How many clusters a resample has."""
        return self.size if self.clusters is None else len(self.clusters)

    @property
    def variance_lost(self) -> float:
        """The share of a macro average's variance that drawing within strata cannot show.

        The mean of n clusters varies as 1 / n, and its bootstrap only as (n - 1) / n².
        """
        if self.strata is None:
            return 0.0
        variances = 1 / self.strata.sizes
        return float((variances**2).sum() / variances.sum())

    def sums(self, values: Array) -> Array:
        """Adds up a number for each sample, within each cluster."""
        if self.order is None or self.clusters is None:
            return values
        return np.add.reduceat(values[self.order], self.clusters.starts)

    def draw(self, random: np.random.Generator, resamples: int) -> Array:
        """Draws the clusters of some resamples."""
        shape = resamples, self.count
        if self.strata is None:
            return random.integers(self.count, size=shape)
        starts, sizes = (
            one.repeat(self.strata.sizes) for one in (self.strata.starts, self.strata.sizes)
        )
        return np.asarray(starts + random.integers(sizes, size=shape))

    def resample(self, drawn: Array) -> Resample:
        if self.order is None or self.clusters is None:
            singly = Groups(np.ones(len(drawn), np.int64))
            return Resample(drawn, singly, singly, None)
        at, clusters = self.clusters.take(drawn)
        positions, parts = self.order.take(at), None
        ids = Groups(np.ones(len(positions), np.int64))
        if self.ids is not None:
            ids = Groups.of_equal(arrays.from_numpy(self.ids.take(positions)), clusters)
        if nested := self.nested_parts:
            copies = np.repeat(np.arange(len(clusters)), clusters.sizes)
            pairs = copies * nested.count + nested.codes.take(positions)
            distinct, codes = np.unique(pairs, return_inverse=True)
            parts = Keys(codes, len(distinct))
        return Resample(positions, clusters, ids, parts)

    def without_repeats(self, shares: tuple[float, ...]) -> Iterator[Resample]:
        """Yields a seeded random choice of the clusters for each share."""
        random = np.random.default_rng(0)
        for share in shares:
            count = min(self.count, max(2, int(share * self.count)))
            yield self.resample(np.sort(random.choice(self.count, count, False)))


def lies_within(inner: Keys, outer: Keys) -> bool:
    """Tells whether the rows of each value of `inner` have one value of `outer`."""
    of_value = np.zeros(inner.count, np.int64)
    of_value[inner.codes] = outer.codes
    return bool((of_value.take(inner.codes) == outer.codes).all())
