"""Ranked retrieval, by trec_eval's rules: a tie goes to the id that sorts last as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.flags import AS_LOGGED, NO_ANSWER, OR_AS_LOGGED, Mistake, among, is_meant
from aggregator.metrics.groups import queries_in
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_of_groups
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format.arrays import Array
from writer.format.column_types import unnest

NO_DOCUMENT = (None, -1)  # what a search returns where it found fewer than were asked for
_NUMBERS = pa.list_(pa.float64())
_TOO_MANY_TO_RISE_BY_CHANCE = 5

_DISTANCES = Mistake(
    "`scores` rise along each row and the relevant documents come first, as with distances or "
    f"ranks. Negate those, since the highest score ranks first. {OR_AS_LOGGED}",
    min_share=2 / 3,
)


class Query(NamedTuple):
    """The ranks (from 1) and grades of the relevant documents found, and every judgment's grade."""

    ranks: list[float]
    grades: list[float]
    judged: list[float]

    @property
    def relevant(self) -> int:
        return sum(grade > 0 for grade in self.judged)

    def found_within(self, k: float) -> int:
        return sum(rank <= k for rank in self.ranks)


def ranked(scores: Mapping[str, float]) -> list[str]:
    """Orders the documents, best first."""
    with np.errstate(over="ignore"):  # trec_eval compares scores as float32
        rounded = np.array([*scores.values()], np.float32).tolist()
    return [doc for _, doc in sorted(zip(rounded, scores, strict=True), reverse=True)]


def _rank(scores: Mapping[str, float], grades: Mapping[str, float]) -> Query:
    found = [
        (rank, grades[doc]) for rank, doc in enumerate(ranked(scores), 1) if grades.get(doc, 0) > 0
    ]
    judged = sorted(grades.values(), reverse=True)
    return Query([rank for rank, _ in found], [grade for _, grade in found], judged)


def _statistics(rows: Rows, context: Context) -> Statistics:
    if not unnest(context.columns["scores"])[1]:
        return _one_row_a_document(rows)
    rows.require_same_shape("ids", "scores")
    queries, is_listed = [], isinstance(unnest(context.columns["relevance"])[0], str)
    has_nan, unanswered, like_distances = np.zeros((3, len(rows)), bool)
    columns = (rows.values(name) for name in ("ids", "scores", "relevance"))
    for row, (ids, scores, relevance) in enumerate(zip(*columns, strict=True)):
        unanswered[row] = ids is None
        if ids is None and is_listed:  # it has no grades, and must not be left out as unjudged
            queries.append(Query([], [], [0]))
            continue
        documents = [str(doc) for doc in ids or () if doc not in NO_DOCUMENT]
        if len(set(documents)) < len(documents):
            rows.refuse(row, "ids", "lists a document twice. Keep each document's best score.")
        by_document = keyed_by_document(ids or (), scores or ())
        grades = grades_in(rows, row, ids or (), relevance or ())
        numbers = [*by_document.values(), *grades.values()]
        has_nan[row] = any(one is None or one != one for one in numbers)
        queries.append(Query([], [], []) if has_nan[row] else _rank(by_document, grades))
        like_distances[row] = _are_like_distances([*by_document.values()], queries[-1].ranks)
    statistics = {
        name: pa.array([getattr(one, name) for one in queries], _NUMBERS) for name in Query._fields
    }
    if not is_meant(context):
        statistics[_DISTANCES] = among(np.array([bool(q.ranks) for q in queries]), like_distances)
    return {**statistics, HAS_NAN: has_nan, NO_ANSWER: unanswered}


def _are_like_distances(scores: list[float], ranks: Sequence[float]) -> bool:
    """Whether the scores rise, and put the relevant documents mostly in the lower half."""
    ranks_low = 2 * sum(ranks) > len(ranks) * (len(scores) + 1)
    return ranks_low and scores == sorted(scores) and len({*scores}) >= _TOO_MANY_TO_RISE_BY_CHANCE


def keyed_by_document(ids: Sequence[Any], values: Sequence[Any]) -> dict[str, float]:
    return {str(doc): one for doc, one in zip(ids, values, strict=True) if doc not in NO_DOCUMENT}


def grades_in(
    rows: Rows, row: int, ids: Sequence[Any], relevance: Sequence[Any]
) -> dict[str, float]:
    if not relevance or isinstance(relevance[0], dict):
        return {str(one["id"]): one["grade"] for one in relevance}
    if len(relevance) != len(ids):
        rows.refuse(
            row,
            "relevance",
            "must be a dict from id to grade, or one grade for each id. For a list of relevant "
            "ids, log dict.fromkeys(relevant_ids, 1).",
        )
    return keyed_by_document(ids, relevance)


