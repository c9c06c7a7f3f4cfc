"""Works out which sample each row of a collated batch holds.

It compares what the collate function was given with what it returned, and never calls it again.
A second call would change a random or stateful function's later batches.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from writer.loader import matching
from writer.loader.fields import Column, Path, columns_of_batch, columns_of_samples
from writer.loader.matching import Sources
from writer.loader.padding import fits_order


@dataclass(frozen=True)
class Finding:
    """What one batch shows. With neither field set, the rows are the samples in their order."""

    # The sample that each row holds, where that is certain and not the order given.
    order: list[int] | None = None
    # "ambiguous", "repeats", "restorable" or "suspected"
    problem: str | None = None


@dataclass(frozen=True)
class _Match:
    """A part of the batch whose rows all come from one field of the samples."""

    part: Path
    field: Path
    rows: Column
    sources: Sources
    is_distinctive: bool


# The evidence that labels must add up to. Chance gives it once in about 4,000 tries.
_ENOUGH_BITS = 12
_MAX_SEEN = 256


class RowOrder:
    """Compares one collate function's batches with their samples, and remembers what it saw."""

    def __init__(self) -> None:
        self._unrelated: set[tuple[Path, Path]] = set()
        self._moved: set[tuple[Path, Path]] = set()
        self._bits = Counter[Any]()
        self._seen = defaultdict[Path, set[str | bytes]](set)
        self._moves_rows = False
        self.is_in_doubt = False

    def find(self, samples: Sequence[Any], afterwards: Sequence[Any], batch: Any) -> Finding:
        """`afterwards` is the list of samples as the collate function left it."""
        self.is_in_doubt = any(self._bits[pair] > 0 for pair in self._moved - self._unrelated)
        fields = dict(columns_of_samples(samples))
        fields.update(_lengths(fields))
        parts = dict(columns_of_batch(batch, len(samples)))
        # A list at the top holds either samples or columns, and the contents say which.
        listed = {path: ways for path, ways in parts.items() if path[:1] == (...,)}
        if any(
            one.is_distinctive or matching.may_be_unique(fields[one.field])
            for one in self._matches(fields, listed, len(samples))
        ):
            parts = listed
        else:
            parts = {path: ways for path, ways in parts.items() if path not in listed}
        has_row_each = _has_row_each(parts, len(samples))
        matches = self._matches(fields, parts, len(samples))
        new = [ways for path, ways in parts.items() if all(one.part != path for one in matches)]
        unexplained = [ways for ways in new if not (ways and matching.are_equal(list(ways[0])))]
        matches = _informative(matches, len(samples))
        strong = _by_part(one for one in matches if one.is_distinctive)
        weak = _by_part(one for one in matches if not one.is_distinctive)
        moved = _moved_in_place(samples, afterwards, has_row_each)
        if moved and all(_agree([moved, one]) for one in strong or weak):
            # The function may have sorted its list for another purpose, so the rows must show it.
            followed = _rows_follow(moved, strong or weak, fields, parts, len(samples))
            if followed is None and not self._moves_rows:
                return Finding(problem="suspected")
            if followed is False:
                return Finding()
            strong.insert(0, moved)
        elif not strong and self._moves_rows:
            strong, weak = weak, []
        elif not strong and not new and (agreed := weak and _agree(weak)):
            # Nothing but labels. One column may have been relabelled, but hardly two alike.
            has_second_sign = len(weak) > 1 or (
                len(fields) > len(parts) > 1  # what is left out may be the key of a sort
                and not any(matching.may_be_unique(one.rows) for one in matches)
            )
            if len(agreed) != len(samples) or (has_second_sign and matching.uses_each_once(agreed)):
                strong, weak = weak, []
            elif _is_lone_move(agreed, fields, matches):
                return Finding(problem="suspected")
        if not strong:
            return self._weigh(matches, fields, parts, len(samples))
        sources = _agree(strong)
        if sources is None:  # parts in different orders, as mixup and in-batch negatives give
            return Finding()
        for one in weak:
            if self._moves_rows or not matching.is_in_order(sources, len(samples)):
                sources = _agree([sources, one]) or sources
        if matching.is_in_order(sources, len(samples)):
            return Finding()
        if len(sources) > len(samples):
            return Finding(problem="repeats")
        sources = matching.narrowed(sources)
        order = matching.assigned(sources)
        if len(set(order)) < len(order) and unexplained and not moved:
            return Finding()  # masking can make a row look like a shorter sample
        if any(_lists_order(ways[0], order) for ways in unexplained if ways) or any(
            matching.is_in_order(one, len(samples)) and not _agree([sources, one]) for one in weak
        ):
            return Finding(problem="restorable")
        self._moves_rows = True
        if unexplained and not all(_are_alike(one, fields) for one in set(sources)):
            return Finding(problem="ambiguous")
        return Finding(order)

    def _matches(
        self, fields: Mapping[Path, Column], parts: Mapping[Path, list[Column]], count: int
    ) -> list[_Match]:
        found, has_row_each = [], _has_row_each(parts, count)
        for field, values in fields.items():
            is_distinctive = matching.is_distinctive(values)
            may_be_unique = not is_distinctive and matching.may_be_unique(values)
            if may_be_unique and len(self._seen[field]) < _MAX_SEEN:
                self._seen[field] |= matching.distinct(values)
            for part, ways in parts.items():
                if not is_distinctive and (field, part) in self._unrelated:
                    continue
                for rows in ways:
                    fits = len(rows) == count or not has_row_each
                    if fits and (sources := matching.sources_of(rows, values)):
                        proves = is_distinctive or (may_be_unique and _is_proof(sources, values))
                        found.append(_Match(part, field, rows, sources, proves))
                        break
                else:
                    self._unrelated.add((field, part))
        # Two columns of labels can each match the other, so a shared name decides.
        named = {one.part for one in found if _share_a_name(one)}
        found = [one for one in found if one.part not in named or _share_a_name(one)]
        # Where time comes first, there may be a row for each sample after all.
        rows_in = Counter(len(one.rows) for one in found)
        usual = count if count in rows_in else max(rows_in, key=rows_in.__getitem__, default=0)
        return [one for one in found if len(one.rows) == usual]

    def _weigh(
        self,
        matches: Sequence[_Match],
        fields: Mapping[Path, Column],
        parts: Mapping[Path, list[Column]],
        count: int,
    ) -> Finding:
        """Adds up signs that chance could give in one batch, but not in one after another."""
        bits = 0.0
        if not any(_shows_order(one, count) for one in matches):
            kept = {one.field for one in matches if matching.is_in_order(one.sources, count)}
            moved = {}
            for one in matches:
                if len(set(matching.assigned(one.sources))) < len(one.rows):
                    self._unrelated.add((one.field, one.part))
                    values = fields[one.field]
                    if matching.may_be_unique(values) and matching.are_too_many_for_labels(values):
                        bits += _ENOUGH_BITS  # a sample may have replaced another
                elif one.field not in kept:
                    self._bits[one.field, one.part] += _bits_in_match(
                        one.rows, len(self._seen[one.field])
                    )
                    self._moved.add((one.field, one.part))
                    moved[one.part] = one
            bits += sum(self._bits[one.field, one.part] for one in moved.values())
            bits += self._bits_in_sorted_texts(fields, parts, count)
        self.is_in_doubt |= bits > 0
        return Finding(problem="suspected" if bits >= _ENOUGH_BITS else None)

    def _bits_in_sorted_texts(
        self, fields: Mapping[Path, Column], parts: Mapping[Path, list[Column]], count: int
    ) -> float:
        """The evidence that rows of tokens are sorted by length, and that their texts were not."""
        texts = [one for one in fields.values() if all(isinstance(text, str) for text in one)]
        sizes = np.array([sum(len(column[at]) for column in texts) for at in range(count)])
        most = 0.0
        for part, ways in parts.items():
            if not texts or len(ways) != 2 or len(ways[0]) != count or ways[0][0].ndim != 1:
                continue
            lengths = np.array([np.count_nonzero(row) for row in ways[0]])
            for sign in (1, -1):
                if (sign * np.diff(lengths) < 0).any():
                    self._bits[part, sign] = -(10**9)  # a sort would hold in every batch
                elif ((sizes[:, None] > 1.5 * sizes) & (lengths[:, None] < lengths)).any():
                    self._bits[part, sign] += round(_bits_in_order(lengths.tolist()))
                    most = max(most, self._bits[part, sign])
        return most


