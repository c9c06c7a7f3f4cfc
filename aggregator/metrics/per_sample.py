"""Common forms of a metric's `per_sample`, which gives each sample's own value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aggregator.metrics.definition import Context, SampleValues
from aggregator.metrics.groups import Groups
from aggregator.metrics.samples import Samples


def mean_of(name: str, *per: str) -> Callable[[Samples, Context], SampleValues]:
    """For the mean of a statistic, over the items that the statistics `per` count, if present."""
    return partial(_mean_of, name, per)


def _mean_of(name: str, per: Sequence[str], samples: Samples, context: Context) -> SampleValues:
    counts = np.prod([np.ones(len(samples)), *(samples[n] for n in per if n in samples)], axis=0)
    return SampleValues(samples[name] / counts, counts)


def mean_of_groups(values: Sequence[float], groups: Groups) -> SampleValues:
    """For the mean of one value for each id or query."""
    spread = np.full(groups.sizes.sum(), np.nan)
    spread[groups.starts] = values
    return SampleValues(spread, np.ones(len(spread)), is_grouped=len(groups) < len(spread))
