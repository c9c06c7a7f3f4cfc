"""Lists a sample's right and wrong classes, with their probabilities."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.classification.class_counts import predicted_labels
from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.classification.labelled import has_named_classes, read_items
from aggregator.metrics.definition import Undefined
from aggregator.report.samples.abridging import clipped
from aggregator.report.samples.numerals import rounded_apart
from aggregator.report.samples.sample import (
    FALSE,
    MATCHED,
    MISSED,
    NO_ANSWER_REASON,
    Sample,
    View,
    require_numbers,
)
from writer.format.arrays import Array

_LIKELIEST, _MOST_WRONG, _MOST_RIGHT = 3, 100, 8
_MARKS = {(True, True): MATCHED, (True, False): MISSED, (False, True): FALSE}
_ROLES = {MATCHED: "right", MISSED: "target", FALSE: "predicted", None: ""}


def classification_view(sample: Sample) -> View:
    labels = predicted_labels(sample.rows, sample.context)
    require_numbers(labels)
    if "pred" in sample.context.columns and sample.rows.arrow("pred").null_count:
        raise Undefined(NO_ANSWER_REASON)
    if has_named_classes(sample.context):
        target, pred = (labels[name][0].as_py() for name in ("target", "pred"))
        names = [*dict.fromkeys([target, pred])]
        return _view(names, [_MARKS[one == target, one == pred] for one in names], None)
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
    return _view([*map(sample.context.class_name, shown)], marks, chances, _threshold(sample))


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
    view = _view([*map(sample.context.class_name, shown)], marks, chances, _threshold(sample))
    for row in view["rows"]:
        row["cells"][1] = row["mark"]
    unknown, unlisted = np.count_nonzero(target == UNKNOWN), len(wrong) + len(right) - len(shown)
    notes = [
        f"{len(wrong):,} of {len(target) - unknown:,} labels differ.",
        f"{unknown:,} more are unknown." if unknown else "",
        f"{unlisted:,} that differ or match are not listed." if unlisted else "",
    ]
    return {**view, "note": " ".join(filter(None, notes))}


def _threshold(sample: Sample) -> float | None:
    """The probability above which a label counts as predicted, unless the likeliest one does."""
    items, threshold = read_items(sample.rows, sample.context), sample.context.options["threshold"]
    return threshold if items.pred is None and (items.yes_or_no or threshold != 0.5) else None


def _view(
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