def _lengths(fields: Mapping[Path, Column]) -> dict[Path, Column]:
    """The lengths of the arrays that differ in length, which a batch often lists."""
    return {
        (*path, len): [np.asarray(len(value)) for value in values]
        for path, values in fields.items()
        if all(getattr(value, "ndim", 0) for value in values) and len(set(map(len, values))) > 1
    }


def _informative(matches: Sequence[_Match], count: int) -> list[_Match]:
    """Leaves out the parts whose every row could have come from any sample."""
    blank = [one for one in matches if all(len(some) == count for some in one.sources)]
    return [
        one
        for one in matches
        if not any(
            one is other or (one.part == other.part and not one.is_distinctive) for other in blank
        )
    ]


def _is_proof(sources: Sources, values: Column) -> bool:
    """Whether no relabelling, such as `1 - p`, `lower` or `clamp`, explains a match of values."""
    return (
        len(sources) != len(values)
        or matching.is_in_order(sources, len(values))
        or (matching.uses_each_once(sources) and matching.are_too_many_for_labels(values))
    )


def _is_lone_move(
    sources: Sources, fields: Mapping[Path, Column], matches: Sequence[_Match]
) -> bool:
    """Whether a column changed places, and is not a lone flag, which may have been inverted."""
    if matching.is_in_order(sources, len(sources)) or not matching.uses_each_once(sources):
        return False
    rows = (row for one in matches for row in one.rows)
    return len(fields) > 1 or any(isinstance(r, str | bytes) or (r > 1).any() for r in rows)


