"""Renames the ids and groups of a resample, so that one that was drawn twice counts as two.

Only users' metrics need this, as they may group their rows by such a column.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from aggregator.analysis.resampling import Resample, Resampling
from aggregator.metrics.groups import Groups
from aggregator.metrics.samples import Samples
from aggregator.pipeline.reduce import Scores
from writer.format import arrays
from writer.format.arrays import Array

# Far above real ids, with random gaps, so that they keep no residue, block or range of those.
_FIRST, _MAX_GAP = 10**15, 1 << 20
# A balanced whole hides much: a mean of equal blocks' means is the same whatever the blocks are.
_SHARES = (1, *[0.5] * 12, *[0.1] * 4, *[0.01] * 4)

# For a column's whole name: its value in each sample, and whether it names clusters, and not ids.
Renamed = Mapping[str, tuple[pa.Array, bool]]


def resampled(samples: Samples, drawn: Resample, renamed: Renamed, seed: int = 0) -> Samples:
    """Takes a resample. New names keep the order of the real ones, and text stays text."""
    taken = samples.take(drawn.positions, drawn.ids, drawn.parts)
    replaced = {}
    for name, (values, names_clusters) in renamed.items():
        numbers = _numbers(drawn.positions, drawn.clusters if names_clusters else drawn.ids, seed)
        replaced[name] = _like(arrays.take_rows(values, drawn.positions), numbers)
    return taken.detached(replaced) if replaced else taken


def reads_values(
    score: Callable[[Samples], Scores], samples: Samples, resampling: Resampling, renamed: Renamed
) -> bool:
    """Tells whether other names change a metric, on all the samples or on random parts of them."""
    for seed, drawn in enumerate(resampling.without_repeats(_SHARES)):
        real = score(resampled(samples, drawn, {})).metrics
        other = score(resampled(samples, drawn, renamed, seed)).metrics
        if not _are_same(real, other):
            return True
    return False


def merges_copies(
    score: Callable[[Samples], Scores], samples: Samples, resampling: Resampling, renamed: Renamed
) -> bool:
    """Tells whether a cluster that is drawn twice counts only once, in each of a few resamples."""

    def is_merged(drawn: Array) -> bool:
        repeated, once = (
            score(resampled(samples, resampling.resample(one), renamed)).metrics
            for one in (np.sort(drawn), np.unique(drawn))
        )
        return _are_same(repeated, once)

    return all(map(is_merged, resampling.draw(np.random.default_rng(0), 5)))


def _numbers(positions: Array, units: Groups, seed: int) -> Array:
    gaps = np.random.default_rng(seed).integers(1, _MAX_GAP, len(units))
    numbers = np.empty_like(gaps)
    numbers[np.argsort(positions[units.starts], kind="stable")] = _FIRST + np.cumsum(gaps)
    return np.repeat(numbers, units.sizes)


def _are_same(one: Mapping[str, float | None], other: Mapping[str, float | None]) -> bool:
    return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)


def _is_same(one: float | None, other: float | None) -> bool:
    # A sum over a set of ids is taken in another order.
    return one is other if one is None or other is None else math.isclose(one, other, rel_tol=1e-12)


def _like(values: pa.Array, numbers: Array) -> pa.Array:
    if not pa.types.is_struct(values.type):
        renamed = arrays.from_numpy(numbers)
        return renamed if pa.types.is_primitive(values.type) else renamed.cast(values.type)
    first, *rest = values.flatten()
    return pa.StructArray.from_arrays([_like(first, numbers), *rest], values.type.names)
