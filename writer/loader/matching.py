"""Finds which samples a batch's rows could have come from, by their contents."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from writer.loader.fields import Column

# For each row, the positions of the samples that it could have come from.
Sources = list[frozenset[int]]

_MAX_COMPARED = 4096  # numbers in one value
_MANY_VALUES, _MANY_CHARACTERS = 8, 100  # among the distinct values of one batch


def sources_of(rows: Column, values: Column) -> Sources | None:
    """Matches rows to values, which may be padded or cut at either end. None if any row is new."""
    given = {at: value for at, value in enumerate(values) if value is not None}
    if not given or not len(rows) or rows[0] is None:
        return None
    if not isinstance(rows[0], np.ndarray):
        texts = defaultdict(set)
        for at, value in given.items():
            if not isinstance(value, np.ndarray):
                texts[value].add(at)
        if all(isinstance(row, str | bytes) and row in texts for row in rows):
            return [frozenset(texts[row]) for row in rows]
        return None
    arrays = {at: _with_axes(value, rows[0].ndim) for at, value in given.items()}
    if any(array is None for array in arrays.values()):
        return None
    # With fewer rows than samples, what follows a sample may be more samples, packed in one row.
    match = partial(_match_arrays, rows, arrays, only_padded=len(rows) < len(values))
    from_start = match(1)
    if not rows[0].ndim or (from_start and is_in_order(from_start, len(values))):
        return from_start
    from_end = match(-1)
    return either(from_start, from_end) if from_start and from_end else from_start or from_end


def is_in_order(sources: Sources, count: int) -> bool:
    return len(sources) == count and all(at in one for at, one in enumerate(sources))


def either(first: Sources, second: Sources) -> Sources:
    return [one | other for one, other in zip(first, second, strict=True)]


def both(first: Sources, second: Sources) -> Sources | None:
    common = [one & other for one, other in zip(first, second, strict=True)]
    return common if all(common) else None


def narrowed(sources: Sources) -> Sources:
    """Takes from each row's sources the samples that other rows must use up."""
    while True:
        rows_with = Counter(sources)
        used = frozenset().union(*(one for one, rows in rows_with.items() if rows == len(one)))
        fewer = [one if rows_with[one] == len(one) else one - used or one for one in sources]
        if fewer == sources:
            return sources
        sources = fewer


def assigned(sources: Sources) -> list[int]:
    """Gives each row its earliest source that is still free, or its earliest if none is."""
    order, used = [0] * len(sources), set[int]()
    for row in sorted(range(len(sources)), key=lambda row: len(sources[row])):
        order[row] = min(sources[row] - used or sources[row])
        used.add(order[row])
    return order


def is_distinctive(values: Column) -> bool:
    """Whether chance cannot explain a match. It can for labels, counts and masks of one size."""
    given = [value for value in values if value is not None]
    if not all(isinstance(value, np.ndarray) for value in given):
        return False
    if len({value.shape for value in given}) > 1:
        return True
    for value in given:
        some = _corner(value, value.shape, 1)
        # With two numbers or fewer, it may be a soft label.
        if value.size > 2 and _is_more_than_flags(some) and len(np.unique(some)) > 2:
            return True
    return False


def may_be_unique(values: Column) -> bool:
    """Whether values may each belong to one sample, as texts and fractions may, or be labels."""
    return any(
        not isinstance(value, np.ndarray) or _is_more_than_flags(_corner(value, value.shape, 1))
        for value in values
        if value is not None
    )


def distinct(values: Column) -> set[str | bytes]:
    return {
        _corner(value, value.shape, 1).tobytes() if isinstance(value, np.ndarray) else value
        for value in values
        if value is not None
    }


def are_too_many_for_labels(values: Column) -> bool:
    texts = {value for value in values if isinstance(value, str | bytes)}
    return len(distinct(values)) >= _MANY_VALUES or sum(map(len, texts)) >= _MANY_CHARACTERS


def uses_each_once(sources: Sources) -> bool:
    return len(set(assigned(narrowed(sources)))) == len(sources)


def _is_more_than_flags(some: Any) -> bool:
    if some.dtype.kind == "f" and (np.isfinite(some) & (some != np.round(some))).any():
        return True
    return bool(some.size > 1 and (some > 1).any())


def are_equal(values: Sequence[Any]) -> bool:
    return all(
        type(one) is type(values[0]) and np.array_equal(one, values[0]) for one in values[1:]
    )


def _with_axes(value: Any, ndim: int) -> Any:
    if not isinstance(value, np.ndarray):
        return None
    if value.ndim == ndim + 1 and len(value) == 1:  # joined by `cat`, and not `stack`
        return value[0, ...]
    return value if value.ndim == ndim else None


def _match_arrays(
    rows: Column, values: dict[int, Any], direction: int, *, only_padded: bool
) -> Sources | None:
    first = rows[0]
    dtype = first.dtype if first.dtype.kind == "f" else np.float64

    def key(array: Any, shape: Sequence[int]) -> bytes:
        with np.errstate(all="ignore"):
            return bytes(_corner(array, shape, direction).astype(dtype).tobytes())

    shared = [
        min(sizes) for sizes in zip(first.shape, *(v.shape for v in values.values()), strict=True)
    ]
    by_start = defaultdict(list)
    for at, value in values.items():
        by_start[key(value, shared)].append(at)
    # Equal values are compared once, so that a batch of masks does not take quadratic time.
    groups: dict[bytes, list[list[int]]] = {}
    sources = []
    for row in rows:
        if not isinstance(row, np.ndarray) or row.ndim != first.ndim:
            return None
        is_short = any(size < least for size, least in zip(row.shape, shared, strict=True))
        found: list[int] = []
        for start in list(by_start) if is_short else [key(row, shared)]:
            if start not in groups:
                equal = defaultdict(list)
                for at in by_start.get(start, ()):
                    equal[values[at].shape, key(values[at], values[at].shape)].append(at)
                groups[start] = list(equal.values())
            for group in groups[start]:
                value = values[group[0]]
                shape = list(map(min, row.shape, value.shape))
                if only_padded and not _rest_is_padding(row, shape, direction, len(rows)):
                    continue
                if (shape == shared and not is_short) or key(row, shape) == key(value, shape):
                    found += group
        if not found:
            return None
        sources.append(frozenset(found))
    return sources


def _rest_is_padding(row: Any, shape: Sequence[int], direction: int, rows: int) -> bool:
    if row.ndim == 0:
        return True
    rest = row[::direction][shape[0] :]
    if not rest.size:
        return True
    may_be_a_short_sample = rows == 1 and rest.size < 4 and rest.flat[0] > 0
    return bool(not may_be_a_short_sample and (rest == rest.flat[0]).all())


def _corner(array: Any, shape: Sequence[int], direction: int) -> Any:
    """The first or last `shape` of an array, thinned out if that is large."""
    if not array.ndim:
        return array
    most = int(_MAX_COMPARED ** (1 / array.ndim))
    return array[
        tuple(
            slice(
                0 if direction > 0 else whole - size,
                size if direction > 0 else whole,
                size // most + 1,
            )
            for size, whole in zip(shape, array.shape, strict=True)
        )
    ]
