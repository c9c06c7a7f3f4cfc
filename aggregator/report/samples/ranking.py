"""Lists a query's documents in the order that was scored, and marks the relevant ones."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.definition import Undefined
from aggregator.metrics.retrieval import grades_in, keyed_by_document, ranked
from aggregator.report.samples.abridging import abridge, clipped, left_out
from aggregator.report.samples.numerals import exact, rounded_apart
from aggregator.report.samples.sample import (
    MATCHED,
    MISSED,
    NAN_REASON,
    NO_ANSWER_REASON,
    Sample,
    View,
)
from writer.format.arrays import ids_at

_TOP, _LOWER_RELEVANT, _NOT_RETRIEVED = 10, 5, 5
_RULE = "Relevant documents are marked. Ties are broken as the metrics break them."


def retrieval_view(sample: Sample) -> View:
    rows, query = sample.rows, ""
    if "ids" in sample.context.columns:
        ids, logged, relevance = (rows.values(n)[0] for n in ("ids", "scores", "relevance"))
        if ids is None:
            raise Undefined(NO_ANSWER_REASON)
        grades = grades_in(rows, 0, ids, relevance or ())
    else:
        pairs = ids_at(rows.index, np.arange(len(rows)))
        ids, logged = [document for _, document in pairs], rows.values("scores")
        grades = keyed_by_document(ids, rows.values("relevance"))
        query = f"All of the query {clipped(str(pairs[0][0]))}. "
    scores = keyed_by_document(ids, logged or ())
    if any(one is None or one != one for one in [*scores.values(), *grades.values()]):
        raise Undefined(NAN_REASON)
    order = ranked(scores)
    relevant = np.array([grades.get(document, 0) > 0 for document in order], bool)
    matters = relevant | (np.arange(len(order)) < _TOP)
    shown = abridge(matters, whole=_TOP, around=0, most=_TOP + _LOWER_RELEVANT)
    texts = iter(rounded_apart(scores[order[at]] for at in shown if isinstance(at, int)))

    def row(rank: str, document: str, score: str, mark: str | None) -> View:
        grade = exact(grades[document]) if document in grades else ""
        return {"cells": [rank, clipped(document), score, grade], "mark": mark}

    listed = [
        {"gap": left_out(relevant[at], "relevant")}
        if isinstance(at, slice)
        else row(str(at + 1), order[at], next(texts), MATCHED if relevant[at] else None)
        for at in shown
    ]
    lost = [document for document, grade in grades.items() if grade > 0 and document not in scores]
    lost.sort(key=lambda document: -grades[document])
    listed += [row("none", document, "", MISSED) for document in lost[:_NOT_RETRIEVED]]
    if len(lost) > _NOT_RETRIEVED:
        listed.append({"gap": f"… {len(lost) - _NOT_RETRIEVED:,} more were not retrieved …"})
    found = np.count_nonzero(relevant)
    return {
        "kind": "rows",
        "rule": _RULE,
        "note": f"{query}{found:,} of {found + len(lost):,} relevant documents were retrieved.",
        "header": ["rank", "document", "score", "grade"],
        "rows": listed,
    }
