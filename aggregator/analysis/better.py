"""Says which of two paired evaluations is better by the leading metric, and on which samples."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.means import own_values
from aggregator.analysis.resampling import Interval
from aggregator.analysis.slices import Slice, group_rows
from aggregator.metrics.definition import Undefined
from aggregator.results.leading import contenders_of
from aggregator.settings import Settings
from writer.format.arrays import Array
from writer.format.recipes import owner_of
from writer.format.result_text import format_interval, format_number

Better = Literal["a", "b"] | None


@dataclass(frozen=True)
class Contest:
    """The leading metric, on rows that are paired by their place in `a` and `b`.

    `sign` is 1 if higher is better, -1 if lower is, and 0 if nothing says which.
    """

    key: str
    sign: int
    a: Subset
    b: Subset

    @staticmethod
    def of(a: Subset, b: Subset, keys: Collection[str], settings: Settings) -> Contest | None:
        """Chooses among `keys` without looking at the values, which would favour a chance win."""
        results = [side.rescorer.result for side in (a, b)]
        if settings.metrics:  # what is asked for now comes before what the jobs named
            results = [replace(one, named=[]) for one in results]
        found = [one for result in results for one in contenders_of(result, settings)]
        found.sort(key=lambda one: not one.is_named)
        signs = [(one.key, 1 if one.higher_is_better else -1) for one in found]
        for key, sign in [*signs, *((key, 0) for key in a.rescorer.result.metrics)]:
            if key in keys:
                owner = owner_of(key, {one.key for one in a.metrics})
                a, b = (
                    side._replace(metrics=[one for one in side.metrics if one.key == owner])
                    for side in (a, b)
                )
                return Contest(key, sign, a, b)
        return None

    def better(self, interval: Interval) -> Better:
        if not (self.sign and interval) or interval[0] <= 0 <= interval[1]:
            return None
        return "b" if interval[0] * self.sign > 0 else "a"

    def answer(self, row: dict[str, Any], p_value: float | None) -> str:
        """Puts the metric's row of the comparison into a sentence."""
        if row["difference"] is None:
            return f"Neither is called better, since {self.key} has no paired difference."
        said = f"A and B are not told apart by {self.key}"
        if side := self.better(row["interval"]):
            said = f"{side.upper()} is better by {self.key}"
        elif not (self.sign and row["interval"]):
            lacks = "interval" if self.sign else "direction"
            said = f"Neither is called better, since {self.key} has no {lacks}"
        surely = f", 95% interval {format_interval(row['interval'])}" if row["interval"] else ""
        if p_value is not None:
            surely += ", p < 0.0001" if p_value < 1e-4 else f", p = {p_value:.3g}"
        a, b, difference = (format_number(row[name]) for name in ("a", "b", "difference"))
        return f"{said}: A {a}, B {b}. On the shared samples B - A is {difference}{surely}."

    def fixed_and_broken(self) -> tuple[Array, Array] | None:
        """Finds A's positions of the samples that do better in B, and worse, by most change."""
        a, b = (_own_values(side, self.key) for side in (self.a, self.b))
        if not (self.sign and a and b and np.array_equal(a[1], b[1])):
            return None
        with np.errstate(invalid="ignore"):
            gains = self.sign * (b[0] - a[0])
        order = np.argsort(-np.abs(gains), kind="stable")
        positions, gains = self.a.positions[a[1]][order], gains[order]
        return positions[gains > 0], positions[gains < 0]

    def slices(self, by: str, bootstrap: Bootstrap, may_differ: Array) -> list[Slice]:
        """Compares within each of A's values of a column. Raises `InputError`."""
        place = np.full(len(self.a.rescorer.kept), -1)
        place[self.a.positions] = np.arange(len(self.a.positions))
        return [
            {"value": value, **self._within(shared, bootstrap, may_differ[shared])}
            for value, positions in group_rows(self.a.rescorer, by)
            if len(shared := place[positions][place[positions] >= 0])
        ]

    def _within(self, places: Array, bootstrap: Bootstrap, may_differ: Array) -> Slice:
        a, b = (side._replace(positions=side.positions[places]) for side in (self.a, self.b))
        in_a, in_b = (side.score().get(self.key) for side in (a, b))
        interval = bootstrap.of_differences(a, b, may_differ)[0].get(self.key)
        changed = Contest(self.key, self.sign, a, b).fixed_and_broken()
        return {
            "samples": a.rescorer.count_samples(a.positions),
            "a": in_a,
            "b": in_b,
            "difference": None if in_a is None or in_b is None else in_b - in_a,
            "interval": interval,
            "better": self.better(interval),
            "fixed": len(changed[0]) if changed else None,
            "broken": len(changed[1]) if changed else None,
        }


def _own_values(side: Subset, key: str) -> tuple[Array, Array] | None:
    """Gives each sample's value, and the place of its first row, since rows may be pooled."""
    planned = next((one for one in side.metrics if one.key == key), None)
    if planned is None:
        return None
    samples = side.rescorer.select([planned], side.positions)(planned)
    if isinstance(samples, Undefined) or not (own := own_values(planned, samples)):
        return None
    if planned.pooling is None:
        return own.values, np.arange(len(side.positions))
    groups = side.rescorer.key_columns[planned.pooling.group].take(side.positions)
    return own.values, np.unique(groups.codes, return_index=True)[1]
