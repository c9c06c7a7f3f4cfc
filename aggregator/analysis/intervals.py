"""Seeded percentile bootstrap intervals, equal to `scipy.stats.bootstrap`'s for the same seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from aggregator.parallel import map_in_threads
from aggregator.settings import OnProgress, ignore_progress
from writer.format.arrays import Array

_TAILS = (0.025, 0.975)
_ROWS_PER_TASK = 1 << 19

# From positions among the samples, and the sizes of their groups, to each metric's value.
Statistic = Callable[[Array, Array | None], Mapping[str, float | None]]
Interval = list[float] | None


@dataclass(frozen=True)
class Bootstrap:
    resamples: int = 1000
    seed: int = 0
    on_progress: OnProgress = ignore_progress

    def intervals(
        self, statistic: Statistic, rows: int, units: Array | None
    ) -> dict[str, Interval]:
        """95% intervals. One is None if its metric is undefined on any resample."""
        if not rows:
            return {}
        values: dict[str, list[float | None]] = {}
        done = 0
        batches = self._resample_batches(rows if units is None else len(units))
        for batch in map_in_threads(lambda b: [statistic(*_expand(d, units)) for d in b], batches):
            for found in batch:
                for key, value in found.items():
                    values.setdefault(key, []).append(value)
            done += len(batch)
            self.on_progress("Resampling", done, self.resamples)
        return {key: self._interval(found) for key, found in values.items()}

    def _resample_batches(self, count: int) -> Iterator[Array]:
        random, per_task = (
            np.random.default_rng(self.seed),
            max(1, min(50, _ROWS_PER_TASK // count)),
        )
        for done in range(0, self.resamples, per_task):
            yield random.integers(count, size=(min(per_task, self.resamples - done), count))

    def _interval(self, values: list[float | None]) -> Interval:
        defined = [value for value in values if value is not None]
        return (
            list(np.quantile(defined, _TAILS).tolist()) if len(defined) == self.resamples else None
        )


def _expand(drawn: Array, units: Array | None) -> tuple[Array, Array | None]:
    """From drawn groups to all their rows."""
    if units is None:
        return drawn, None
    sizes, starts = units[drawn], (np.cumsum(units) - units)[drawn]
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes), sizes
