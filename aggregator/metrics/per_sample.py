"""Metrics that are a mean over samples, so that each sample has a value of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from aggregator.metrics.definition import Context, SampleValues
from aggregator.metrics.groups import Groups
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format.arrays import Array


def mean_metric(
    name: str, statistics: Callable[[Rows, Context], Statistics], of: str, **fields: Any
) -> Metric:
    """Defines the mean of the statistic `of`, over the numbers that `count` counts, if present."""
    reduce, quick, own = partial(_mean, of), partial(_by_part, of), mean_of(of, "count")
    return Metric(name, statistics, reduce, reduce_parts=quick, per_sample=own, **fields)


def _mean(name: str, samples: Samples, context: Context) -> float:
    return samples.mean(name, per="count")


def _by_part(name: str, samples: Samples, context: Context) -> Array:
    return samples.mean_by_part(name, per="count")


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
