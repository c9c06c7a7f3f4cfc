"""Makes the scores, grades and `indexes` that a retrieval metric takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.custom.torch_objects.arguments import Chosen
from aggregator.custom.torch_objects.tensors import to_tensor
from aggregator.metrics.definition import Undefined
from aggregator.metrics.groups import queries_in
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array, ids_at, owner_of
from writer.format.columns import DRAW, INDEX

# These depend on how many relevant documents there are, and count only those that they are given.
_NEED_ALL_RELEVANT = {
    "RetrievalMAP",
    "RetrievalNormalizedDCG",
    "RetrievalPrecisionRecallCurve",
    "RetrievalRPrecision",
    "RetrievalRecall",
}


def query_statistics(rows: Rows, chosen: Mapping[str, Chosen]) -> Statistics:
    """Keeps what says which query a row belongs to. A resample may change `Samples.index`."""
    columns = [chosen[name].column for name in ("indexes", DRAW) if name in chosen]
    return {INDEX: rows.index, **{name: rows.arrow(name) for name in columns}}


def number_queries(samples: Samples, chosen: Mapping[str, Chosen], *, has_lists: bool) -> Array:
    """Numbers each row's query. Each draw, and each copy in a resample, is a query of its own."""
    index = samples[INDEX]
    if "indexes" in chosen:
        keys = samples[chosen["indexes"].column]
        if pa.types.is_list(keys.type) or keys.null_count:
            raise Undefined("`indexes` must name one query for each row.")
    elif has_lists:
        return np.arange(len(samples))
    elif pa.types.is_struct(index.type):
        keys = queries_in(index)
    else:
        raise Undefined(
            "It needs each row's query. Log a column `indexes`, or give (query, document) as the "
            "index, or log each query's `scores` and `relevance` as one row."
        )
    draws = [_number(samples[chosen[DRAW].column])] if DRAW in chosen else []
    queries, rows = _combine(_number(keys), *draws), _combine(_number(index), *draws)
    times = np.bincount(rows)
    if _combine(queries, times[rows]).max() != queries.max():
        raise Undefined("A resample must draw whole queries. Use --resample-by.")
    copies = np.empty_like(rows)
    firsts = np.repeat(np.cumsum(times) - times, times)
    copies[np.argsort(rows, kind="stable")] = np.arange(len(rows)) - firsts
    return _combine(queries, copies)


def documents_in(
    metric: Any, rows: Rows, chosen: Mapping[str, Chosen], queries: Array
) -> list[Any]:
    """Makes `update`'s arguments. Raises `Undefined`."""
    scores, counts = rows.flat(chosen["preds"].column)
    relevance, lengths = arrays.flatten(rows.arrow(chosen["target"].column))
    is_judgments = pa.types.is_struct(relevance.type)
    is_real = np.ones(len(scores), bool)
    if "ids" in chosen and pa.types.is_list((ids := rows.arrow(chosen["ids"].column)).type):
        _require_lengths(rows, counts, arrays.lengths_of(ids), "ids")
        retrieved = [
            [None if d in (None, -1) else str(d) for d in r or ()] for r in ids.to_pylist()
        ]
        is_real = np.array([one is not None for row in retrieved for one in row], bool)
        if is_judgments:
            grades, is_any_missed = _look_up(retrieved, rows.values(chosen["target"].column))
            if is_any_missed and _NEED_ALL_RELEVANT & {c.__name__ for c in type(metric).__mro__}:
                raise Undefined(
                    "Some relevant documents were not retrieved, and torchmetrics cannot count "
                    "those. Use the built-in `recall@k`, `map` or `ndcg`. To leave them out, log "
                    "`relevance` as a list of the retrieved documents' grades."
                )
    elif is_judgments:
        raise Undefined("With `relevance` as a dict, it needs the retrieved documents as `ids`.")
    if not is_judgments:
        _require_lengths(rows, counts, lengths, chosen["target"].column)
        grades = arrays.to_numpy(relevance)
    if (missing := np.flatnonzero((np.isnan(scores) | np.isnan(grades)) & is_real)).size:
        raise Undefined(f"NaN or missing values at id {_id(rows, owner_of(missing[0], counts))}.")
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float32)
    found = (scores, grades, np.repeat(queries, counts))
    return [to_tensor(values[is_real]) for values in found]


def _look_up(retrieved: list[list[str | None]], judgments: list[Any]) -> tuple[Array, bool]:
    grades, is_any_missed = [], False
    for documents, judged in zip(retrieved, judgments, strict=True):
        known: dict[Any, Any] = {str(one["id"]): one["grade"] for one in judged or ()}
        grades += [known.get(document, 0) for document in documents]
        is_any_missed |= any(known[document] > 0 for document in known.keys() - {*documents})
    return np.array(grades), is_any_missed


def _require_lengths(rows: Rows, scores: Array, others: Array, column: str) -> None:
    if (unequal := np.flatnonzero(scores != others)).size:
        at = unequal[0]
        raise Undefined(
            f"id {_id(rows, at)} has {scores[at]} scores, but {others[at]} values in `{column}`."
        )


def _id(rows: Rows, row: int) -> str:
    return repr(ids_at(rows.index, np.array([row]))[0])


def _number(keys: pa.Array) -> Array:
    """Numbers equal keys alike, from 0."""
    if pa.types.is_struct(keys.type):
        return _combine(*map(_number, keys.flatten()))
    values = keys if pa.types.is_integer(keys.type) else keys.dictionary_encode().indices
    return np.unique(arrays.to_numpy(values), return_inverse=True)[1]


def _combine(first: Array, *others: Array) -> Array:
    for other in others:
        first = np.unique(first * (other.max() + 1) + other, return_inverse=True)[1]
    return first
