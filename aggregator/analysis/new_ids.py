"""Gives the samples of a resample ids of their own, so that one drawn twice counts as two.

Only users' metrics need this, as they may group their rows by id.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from aggregator.metrics.groups import Groups
from aggregator.metrics.samples import Samples
from aggregator.pipeline.reduce import Scores
from writer.format import arrays
from writer.format.arrays import Array

# Far above real ids, with random gaps, so that they keep no residue, block or range of those.
_FIRST, _MAX_GAP = 10**15, 1 << 20
# A balanced whole hides much: a mean of equal blocks' means is the same whatever the blocks are.
_SHARES = (1, *[0.5] * 12, *[0.1] * 4, *[0.01] * 4)


def with_new_ids(
    samples: Samples, positions: Array, groups: Groups | None, seed: int = 0
) -> Samples:
    """Takes the rows at `positions`, and renames each group, or with none each row.

    The new ids keep the order and the type of the real ones.
    """
    units = Groups(np.ones(len(positions), np.int64)) if groups is None else groups
    gaps = np.random.default_rng(seed).integers(1, _MAX_GAP, len(units))
    numbers = np.empty_like(gaps)
    numbers[np.argsort(positions[units.starts], kind="stable")] = _FIRST + np.cumsum(gaps)
    taken = samples.take(positions, groups)
    return taken.detached(_like(taken.index, np.repeat(numbers, units.sizes)))


def reads_ids(score: Callable[[Samples], Scores], whole: Samples, groups: Groups | None) -> bool:
    """Tells whether other ids change a metric, on all the samples or on random parts of them."""
    count, random = len(whole if groups is None else groups), np.random.default_rng(0)
    for seed, share in enumerate(_SHARES):
        chosen = np.sort(random.choice(count, min(count, max(2, int(share * count))), False))
        positions, taken = (chosen, None) if groups is None else groups.take(chosen)
        real = score(whole.take(positions, taken)).metrics
        renamed = score(with_new_ids(whole, positions, taken, seed)).metrics
        if real.keys() != renamed.keys() or not all(_is_same(real[k], renamed[k]) for k in real):
            return True
    return False


def _is_same(one: float | None, other: float | None) -> bool:
    # A sum over a set of ids is taken in another order.
    return one is other if one is None or other is None else math.isclose(one, other, rel_tol=1e-12)


def _like(index: pa.Array, numbers: Array) -> pa.Array:
    if not pa.types.is_struct(index.type):
        return arrays.from_numpy(numbers).cast(index.type)
    first, *rest = index.flatten()
    return pa.StructArray.from_arrays([_like(first, numbers), *rest], fields=list(index.type))
