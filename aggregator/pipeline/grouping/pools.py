"""The pools: each makes one value from those of a group's rows, which lie side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.groups import Groups, stable_order
from aggregator.metrics.retrieval import NO_DOCUMENT
from aggregator.pipeline.grouping.keys import keys_of
from writer.format import arrays
from writer.format.arrays import Array, regular_array, take_rows


class CannotPool(Exception):
    """Some rows cannot be pooled with the rest of their groups. `problem` follows the column."""

    def __init__(self, rows: Array, problem: str, *, is_bad_data: bool = False) -> None:
        self.rows, self.problem, self.is_bad_data = rows, problem, is_bad_data


def combine(column: pa.Array, groups: Groups, how: str, *, skips_nan: bool) -> pa.Array:
    """Takes the mean or the maximum, number by number. A group's rows must have one shape."""
    if (values := regular_array(column)) is not None:
        return arrays.from_numpy(_combine(values, groups, how, skips_nan))
    # Each level's items, with the place in the pooled column that each goes to.
    places, lengths_by_level = np.repeat(np.arange(len(groups)), groups.sizes), []
    rows, count = np.arange(len(column)), len(groups)
    while pa.types.is_list(column.type):
        column, lengths = arrays.unwrap(column)
        pooled = np.zeros(count, np.int64)
        pooled[places] = lengths
        if (unequal := pooled[places] != lengths).any():
            raise CannotPool(np.unique(rows[unequal]), "has rows of several shapes")
        lengths_by_level.append(pooled)
        places, rows, count = (
            Groups(pooled).take(places)[0],
            rows.repeat(lengths),
            int(pooled.sum()),
        )
    ordered = arrays.to_numpy(column)[stable_order(places, count)]
    result = arrays.from_numpy(_combine(ordered, Groups(np.bincount(places)), how, skips_nan))
    for lengths in reversed(lengths_by_level):
        result = arrays.lists_of(result, lengths)
    return result


def _combine(values: Array, groups: Groups, how: str, skips_nan: bool) -> Array:
    if not values.size:
        return np.zeros((len(groups), *values.shape[1:]), values.dtype)
    if how == "max":
        return np.asarray((np.fmax if skips_nan else np.maximum).reduceat(values, groups.starts))
    sizes = groups.sizes.reshape(-1, *[1] * (values.ndim - 1))
    known = values
    if skips_nan:
        sizes = np.add.reduceat(~np.isnan(values), groups.starts, dtype=np.int64)
        known = np.where(np.isnan(values), 0, values)
    sums = np.add.reduceat(known, groups.starts, dtype=np.float64)
    if values.dtype == np.float64:
        exact = _sums_rounded_once(known, groups)
        sums = np.where(np.isfinite(exact), exact, sums)
    # In the logged precision, a group of one row scores as that row does.
    return np.asarray(sums / sizes, np.float32 if values.dtype == np.float32 else np.float64)


def _sums_rounded_once(values: Array, groups: Groups) -> Array:
    """Adds as `math.fsum` does, or two groups of the same scores in another order might not tie.

    Each number is split into a coarse part, of which the sum is exact, and a small rest.
    """
    _, exponents = np.frexp(np.add.reduceat(np.abs(values), groups.starts))
    shift = np.repeat(np.ldexp(2.0, exponents), groups.sizes, axis=0)
    coarse = (values + shift) - shift
    sums = (np.add.reduceat(part, groups.starts) for part in (coarse, values - coarse))
    return np.asarray(np.add(*sums))


def most_positive(column: pa.Array, groups: Groups, are_logits: bool) -> pa.Array:
    """Takes each group's highest probability of class 1 of two, and its lowest of class 0."""

    def negate_first(pairs: Array) -> Array:
        return np.asarray(pairs * np.array([-1, 1], np.int8))

    if (odd := np.flatnonzero(arrays.flatten(column)[1] % 2)).size:
        raise CannotPool(odd, "lacks a score for one of the two classes")
    if are_logits:  # only the difference within a row means anything
        column = _map_pairs(column, lambda two: two - two.max(1, keepdims=True).astype(np.float64))
    highest = combine(_map_pairs(column, negate_first), groups, "max", skips_nan=False)
    return _map_pairs(highest, negate_first)


def _map_pairs(column: pa.Array, change: Callable[[Array], Array]) -> pa.Array:
    if not pa.types.is_list(column.type):
        return arrays.from_numpy(change(arrays.to_numpy(column).reshape(-1, 2)).ravel())
    inner, lengths = arrays.unwrap(column)
    return arrays.lists_of(_map_pairs(inner, change), lengths)