def _rows_follow(
    moved: Sources,
    matched: Sequence[Sources],
    fields: Mapping[Path, Column],
    parts: Mapping[Path, list[Column]],
    count: int,
) -> bool | None:
    """Whether the rows are in the order that the list was left in. None if they do not show it."""
    if len(moved) != count or not all(matching.is_in_order(one, count) for one in matched):
        return True
    if matching.is_in_order(moved, count) or (
        matched and matching.narrowed(_agree(matched) or []) == [{at} for at in range(count)]
    ):
        return False
    rows = [one for ways in parts.values() for one in ways if len(one) == count]
    sizes = [values for path, values in fields.items() if path[-1:] == (len,)]
    fits_moved = fits_order(rows, sizes, matching.assigned(moved))
    return None if fits_moved == fits_order(rows, sizes, range(count)) else fits_moved


def _has_row_each(parts: Mapping[Path, list[Column]], count: int) -> bool:
    return any(len(ways[0]) == count for ways in parts.values() if ways)


def _share_a_name(match: _Match) -> bool:
    return match.part[-1:] == match.field[-1:] and any(isinstance(k, str) for k in match.part[-1:])


def _by_part(matches: Iterable[_Match]) -> list[Sources]:
    """Each part's sources. A part that matches several fields may have come from any of them."""
    found: dict[Path, Sources] = {}
    for one in matches:
        found[one.part] = matching.either(found.get(one.part, one.sources), one.sources)
    return list(found.values())


def _agree(all_sources: Sequence[Sources]) -> Sources | None:
    def join(first: Sources | None, second: Sources | None) -> Sources | None:
        return (
            matching.both(first, second) if first and second and len(first) == len(second) else None
        )

    return reduce(join, all_sources[1:], all_sources[0] or None)


def _moved_in_place(
    samples: Sequence[Any], afterwards: Sequence[Any], has_row_each: bool
) -> Sources | None:
    if len(afterwards) == len(samples):
        if all(map(operator.is_, samples, afterwards)):
            return None
    elif has_row_each:  # the function used up its list
        return None
    at: dict[int, set[int]] = {}
    for position, sample in enumerate(samples):
        at.setdefault(id(sample), set()).add(position)
    if all(id(sample) in at for sample in afterwards):
        return [frozenset(at[id(sample)]) for sample in afterwards]
    return None


def _lists_order(rows: Column, order: list[int]) -> bool:
    """Whether a part is the order itself or its inverse, with which the loop can undo it."""
    if len(rows) != len(order) or any(getattr(row, "ndim", 1) for row in rows):
        return False
    return [row.item() for row in rows] in (order, np.argsort(order).tolist())


def _are_alike(positions: frozenset[int], fields: Mapping[Path, Column]) -> bool:
    return all(matching.are_equal([values[at] for at in positions]) for values in fields.values())


def _shows_order(match: _Match, count: int) -> bool:
    """Whether a match tells every sample apart, and has each in its place."""
    return count > 2 and match.sources == [{at} for at in range(count)]


def _bits_in_match(rows: Column, values_seen: int) -> Any:
    """Roughly how unlikely it is that unrelated values are the same ones as these."""
    if values_seen:
        distinct = len(matching.distinct(rows))
        choices: float = max(distinct, values_seen)
    else:
        numbers = [float(np.nan_to_num(np.sum(row), posinf=0, neginf=0)) for row in rows]
        distinct = len(set(numbers))
        choices = max(distinct, max(numbers) + 1)
    orders = math.lgamma(distinct + 1) / math.log(2)
    return (
        distinct * math.log2(choices)
        - orders
        + (distinct - 1) / 2 * math.log2(len(rows) / distinct)
    )


def _bits_in_order(numbers: list[int]) -> float:
    ties = sum(math.lgamma(count + 1) for count in Counter(numbers).values())
    return (math.lgamma(len(numbers) + 1) - ties) / math.log(2)
