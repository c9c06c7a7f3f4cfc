"""Puts scored samples in order, from either end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.sample_errors import errors_of
from aggregator.analysis.worst import SampleScores
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array


class Order(NamedTuple):
    """The first few places in `SampleScores.values`.

    `tied` samples have the last one's value, shown or not. `errors` names what broke the ties.
    """

    places: Array
    tied: int = 0
    errors: str | None = None


def first_of(rescorer: Rescorer, scores: SampleScores, count: int, *, highest: bool) -> Order:
    """Finds the highest or lowest samples. Of equal ones, those with more errors come first."""
    defined = np.flatnonzero(~np.isnan(scores.values))
    keys = -scores.values[defined] if highest else scores.values[defined]
    if not (count := min(count, len(keys))):
        return Order(defined)
    cut = np.partition(keys, count - 1)[count - 1]
    places, keys = defined[keys <= cut], keys[keys <= cut]
    _, value_of, sharing = np.unique(keys, return_inverse=True, return_counts=True)
    counts, errors, is_tied = np.zeros(len(places)), None, sharing[value_of] > 1
    samples, rows = rescorer.samples(scores.planned), scores.positions[places[is_tied]]
    if (
        len(rows)
        and not scores.is_grouped
        and not scores.planned.metric.is_users
        and isinstance(samples, Samples)
        and (errors := errors_of(scores.planned, samples))
    ):
        counts[is_tied] = errors.in_each(samples.take(rows), scores.planned.context)
    order = np.lexsort((-counts, keys))[:count]
    return Order(places[order], int(sharing[-1]), errors.noun if errors else None)
