"""Gives the samples of a resample ids of their own, so that one drawn twice counts as two.

Only users' metrics need this, as they may group their rows by id.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.metrics.groups import Groups
from aggregator.metrics.samples import Samples
from writer.format import arrays
from writer.format.arrays import Array

# Far above real ids, and spread out, so that a metric that reads their values gets another answer.
_FIRST, _STEP = 10**15, 1009


def with_new_ids(samples: Samples, groups: Groups | None) -> Samples:
    """Renames each group, or with none each row. The new ids ascend, and keep their type."""
    numbers = (
        np.arange(len(samples))
        if groups is None
        else np.repeat(np.arange(len(groups)), groups.sizes)
    )
    return samples.detached(_like(samples.index, _FIRST + _STEP * numbers))


def _like(index: pa.Array, numbers: Array) -> pa.Array:
    if not pa.types.is_struct(index.type):
        return arrays.from_numpy(numbers).cast(index.type)
    first, *rest = index.flatten()
    return pa.StructArray.from_arrays([_like(first, numbers), *rest], fields=list(index.type))
