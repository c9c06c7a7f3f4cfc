"""Ranked retrieval, by trec_eval's rules: a tie goes to the id that sorts last as text."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.metrics.caveats import Caveat, among
from aggregator.metrics.definition import Context, Metric, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.groups import queries_in
from aggregator.metrics.per_sample import mean_of_groups
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format.column_types import unnest
from writer.format.columns import DRAW

NO_DOCUMENT = (None, -1)  # what a search returns where it found fewer than were asked for
# The statistic that `pool=merge` adds: the length of the longest of the lists that it joined.
MERGED_DEPTH = "merged_depth"
_NUMBERS = pa.list_(pa.float64())
_HIGHEST_USUAL_GRADE = 4

_NEVER_JUDGED = Caveat(
    "No retrieved document has a judgment. Check that `ids` and the keys of `relevance` name "
    "documents in the same way, and not by position in one of them.",
    min_share=1,
)
_IDS_AS_GRADES = Caveat(
    "`relevance` looks like a list of document ids, and was read as one grade for each of `ids`. "
    "If so, log a dict a query, such as dict.fromkeys(relevant_ids, 1).",
    min_share=0.5,
)
_NEGATE = "The highest score ranks first, so negate distances or ranks."
_ASCENDING = Caveat(
    f"`scores` rise along each row, and the relevant documents rank low. {_NEGATE}", min_share=0.5
)


class Query(NamedTuple):
    """The ranks (from 1) and grades of the relevant documents found, and every judgment's grade.

    `retrieved` counts the documents ranked, and `candidates` is a checksum of their ids.
    """

    ranks: list[float]
    grades: list[float]
    judged: list[float]
    retrieved: int = 0
    candidates: int = 0

    @property
    def relevant(self) -> int:
        return sum(grade > 0 for grade in self.judged)

    @property
    def lean(self) -> int:
        """1 if the relevant documents lie mostly in the lower half, -1 in the upper, or else 0."""
        return int(np.sign(2 * sum(self.ranks) - len(self.ranks) * (self.retrieved + 1)))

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
    # Only where the judgments are those of the ranked documents do the candidates matter.
    candidates = zlib.crc32(repr(sorted(scores)).encode()) if scores.keys() == grades.keys() else 0
    return Query(
        [rank for rank, _ in found], [grade for _, grade in found], judged, len(scores), candidates
    )


def _statistics(rows: Rows, context: Context) -> Statistics:
    if not unnest(context.columns["scores"])[1]:
        return _one_row_a_document(rows)
    rows.require_same_shape("ids", "scores")
    queries, is_listed = [], _lists_grades(context)
    has_nan, has_both, never_judged, like_ids, ascending = np.zeros((5, len(rows)), bool)
    columns = (rows.values(name) for name in ("ids", "scores", "relevance"))
    for row, (ids, scores, relevance) in enumerate(zip(*columns, strict=True)):
        documents = [str(doc) for doc in ids or () if doc not in NO_DOCUMENT]
        if len(set(documents)) < len(documents):
            rows.refuse(row, "ids", "lists a document twice. Keep each document's best score.")
        by_document = keyed_by_document(ids or (), scores or ())
        grades = grades_in(rows, row, ids or (), relevance or ())
        numbers = [*by_document.values(), *grades.values()]
        has_nan[row] = ids is None or any(one is None or one != one for one in numbers)
        queries.append(Query([], [], []) if has_nan[row] else _rank(by_document, grades))
        if by_document and grades and not has_nan[row]:
            has_both[row], never_judged[row] = True, grades.keys().isdisjoint(by_document)
            like_ids[row] = is_listed and _look_like_ids([*grades.values()])
            if queries[-1].lean > 0:
                logged = [*by_document.values()]
                ascending[row] = logged == sorted(logged) and len({*logged}) > 2
    kinds = [_NUMBERS] * 3 + [pa.int64()] * 2
    return {
        **{
            name: pa.array([getattr(one, name) for one in queries], kind)
            for name, kind in zip(Query._fields, kinds, strict=True)
        },
        HAS_NAN: has_nan,
        _NEVER_JUDGED: among(has_both, never_judged),
        _IDS_AS_GRADES: among(has_both, like_ids),
        _ASCENDING: among(np.array([bool(one.ranks) for one in queries]), ascending),
    }


def _lists_grades(context: Context) -> bool:
    """Whether `relevance` has a grade for each logged document, and so none for any other."""
    return isinstance(unnest(context.columns["relevance"])[0], str)


def _look_like_ids(grades: Sequence[float]) -> bool:
    positive = [grade for grade in grades if grade > 0]
    is_high = max(grades) > max(_HIGHEST_USUAL_GRADE, len(grades))
    return is_high and len({*positive}) == len(positive) and all(one % 1 == 0 for one in positive)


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


def _notes(name: str, queries: Sequence[Query], context: Context) -> Iterator[str]:
    """Says where the queries may have been logged in another form than they were read in."""
    if DRAW in context.columns:
        yield (
            "Each draw is ranked alone. If the draws are shards of a corpus, ask for "
            "group=index, pool=merge."
            if unnest(context.columns["scores"])[1]
            else "Of a pair's draws, only the last is ranked."
        )
    # If all queries rank the same documents, those are the whole corpus.
    ranks_everything = len(queries) > 1 and len({query.candidates for query in queries}) == 1
    if name in ("ndcg", "map", "recall") and _lists_grades(context) and not ranks_everything:
        yield (
            "Only the logged documents have grades, so a relevant one that was not retrieved is "
            "not counted as missed. If there are such, this is too high: log one row a query, "
            "with all its judgments as a dict."
        )
    leans = [query.lean for query in queries]
    if sum(leans) > 4 * math.sqrt(np.count_nonzero(leans)):  # four standard errors beyond chance
        yield f"The relevant documents rank lower than by chance. {_NEGATE}"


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
    note = f"{unjudged:,} queries have no judgments, and are left out as trec_eval leaves them."
    notes = [note] * bool(unjudged) + [
        *(_notes(name, queries, context) if samples.is_whole else ())
    ]
    if MERGED_DEPTH in samples and (depth := samples[MERGED_DEPTH].min()) < k:
        notes.append(
            f"It reads past rank {depth:.0f}, where some shards' lists end. Unless those held "
            "all their shards' documents, one search of the whole corpus would rank others there."
        )
    return Outcome(float(np.average(values, weights=weights)), note=" ".join(notes) or None)


def _by_query(name: str, samples: Samples, context: Context) -> SampleValues:
    measure, k = _MEASURES[name][0], context.options.get("k", math.inf)
    values = [
        measure(query, k) if query.ranks else 0.0 if query.judged else math.nan
        for query in samples.shared(_queries, lambda: _queries(samples))
    ]
    if "ranks" in samples:
        return SampleValues(np.array(values), np.ones(len(values)))
    return mean_of_groups(values, samples.groups_of(queries_in(samples.index)))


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
        options=options,
        summary=summary,
        higher_is_better=True,
        per_sample=partial(_by_query, name),
    )
    for name, (_, summary) in _MEASURES.items()
    for options in ({}, {"k": Option(int, minimum=1, reduce_only=True)})
    if options or name not in ("recall", "precision")
]


def usual(context: Context) -> list[str]:
    return (
        ["ndcg@10", "mrr", "map", "recall@10", "recall@100"] if context.task == "retrieval" else []
    )
