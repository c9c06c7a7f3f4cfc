"""Seeded percentile bootstrap intervals, equal to `scipy.stats.bootstrap`'s for the same seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from aggregator.analysis.resampling import Resample, Resampling
from aggregator.parallel import map_in_threads, map_in_turn
from aggregator.settings import OnProgress, ignore_progress
from writer.format.arrays import Array

TAIL = 0.025
_ROWS_PER_TASK = 1 << 19

Statistic = Callable[[Resample], Mapping[str, float | None]]
Interval = list[float] | None


@dataclass(frozen=True)
class Bootstrap:
    """Resamples the samples, or the values of the column `by`, to find each metric's interval."""

    resamples: int = 1000
    seed: int = 0
    on_progress: OnProgress = ignore_progress
    by: str | None = None

    def intervals(
        self, statistic: Statistic, resampling: Resampling, *, in_threads: bool
    ) -> dict[str, Interval]:
        """Computes 95% intervals. One is None if its metric is undefined on any resample."""
        values: dict[str, list[float | None]] = {}
        done = 0
        for batch in (map_in_threads if in_threads else map_in_turn)(
            lambda drawn: [statistic(resampling.resample(one)) for one in drawn],
            self._resample_batches(resampling),
        ):
            for found in batch:
                for key, value in found.items():
                    values.setdefault(key, []).append(value)
            done += len(batch)
            self.on_progress("Resampling", done, self.resamples)
        # Drawing within strata shows too little variance, so the tails move out to make it up.
        normal, shown = NormalDist(), 1 - resampling.variance_lost
        tail = TAIL if shown == 1 else normal.cdf(normal.inv_cdf(TAIL) / shown**0.5)
        return {key: self._interval(found, tail) for key, found in values.items()}

    def _resample_batches(self, resampling: Resampling) -> Iterator[Array]:
        random = np.random.default_rng(self.seed)
        per_task = max(1, min(50, _ROWS_PER_TASK // resampling.size))
        for done in range(0, self.resamples, per_task):
            yield resampling.draw(random, min(per_task, self.resamples - done))

    def _interval(self, values: list[float | None], tail: float) -> Interval:
        defined = [value for value in values if value is not None]
        if len(defined) < self.resamples:
            return None
        return list(np.quantile(defined, (tail, 1 - tail)).tolist())
