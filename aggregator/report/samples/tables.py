"""Shows a sample as a short table: of classes, of a query's documents, or of numbers."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.classification.class_counts import predicted_labels
from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.classification.labelled import has_named_classes, read_items
from aggregator.metrics.definition import Undefined
from aggregator.metrics.retrieval import grades_in, keyed_by_document, ranked
from aggregator.report.samples.maps import regression_maps
from aggregator.report.samples.sample import (
    FALSE,
    MATCHED,
    MISSED,
    NAN_REASON,
    NO_ANSWER_REASON,
    Sample,
    View,
    abridge,
    clipped,
    exact,
    left_out,
    require_numbers,
    rounded_apart,
    sentences,
)
from writer.format.arrays import Array, ids_at, regular_array

_LIKELIEST, _MOST_WRONG, _MOST_RIGHT = 3, 100, 8
_MARKS = {(True, True): MATCHED, (True, False): MISSED, (False, True): FALSE}
_ROLES = {MATCHED: "right", MISSED: "target", FALSE: "predicted", None: ""}

_TOP, _LOWER_RELEVANT, _NOT_RETRIEVED = 10, 5, 5
_RANKING_RULE = "Relevant documents are marked. Ties are broken as the metrics break them."

_NAMES = ("target", "prediction", "error")
_MOST_ROWS = 10
_LEAST_MAP_SIDE = 8


def classification_view(sample: Sample) -> View:
    labels = predicted_labels(sample.rows, sample.context)
    require_numbers(labels)
    if "pred" in sample.context.columns and sample.rows.arrow("pred").null_count:
        raise Undefined(NO_ANSWER_REASON)
    if has_named_classes(sample.context):
        target, pred = (labels[name][0].as_py() for name in ("target", "pred"))
        names = [*dict.fromkeys([target, pred])]
        return _classes_view(names, [_MARKS[one == target, one == pred] for one in names], None)
    items = read_items(sample.rows, sample.context)
    if items.ignored is not None:
        raise Undefined("Its target is ignored.")
    target, pred = int(labels["target"][0]), int(labels["pred"][0])
    shown, chances = [*dict.fromkeys([target, pred])], None
    if items.scores is not None:
        with np.errstate(all="ignore"):
            each = items.probabilities()[0]
        each = np.array([1 - each, each]) if items.yes_or_no else each
        each = each if items.choices is None else each[: max(items.choices[0], pred + 1)]
        likeliest = np.argsort(-each, kind="stable")[:_LIKELIEST].tolist()
        shown = sorted({*shown, *likeliest}, key=lambda label: (-each[label], label))
        chances = each[shown]
    marks = [_MARKS.get((one == target, one == pred)) for one in shown]
    return _classes_view(
        [*map(sample.context.class_name, shown)], marks, chances, _threshold(sample)
    )


def multilabel_view(sample: Sample) -> View:
    labels = predicted_labels(sample.rows, sample.context)
    require_numbers(labels)
    target, pred = labels["target"][0], labels["pred"][0]
    items = read_items(sample.rows, sample.context)
    wrong = np.flatnonzero((target != UNKNOWN) & (target != pred))
    right = np.flatnonzero((target == 1) & (pred == 1))
    shown = [*wrong[:_MOST_WRONG].tolist(), *right[:_MOST_RIGHT].tolist()]
    with np.errstate(over="ignore"):
        chances = None if items.scores is None else items.probabilities()[0, shown]
    marks = [_MARKS[bool(target[at]), bool(pred[at])] for at in shown]
    view = _classes_view(
        [*map(sample.context.class_name, shown)], marks, chances, _threshold(sample)
    )
    for row in view["rows"]:
        row["cells"][1] = row["mark"]
    unknown, unlisted = np.count_nonzero(target == UNKNOWN), len(wrong) + len(right) - len(shown)
    notes = [
        f"{len(wrong):,} of {len(target) - unknown:,} labels differ.",
        f"{unknown:,} more are unknown." if unknown else "",
        f"{unlisted:,} that differ or match are not listed." if unlisted else "",
    ]
    return {**view, "note": sentences(*notes)}


def _threshold(sample: Sample) -> float | None:
    """The probability above which a label counts as predicted, unless the likeliest one does."""
    items, threshold = read_items(sample.rows, sample.context), sample.context.options["threshold"]
    return threshold if items.pred is None and (items.yes_or_no or threshold != 0.5) else None


def _classes_view(
    names: list[str],
    marks: list[str | None] | list[str],
    chances: Array | None,
    threshold: float | None = None,
) -> View:
    rows: list[View] = [
        {"cells": [clipped(name), _ROLES[mark]], "mark": mark}
        for name, mark in zip(names, marks, strict=True)
    ]
    if chances is not None:
        texts = rounded_apart(chances, 1, *([] if threshold is None else [threshold]))
        for row, text, chance in zip(rows, texts, chances.tolist(), strict=True):
            row.update(cells=[*row["cells"], text], share=round(chance, 3) if chance > 0 else 0)
    rule = f"A label is predicted where its probability is above {threshold}."
    return {
        "kind": "rows",
        "rule": None if threshold is None else rule,
        "header": ["class", "", *([] if chances is None else ["probability"])],
        "rows": rows,
    }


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
        "rule": _RANKING_RULE,
        "note": f"{query}{found:,} of {found + len(lost):,} relevant documents were retrieved.",
        "header": ["rank", "document", "score", "grade"],
        "rows": listed,
    }


def regression_view(sample: Sample) -> View:
    target, pred = (sample.rows.flat(name)[0] for name in ("target", "pred"))
    if target.size != pred.size or not target.size:
        raise Undefined("Its pred or its target is empty.")
    with np.errstate(all="ignore"):
        error = pred.astype(np.float64) - target
    if target.size == 1:
        texts = exact(target[0]), exact(pred[0]), *rounded_apart(error)
        return {"kind": "rows", "rows": [{"cells": row} for row in zip(_NAMES, texts, strict=True)]}
    regular = regular_array(sample.rows.arrow("target"))
    shape = (target.size,) if regular is None else regular.shape[1:]
    if sum(size >= _LEAST_MAP_SIDE for size in shape) >= 2 and np.isfinite(error).all():
        return regression_maps(*(one.reshape(shape) for one in (target, pred, abs(error))))
    worst = np.argsort(-np.where(np.isnan(error), np.inf, abs(error)), kind="stable")[:_MOST_ROWS]
    shown, rows = np.sort(worst).tolist(), []
    for at, text in zip(shown, rounded_apart(error[shown]), strict=True):
        place = ", ".join(map(str, np.unravel_index(at, shape)))
        mark = FALSE if at == worst[0] and error[at] else None
        rows.append({"cells": [place, exact(target[at]), exact(pred[at]), text], "mark": mark})
    is_cut = target.size > _MOST_ROWS
    return {
        "kind": "rows",
        "rule": "The largest error is marked.",
        "note": f"The {_MOST_ROWS} largest errors of {target.size:,}." if is_cut else None,
        "header": ["at", *_NAMES],
        "rows": rows,
    }
