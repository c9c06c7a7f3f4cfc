"""Decides from copies of stored samples whether the model, the prompt or the data has changed.

A sample that is done twice more has three copies. Where just one of them differs and nothing has
changed, that is the stored one a third of the time, however noisy the model is.
"""

from __future__ import annotations

import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.columns import DRAW, PRED, Role, leaf_of, roles_along
from writer.format.equality import differing_copies
from writer.format.records import Layout
from writer.format.resumable.ids import Id

# Each of a sample's columns, as an array of one value.
Copy = dict[str, pa.Array]

_FALSE_ALARM = 1e-4


class Stored(NamedTuple):
    """A stored sample, the ids of its batch, and the spare columns that its worker never varied.

    `batch` is None if the caller has no room for it, and so cannot do it again as it was.
    """

    copy: Copy
    batch: list[Id] | None
    constant: Collection[str]


class Tally(NamedTuple):
    """In one column: the samples whose stored copy alone differs, and counts of the other kinds."""

    column: str
    changed: list[Id]
    new_is_odd: int
    all_differ: int
    compared: int


class Evidence:
    """The copies of some `stored` samples. `peers` is how many workers may be checking too.

    `columns` are those to compare. With None, all are but a spare one that no worker varies.
    """

    def __init__(
        self, stored: Mapping[Id, Stored], columns: Collection[str] | None, peers: int
    ) -> None:
        self.stored, self._named, self._alarm = stored, columns, _FALSE_ALARM / peers
        self.copies = defaultdict[Id, list[Copy]](list)
        self.layout: Layout | None = None

    @property
    def fewest_to_refuse(self) -> int:
        """How many changed samples it takes, if the new copies never differ."""
        return math.ceil(-math.log(self._alarm, 3))

    def add(self, sample: Id, copy: Copy, layout: Layout) -> None:
        self.layout = layout
        if sample in self.stored and has_answer(copy):
            self.copies[sample].append(copy)

    def all_agree(self) -> bool:
        return not any(
            self.differ(name, sample, self.stored[sample].copy, copy)
            for name in self._columns()
            for sample, copies in self.copies.items()
            for copy in copies
        )

    def tallies(self) -> list[Tally]:
        return [self._tally(name) for name in self._columns()]

    def is_suggestive(self) -> bool:
        return any(2 * len(one.changed) > one.new_is_odd for one in self.tallies())

    def proof(self) -> Tally | None:
        """The column whose stored copies are the odd ones out more often than chance allows."""
        tallies = [one for one in self.tallies() if one.changed or one.new_is_odd]
        alarm = self._alarm / max(1, sum(one.new_is_odd > 0 for one in tallies))
        return next(
            (one for one in tallies if _chance_of(len(one.changed), one.new_is_odd) <= alarm), None
        )

    def plain_change(self) -> Tally | None:
        """For too few samples to prove it: half of them have changed, and nothing is noisy."""
        tallies = self.tallies()
        if any(one.new_is_odd or one.all_differ for one in tallies):
            return None
        return next(
            (one for one in tallies if one.changed and 2 * len(one.changed) >= one.compared), None
        )

    def differ(self, name: str, sample: Id, first: Copy, second: Copy) -> bool:
        assert self.layout is not None
        kind = self.layout.columns[name]
        pair = (arrays.conform(one[name], column_types.to_arrow(kind)) for one in (first, second))
        # In a smaller batch than before, 16-bit arithmetic may round another way every time.
        return bool(
            differing_copies(name, kind, *pair, may_be_half=not self.stored[sample].batch)[0]
        )

    def show(self, tally: Tally) -> str:
        sample, shorten = tally.changed[0], reprlib.Repr()
        shorten.maxstring = shorten.maxother = 200
        was, now = (
            one[tally.column][0].as_py()
            for one in (self.stored[sample].copy, self.copies[sample][0])
        )
        if isinstance(was, str) and isinstance(now, str):  # from just before where they part
            same = next(
                (at for at, (a, b) in enumerate(zip(was, now, strict=False)) if a != b),
                min(len(was), len(now)),
            )
            was, now = (
                "..." * (same > 60) + text[max(0, same - 60) :][:190] for text in (was, now)
            )
        return (
            f"Of {tally.compared} samples that were done again, {len(tally.changed)} now have "
            f"another {tally.column!r}, every time. For id {sample!r} it was {shorten.repr(was)}, "
            f"and is now {shorten.repr(now)}."
        )

    def _columns(self) -> Sequence[str]:
        if self.layout is None or not self.copies:
            return []
        names = [name for name in self.layout.columns if name != DRAW]
        if self._named is not None:
            return [name for name in names if is_named(name, self._named)]
        names = [name for name in names if not self._is_of_the_worker(name)]
        return sorted(names, key=lambda name: roles_along(name) == {Role.SPARE})

    def _is_of_the_worker(self, name: str) -> bool:
        if not all(name in self.stored[sample].constant for sample in self.copies):
            return False
        first, *others = (copy[name] for copies in self.copies.values() for copy in copies)
        return all(first.equals(other) for other in others)

    def _tally(self, name: str) -> Tally:
        changed, new_is_odd, all_differ = [], 0, 0
        twice = {sample: copies for sample, copies in self.copies.items() if len(copies) > 1}
        for sample, (first, second, *_) in twice.items():
            is_new = [
                self.differ(name, sample, self.stored[sample].copy, one) for one in (first, second)
            ]
            if self.differ(name, sample, first, second):
                all_differ += all(is_new)
                new_is_odd += not all(is_new)
            elif all(is_new):
                changed.append(sample)
        return Tally(name, changed, new_is_odd, all_differ, len(twice))


def has_answer(copy: Copy) -> bool:
    """A `pred` of None stands for a request that failed, which says nothing of the model."""
    return not any(leaf_of(name) == PRED and one.null_count for name, one in copy.items())


def is_named(column: str, names: Collection[str]) -> bool:
    return any(column == name or column.startswith(f"{name}/") for name in names)


def _chance_of(stored_is_odd: int, new_is_odd: int) -> float:
    """The binomial tail: the chance of so many odd stored copies, or more, with nothing changed."""
    total = stored_is_odd + new_is_odd
    return float(
        sum(math.comb(total, k) * 2 ** (total - k) for k in range(stored_is_odd, total + 1))
        / 3**total
    )