def _one_row_a_document(rows: Rows) -> Statistics:
    if not pa.types.is_struct(rows.index.type) or rows.index.type.num_fields != 2:
        raise Undefined("With one score a row, the index must be (query, document) tuples.")
    scores, grades = (rows.array(name).astype(np.float64) for name in ("scores", "relevance"))
    return {"score": scores, "grade": grades, HAS_NAN: np.isnan(scores) | np.isnan(grades)}


def _queries(samples: Samples) -> list[Query]:
    if "ranks" in samples:
        return list(map(Query, *(samples[name].to_pylist() for name in Query._fields)))
    if samples.weight is not None:
        raise Undefined("Weights belong to queries, so they need one row a query.")
    ids, scores, grades = samples.ids(), samples["score"].tolist(), samples["grade"].tolist()
    groups = samples.groups_of(queries_in(samples.index))
    queries = []
    for part in map(slice, groups.starts.tolist(), groups.ends.tolist()):
        documents = [document for _, document in ids[part]]
        if len({*documents}) < len(documents):
            raise Undefined("A pair has several draws. Pool them with the option group=index.")
        queries.append(
            _rank(
                keyed_by_document(documents, scores[part]),
                keyed_by_document(documents, grades[part]),
            )
        )
    return queries


def _gain(ranks: Sequence[float], grades: Sequence[float], k: float) -> float:
    pairs = zip(ranks, grades, strict=True)
    return sum(grade / math.log2(rank + 1) for rank, grade in pairs if rank <= k and grade > 0)


def _ndcg(query: Query, k: float) -> float:
    ideal = _gain(range(1, len(query.judged) + 1), query.judged, k)
    return _gain(query.ranks, query.grades, k) / ideal


def _reciprocal_rank(query: Query, k: float) -> float:
    return 1 / query.ranks[0] if query.found_within(k) else 0.0


def _average_precision(query: Query, k: float) -> float:
    return sum(n / rank for n, rank in enumerate(query.ranks, 1) if rank <= k) / query.relevant


def _mean(name: str, samples: Samples, context: Context) -> Outcome:
    measure = _MEASURES[name][0]
    queries, k = (
        samples.shared(_queries, lambda: _queries(samples)),
        context.options.get("k", math.inf),
    )
    weights = np.array([bool(query.judged) for query in queries], np.float64)
    unjudged = len(queries) - int(weights.sum())
    weights *= 1 if samples.weight is None else samples.weight
    if not weights.any():
        raise Undefined("No query has a relevance judgment.")
    values = [measure(query, k) if query.ranks else 0.0 for query in queries]
    note = f"{unjudged:,} queries have no judgments, and are left out." if unjudged else None
    return Outcome(float(np.average(values, weights=weights)), note=note)


def _by_query(name: str, samples: Samples, context: Context) -> SampleValues:
    measure, k = _MEASURES[name][0], context.options.get("k", math.inf)
    values = [
        measure(query, k) if query.ranks else 0.0 if query.judged else math.nan
        for query in samples.shared(_queries, lambda: _queries(samples))
    ]
    if "ranks" in samples:
        return SampleValues(np.array(values), np.ones(len(values)))
    return mean_of_groups(values, samples.groups_of(queries_in(samples.index)))


def _missed(samples: Samples, context: Context) -> Array:
    queries, k = _queries(samples), context.options.get("k", math.inf)
    return np.array([one.relevant - one.found_within(k) for one in queries])


_MEASURES: dict[str, tuple[Callable[[Query, float], float], str]] = {
    "ndcg": (_ndcg, "Normalised discounted cumulative gain, with the grades as gains"),
    "mrr": (_reciprocal_rank, "Mean reciprocal rank of the first relevant document"),
    "map": (_average_precision, "Mean average precision"),
    "recall": (
        lambda query, k: query.found_within(k) / query.relevant,
        "The share found by rank k",
    ),
    "precision": (lambda query, k: query.found_within(k) / k, "The share of the first k relevant"),
}

METRICS = [
    Metric(
        name,
        _statistics,
        partial(_mean, name),
        ("retrieval",),
        ("ids", "scores", "relevance"),
        options={**options, **AS_LOGGED},
        summary=summary,
        higher_is_better=True,
        per_sample=partial(_by_query, name),
        errors=_missed,
    )
    for name, (_, summary) in _MEASURES.items()
    for options in ({}, {"k": Option(int, minimum=1, reduce_only=True)})
    if options or name not in ("recall", "precision")
]


def usual(context: Context) -> list[str]:
    return ["ndcg@10", "mrr", "map", "recall@10", "recall@100"]
