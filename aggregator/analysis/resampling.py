"""Draws a bootstrap's resamples: of samples, ids, groups, or the values of a column.

A sample that is drawn twice must count as two. A user's metric may group its rows by an id or a
column, which would merge the copies, so it gets new values there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Undefined
from aggregator.metrics.groups import Groups, Keys
from aggregator.metrics.samples import Samples
from writer.format import arrays
from writer.format.arrays import Array

# The share of resamples that lie beyond each end of a 95% interval.
TAIL = 0.025
# New ids lie far above real ones, with random gaps, so they share no residue or range with them.
_FIRST_NEW_ID, _MAX_GAP = 10**15, 1 << 20
# Parts are tried too, since a mean of equal blocks' means is the same whatever the blocks are.
_SHARES_TRIED = (1, *[0.5] * 12, *[0.1] * 4, *[0.01] * 4)

Interval = list[float] | None
Values = Mapping[str, float | None]
# The columns that get new values. Each has its real ones, and whether they name clusters or ids.
Renamed = Mapping[str, tuple[pa.Array, bool]]


class Resample(NamedTuple):
    """Positions among a metric's samples, which may repeat.

    `clusters` cuts them into what was drawn, and `ids` into each id's draws or query's documents.
    `parts` replaces the values of `per=`, where one that was drawn twice counts as two.
    """

    positions: Array
    clusters: Groups
    ids: Groups
    parts: Keys | None

    def of(self, samples: Samples, renamed: Renamed, seed: int = 0) -> Samples:
        """Takes this resample. New ids keep the order of the real ones, and text stays text."""
        taken, replaced = samples.take(self.positions, self.ids, self.parts), {}
        for name, (values, names_clusters) in renamed.items():
            units = self.clusters if names_clusters else self.ids
            gaps = np.random.default_rng(seed).integers(1, _MAX_GAP, len(units))
            new = np.empty_like(gaps)
            new[np.argsort(self.positions[units.starts], kind="stable")] = np.cumsum(gaps)
            real = arrays.take_rows(values, self.positions)
            replaced[name] = _like(real, np.repeat(_FIRST_NEW_ID + new, units.sizes))
        return taken.detached(replaced) if replaced else taken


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

    def needs_real_values(
        self, score: Callable[[Samples], Values], samples: Samples, renamed: Renamed
    ) -> bool:
        """Tells whether new values change a metric, on all the samples or on random parts."""
        random = np.random.default_rng(0)
        for seed, share in enumerate(_SHARES_TRIED):
            count = min(self.count, max(2, int(share * self.count)))
            part = self.resample(np.sort(random.choice(self.count, count, False)))
            if not _are_same(score(part.of(samples, {})), score(part.of(samples, renamed, seed))):
                return True
        return False

    def merges_copies(
        self, score: Callable[[Samples], Values], samples: Samples, renamed: Renamed
    ) -> bool:
        """Tells whether a metric counts a cluster's copies once, in each of a few resamples."""

        def value(drawn: Array) -> Values:
            return score(self.resample(drawn).of(samples, renamed))

        tried = self.draw(np.random.default_rng(0), 5)
        return all(_are_same(value(np.sort(one)), value(np.unique(one))) for one in tried)


def lies_within(inner: Keys, outer: Keys) -> bool:
    """Tells whether the rows of each value of `inner` have one value of `outer`."""
    of_value = np.zeros(inner.count, np.int64)
    of_value[inner.codes] = outer.codes
    return bool((of_value.take(inner.codes) == outer.codes).all())


def _are_same(first: Values, second: Values) -> bool:
    def is_same(a: float | None, b: float | None) -> bool:
        # A sum over a set of ids is taken in another order.
        return a is b if a is None or b is None else math.isclose(a, b, rel_tol=1e-12)

    return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)


def _like(values: pa.Array, numbers: Array) -> pa.Array:
    if not pa.types.is_struct(values.type):
        renamed = arrays.from_numpy(numbers)
        return renamed if pa.types.is_primitive(values.type) else renamed.cast(values.type)
    first, *rest = values.flatten()
    return pa.StructArray.from_arrays([_like(first, numbers), *rest], values.type.names)
