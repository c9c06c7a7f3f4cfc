"""Says which of two paired evaluations is better by one metric, and on which samples."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.resampling import Interval
from aggregator.analysis.slices import Slice, group_rows
from aggregator.analysis.worst import SampleScores, leading_first, own_scores, score_singly
from aggregator.results.directions import directions_of, higher_is_better
from writer.format.arrays import Array
from writer.format.columns import DRAW
from writer.format.recipes import owner_of
from writer.format.result_text import format_interval, format_number

Better = Literal["a", "b"] | None


@dataclass(frozen=True)
class Contest:
    """One metric, on rows that are paired by their place in `a` and `b`.

    `sign` is 1 if higher is better, -1 if lower is, and 0 if nothing says which.
    """

    key: str
    sign: int
    a: Subset
    b: Subset

    @staticmethod
    def of(a: Subset, b: Subset, keys: Collection[str]) -> Contest | None:
        """Takes the leading one of `keys`. To look at the values would favour a chance win."""
        key = next((one for one in leading_first(a.rescorer, b.rescorer) if one in keys), None)
        if key is None:
            return None
        owner = owner_of(key, {one.key for one in a.metrics})
        a, b = (
            side._replace(metrics=[one for one in side.metrics if one.key == owner])
            for side in (a, b)
        )
        said = (directions_of(s.rescorer.result, s.rescorer.settings).get(key) for s in (a, b))
        return Contest(key, next((1 if one else -1 for one in said if one is not None), 0), a, b)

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

    def slices(self, by: str, bootstrap: Bootstrap, may_differ: Array) -> list[Slice]:
        """Compares within each of A's values of a column. Raises `InputError`."""
        found = []
        for value, places, part in _parts(self, by):
            in_a, in_b = (side.score().get(self.key) for side in (part.a, part.b))
            interval = bootstrap.of_differences(part.a, part.b, may_differ[places])[0].get(self.key)
            difference = None if in_a is None or in_b is None else in_b - in_a
            row = {"a": in_a, "b": in_b, "difference": difference, "interval": interval}
            found.append({"value": value, **row, "better": self.better(interval), **_counts(part)})
        return found


def fixed_and_broken(contest: Contest) -> tuple[Array, Array] | None:
    """Finds the places of all the samples that do better in B, and worse, by most change.

    It gives None if the metric has no direction, or no value for each sample.
    """
    a, b = (
        own_scores(side.rescorer, side.metrics[0], side.positions)
        if contest.sign and [one.key for one in side.metrics] == [contest.key]
        else None
        for side in (contest.a, contest.b)
    )
    found = _flips(contest.a, a, b, contest.sign)
    return found and (found.fixed, found.broken)


class Flips(NamedTuple):
    """Each side's own values, and the places that do better in B, and worse, by most change."""

    a: SampleScores
    b: SampleScores
    fixed: Array
    broken: Array


def flips_of(contest: Contest) -> Flips | None:
    """Finds what `fixed_and_broken` does. Where that has none, the task's measure stands in."""
    if not (contest.a.metrics and contest.b.metrics):
        return None
    a, b = (score_singly(s.rescorer, s.positions, s.metrics[0].key) for s in (contest.a, contest.b))
    if a and a.measure != contest.key:
        sign = {True: 1, False: -1, None: 0}[higher_is_better(a.planned)]
        return _flips(contest.a, a, b, sign)
    return _flips(contest.a, a, b, contest.sign)


def over_draws(rows: Subset, a: SampleScores, b: SampleScores) -> tuple[SampleScores, SampleScores]:
    """Averages each id's draws, which are not pairs. The mean is put at a draw that shows it."""
    is_by_draw = DRAW in rows.rescorer.keys and not (a.is_grouped or b.is_grouped)
    if not (is_by_draw and (ids := rows.rescorer.groups(rows.positions))):
        return a, b
    codes = np.repeat(np.arange(len(ids)), ids.sizes)
    with np.errstate(invalid="ignore"):
        means = [
            np.bincount(codes, np.where(np.isnan(one.values), 0, one.values))
            / np.bincount(codes, ~np.isnan(one.values))
            for one in (a, b)
        ]
        # The same values in another order may round to another sum.
        means[1] = np.where(np.isclose(means[0], means[1], rtol=1e-12, atol=0), *means)
        agreement = (b.values - a.values) * np.sign(means[1] - means[0])[codes]
    places = np.lexsort((-agreement, codes))[ids.starts]
    values = np.full((2, len(codes)), np.nan)
    values[:, places] = means
    a, b = (
        replace(one, values=own, places=places, out_of=len(ids), is_grouped=True)
        for one, own in zip((a, b), values, strict=True)
    )
    return a, b


def _flips(rows: Subset, a: SampleScores | None, b: SampleScores | None, sign: int) -> Flips | None:
    if not (sign and a and b and (a.measure, a.out_of) == (b.measure, b.out_of)):
        return None
    a, b = over_draws(rows, a, b)
    with np.errstate(invalid="ignore"):
        gains = sign * (b.values - a.values)
    order = np.argsort(-np.abs(gains), kind="stable")
    return Flips(a, b, order[gains[order] > 0], order[gains[order] < 0])


def _counts(contest: Contest) -> Slice:
    fixed, broken = map(len, found) if (found := fixed_and_broken(contest)) else (None, None)
    samples = contest.a.rescorer.count_samples(contest.a.positions)
    return {"samples": samples, "fixed": fixed, "broken": broken}


def _parts(contest: Contest, by: str) -> Iterator[tuple[Any, Array, Contest]]:
    """Gives each value of a column, the places that have it, and the contest on those."""
    place = np.full(len(contest.a.rescorer.kept), -1)
    place[contest.a.positions] = np.arange(len(contest.a.positions))
    for value, positions in group_rows(contest.a.rescorer, by):
        if len(shared := place[positions][place[positions] >= 0]):
            a, b = (s._replace(positions=s.positions[shared]) for s in (contest.a, contest.b))
            yield value, shared, replace(contest, a=a, b=b)
