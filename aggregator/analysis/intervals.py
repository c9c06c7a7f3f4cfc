"""Seeded percentile bootstrap intervals, equal to `scipy.stats.bootstrap`'s for the same seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from aggregator.metrics.groups import Groups
from aggregator.parallel import map_in_threads, map_in_turn
from aggregator.settings import OnProgress, ignore_progress
from writer.format.arrays import Array

_TAILS = (0.025, 0.975)
_ROWS_PER_TASK = 1 << 19

# From positions among the samples, and the groups that those were drawn as, to each metric's value.
Statistic = Callable[[Array, Groups | None], Mapping[str, float | None]]
Interval = list[float] | None


@dataclass(frozen=True)
class Bootstrap:
    """Resamples the samples, or their groups, to find each metric's interval."""

    resamples: int = 1000
    seed: int = 0
    on_progress: OnProgress = ignore_progress

    def intervals(
        self, statistic: Statistic, rows: int, groups: Groups | None, *, in_threads: bool
    ) -> dict[str, Interval]:
        """Computes 95% intervals. One is None if its metric is undefined on any resample."""
        if not rows:
            return {}
        values: dict[str, list[float | None]] = {}
        done = 0
        batches = self._resample_batches(rows if groups is None else len(groups))

        def score(drawn: Array) -> Mapping[str, float | None]:
            return statistic(drawn, None) if groups is None else statistic(*groups.take(drawn))

        for batch in (map_in_threads if in_threads else map_in_turn)(
            lambda resamples: list(map(score, resamples)), batches
        ):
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
