"""Decides from copies of stored samples whether the model, the prompt or the data has changed.

A sample that is done twice more has three copies. Where just one of them differs and nothing has
changed, that is the stored one a third of the time, however noisy the model is.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from writer.format import arrays, column_types
from writer.format.columns import DRAW, PRED, Role, leaf_of, roles_along
from writer.format.equality import differing_copies
from writer.format.records import Layout
from writer.format.resumable.ids import Id

# Each of a sample's columns, as an array of one value.
Copy = dict[str, pa.Array]

_FALSE_ALARM = 1e-4
AT_A_TIME = 8


class Stored(NamedTuple):
    """A stored sample, the ids of its batch, and the spare columns that its worker never varied.

    `batch` is None if the caller has no room for it, and so cannot do it again as it was.
    """

    copy: Copy
    batch: list[Id] | None
    constant: Collection[str]


class Tally(NamedTuple):
    """In one column: the samples whose stored copy alone differs, and whether new ones differ."""

    column: str
    changed: list[Id]
    new_is_odd: int
    varies: bool
    compared: int


class Evidence:
    """The copies of some `stored` samples. `peers` is how many workers may be checking too.

    `columns` are those to compare. With None, all are but a spare one that no worker varies.
    `one_by_one` says that the caller's batches are too small to be grouped in another way.
    """

    def __init__(
        self,
        stored: Mapping[Id, Stored],
        columns: Collection[str] | None,
        peers: int,
        *,
        one_by_one: bool = False,
    ) -> None:
        self.stored, self._named, self._alarm = stored, columns, _FALSE_ALARM / peers
        self._one_by_one = one_by_one
        self.copies = defaultdict[Id, list[Copy]](list)
        self.layout: Layout | None = None

    @property
    def fewest_to_refuse(self) -> int:
        """How many changed samples it takes, if the new copies never differ."""
        return math.ceil(-math.log(self._alarm, 3))

    @property
    def scheduled(self) -> int:
        """How many samples a fixed schedule needs, to notice a change in half the outputs."""
        return 4 * (self.fewest_to_refuse - 1)

    def add(self, sample: Id, copy: Copy, layout: Layout) -> None:
        self.layout = layout
        if sample in self.stored and has_answer(copy):
            self.copies[sample].append(copy)

    def shows_no_change(self) -> bool:
        return len(self.copies) >= min(AT_A_TIME, len(self.stored)) and self.all_agree()

    def has_enough_pairs(self, wanted: int) -> bool:
        """Tells whether half of so many samples have two new copies. Some requests may fail."""
        pairs = sum(len(copies) > 1 for copies in self.copies.values())
        return 2 * pairs >= min(wanted, len(self.stored))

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
        """Tells whether the stored copy is the odd one out in over a third of the cases."""
        return any(2 * len(one.changed) > one.new_is_odd for one in self.tallies())

    def proof(self) -> Tally | None:
        """The column whose stored copies are the odd ones out more often than chance allows."""
        tallies = [one for one in self.tallies() if one.changed or one.new_is_odd]
        alarm = self._alarm / max(1, sum(one.new_is_odd > 0 for one in tallies))
        return next(
            (one for one in tallies if _chance_of(len(one.changed), one.new_is_odd) <= alarm), None
        )

    def plain_change(self) -> Tally | None:
        """For too few samples to prove it: a column that never varies, and half of it has changed.

        If another column varies, this one may be steady by chance, so all of it must have changed.
        """
        tallies = self.tallies()
        steady = [one for one in tallies if one.changed and not one.varies]
        share = 1 if any(one.varies for one in tallies) else 0.5
        return next((one for one in steady if len(one.changed) >= share * one.compared), None)

    def differ(self, name: str, sample: Id, first: Copy, second: Copy) -> bool:
        assert self.layout is not None
        kind = self.layout.columns[name]
        a, b = (arrays.conform(one[name], column_types.to_arrow(kind)) for one in (first, second))
        if not differing_copies(name, kind, a, b)[0]:
            return False
        if self.stored[sample].batch:
            return True
        # In a smaller batch than before, padding and 16-bit rounding may differ every time.
        may_be_half = self._one_by_one or _was_half_precision(a)
        return bool(differing_copies(name, kind, a, b, may_be_half=may_be_half)[0]) and not (
            _same_inside_padding(a[0].as_py(), b[0].as_py())
        )

    def show(self, tally: Tally) -> str:
        sample = tally.changed[0]
        was, now = (
            repr(one[tally.column][0].as_py())
            for one in (self.stored[sample].copy, self.copies[sample][0])
        )
        same = sum(takewhile(bool, map(str.__eq__, was, now)))
        start = max(0, same - 60)  # just before they part
        was, now = (
            "..." * (start > 0) + text[start : start + 200] + "..." * (len(text) > start + 200)
            for text in (was, now)
        )
        return (
            f"Of {tally.compared} samples that were done again, {len(tally.changed)} now have "
            f"another {tally.column!r}, every time. For id {sample!r} it was {was}, and is "
            f"now {now}."
        )

    def show_shortfall(self) -> str:
        counts = [len(copies) for copies in self.copies.values()]
        return (
            f"Of the samples that were done before and yielded again, {len(counts)} were logged "
            f"with an answer, and {sum(count > 1 for count in counts)} of those twice."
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
        changed, new_is_odd, varies = [], 0, False
        twice = {sample: copies for sample, copies in self.copies.items() if len(copies) > 1}
        for sample, (first, second, *later) in twice.items():
            stored = self.stored[sample].copy
            is_new = all(self.differ(name, sample, stored, one) for one in (first, second))
            if self.differ(name, sample, first, second):
                new_is_odd, varies = new_is_odd + (not is_new), True
            elif is_new:
                changed.append(sample)
            varies = varies or any(self.differ(name, sample, first, one) for one in later)
        return Tally(name, changed, new_is_odd, varies, len(twice))


def has_answer(copy: Copy) -> bool:
    """A `pred` of None stands for a request that failed, which says nothing of the model."""
    return not any(leaf_of(name) == PRED and one.null_count for name, one in copy.items())


def is_named(column: str, names: Collection[str]) -> bool:
    return any(column == name or column.startswith(f"{name}/") for name in names)


def _was_half_precision(value: pa.Array) -> bool:
    """Tells whether floats have no more digits than 16 bits hold, as after `logits.float()`."""
    if (numbers := arrays.regular_array(value)) is None or numbers.dtype.kind != "f":
        return False
    digits = np.ldexp(np.frexp(numbers[np.isfinite(numbers)])[0], 11)
    return bool((digits == np.round(digits)).all())


def _same_inside_padding(first: object, second: object) -> bool:
    """Tells whether one list of tokens, less the repeats at its ends, lies inside the other."""
    if not (isinstance(first, list) and isinstance(second, list)):
        return False
    shorter, longer = sorted([first, second], key=len)
    core = [one for _, run in [(key, [*run]) for key, run in groupby(shorter)][1:-1] for one in run]
    if not (core and all(isinstance(one, int) for one in core)):
        return False
    return any(longer[at : at + len(core)] == core for at in range(len(longer)))


def _chance_of(stored_is_odd: int, new_is_odd: int) -> float:
    """The binomial tail: the chance of so many odd stored copies, or more, with nothing changed."""
    total = stored_is_odd + new_is_odd
    return float(
        sum(math.comb(total, k) * 2 ** (total - k) for k in range(stored_is_odd, total + 1))
        / 3**total
    )