def best_rows(scores: pa.Array, groups: Groups) -> Array:
    """Finds each group's first row with its highest score."""
    values = arrays.to_numpy(scores)
    if (missing := np.isnan(values)).any():
        raise CannotPool(np.flatnonzero(missing), "is None or NaN, so that no row is the best,")
    highest = np.repeat(np.maximum.reduceat(values, groups.starts), groups.sizes)
    tops = np.flatnonzero(values == highest)
    return np.asarray(tops[np.searchsorted(tops, groups.starts)])


def ballots(answers: pa.Array) -> pa.Array:
    """Puts text in the form that `exact_match` compares, with None for an empty answer."""
    if not pa.types.is_string(answers.type):
        return answers
    from aggregator.metrics.text.answers import canonical  # it loads the whole family

    return pa.array([canonical(one or "") or None for one in answers.to_pylist()], answers.type)


def extracted_ballots(texts: pa.Array, groups: Groups, *extraction: Any) -> pa.Array:
    """Numbers the distinct answers in each group's texts, with None for a text that has none."""
    from aggregator.metrics.text.extraction import Extraction

    numbers: list[int | None] = []
    for start, size in zip(groups.starts.tolist(), groups.sizes.tolist(), strict=True):
        own = [text or "" for text in texts.slice(start, size).to_pylist()]
        answers = Extraction(*extraction).answers(own)
        numbers += [None if one is None else answers.index(one) for one in answers]
    return pa.array(numbers, pa.int64())


def abstaining(answers: pa.Array) -> Array:
    return arrays.to_numpy(answers.is_null(nan_is_null=True))


def voted_rows(answers: pa.Array, groups: Groups) -> Array:
    """Finds each group's first row with a commonest answer. None and NaN have no vote."""
    voting, votes = np.flatnonzero(~abstaining(answers)), np.zeros(len(answers), np.int64)
    if len(voting):
        keys = keys_of(take_rows(answers, voting))
        pairs = np.repeat(np.arange(len(groups)), groups.sizes)[voting] * keys.count + keys.codes
        _, which, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        votes[voting] = counts[which]
    return best_rows(arrays.from_numpy(votes), groups)


def merge(
    ids: pa.Array, scores: pa.Array, relevance: pa.Array | None, groups: Groups
) -> list[pa.Array]:
    """Joins each group's rankings, best first. A document keeps its highest score."""
    is_listed = relevance is not None and not pa.types.is_struct(relevance.type.value_type)
    judgments = [None] * len(ids) if relevance is None else relevance.to_pylist()
    rows = list(zip(ids.to_pylist(), scores.to_pylist(), judgments, strict=True))
    merged: list[tuple[Any, Any, Any]] = []
    for start, end in zip(groups.starts.tolist(), groups.ends.tolist(), strict=True):
        best: dict[Any, float] = {}
        grades: dict[Any, Any] = {}
        for row in range(start, end):
            found, judged = _documents(row, *rows[row], is_listed)
            best |= {doc: max(score, best.get(doc, score)) for doc, score in found}
            if any(grades.setdefault(doc, grade) != grade for doc, grade in judged.items()):
                raise CannotPool(np.array([row]), "has two grades for a document", is_bad_data=True)
        ranked = sorted(best, key=best.__getitem__, reverse=True)
        listed = [grades[doc] for doc in ranked] if is_listed else None
        by_id = [{"id": doc, "grade": grade} for doc, grade in grades.items()]
        merged.append((ranked, [best[doc] for doc in ranked], listed if is_listed else by_id))
    given = [column for column in (ids, scores, relevance) if column is not None]
    return [pa.array([one[at] for one in merged], column.type) for at, column in enumerate(given)]


def _documents(
    row: int, ids: Any, scores: Any, relevance: Any, is_listed: bool
) -> tuple[list[tuple[Any, float]], Mapping[Any, Any]]:
    """Returns one row's documents with their scores, and its judgments."""
    if ids is None or scores is None or len(ids) != len(scores):
        raise CannotPool(np.array([row]), "lacks a score for each of `ids`")
    if is_listed and len(relevance or ()) != len(ids):
        raise CannotPool(np.array([row]), "lacks a grade for each of `ids`")
    found = [pair for pair in zip(ids, scores, strict=True) if pair[0] not in NO_DOCUMENT]
    pairs = (
        zip(ids, relevance or (), strict=True)
        if is_listed
        else ((one["id"], one["grade"]) for one in relevance or ())
    )
    judged = {doc: grade for doc, grade in pairs if not is_listed or doc not in NO_DOCUMENT}
    if any(one is None or one != one for one in [*(s for _, s in found), *judged.values()]):
        raise CannotPool(np.array([row]), "has a score or grade that is None or NaN")
    return found, judged
