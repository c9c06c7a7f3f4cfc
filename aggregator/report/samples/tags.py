"""Marks the places in a sequence where the predicted tag or token differs from the target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aggregator.metrics.classification.class_counts import predicted_labels
from aggregator.metrics.definition import Undefined
from aggregator.report.samples.abridging import abridge, clipped, left_out
from aggregator.report.samples.sample import (
    NAN_REASON,
    NO_ANSWER_REASON,
    Sample,
    View,
    require_numbers,
)
from writer.format.columns import IGNORED_LABEL

_RULE = "Where they differ, the target stands above the prediction."


def tagging_view(sample: Sample) -> View:
    target, pred = (sample.rows.values(name)[0] for name in ("target", "pred"))
    if pred is None:
        raise Undefined(NO_ANSWER_REASON)
    if target is None or None in target + pred:
        raise Undefined(NAN_REASON)
    return _view(sample, target, pred, range(len(target)), len(target))


def tokens_view(sample: Sample) -> View:
    labels = predicted_labels(sample.rows, sample.context)
    require_numbers(labels)
    target, pred = (labels[name][0].as_py() for name in ("target", "pred"))
    logged = sample.rows.flat("target")[0]
    places = np.flatnonzero(logged != IGNORED_LABEL).tolist()
    return _view(sample, target, pred, places, len(logged))


def _view(
    sample: Sample, target: list[Any], pred: list[Any], places: Sequence[int], length: int
) -> View:
    """`places` are those of the scored items, among the `length` that were logged."""
    wrong = np.array([one != other for one, other in zip(target, pred, strict=True)], bool)
    column = next((name for name, words in sample.words.items() if len(words) == length), None)
    if column:
        sample.used.add(column)

    def name_of(tag: str | int) -> str:
        return clipped(tag if isinstance(tag, str) else sample.context.class_name(tag))

    items = [
        {"gap": left_out(wrong[at], "differ")}
        if isinstance(at, slice)
        else {
            "at": places[at],
            "word": clipped(sample.words[column][places[at]]) if column else None,
            "target": name_of(target[at]),
            "pred": name_of(pred[at]) if wrong[at] else None,
        }
        for at in abridge(wrong, whole=40, around=2, most=100)
    ]
    ignored = f" {length - len(places):,} more are ignored." if len(places) < length else ""
    note = f"{np.count_nonzero(wrong):,} of {len(wrong):,} differ.{ignored}"
    return {"kind": "tags", "rule": _RULE, "note": note, "items": items}
