"""Sensitivity and specificity: of class 1, or the mean of one class against the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from aggregator.metrics.classification.by_part import PartCounts
from aggregator.metrics.classification.class_counts import (
    ClassCounts,
    class_counts,
    confusion_of,
    predicted_labels,
)
from aggregator.metrics.classification.confusion import count_metric, label_metric
from aggregator.metrics.classification.curve import Curve, sums_from_each
from aggregator.metrics.classification.ignoring import with_targets
from aggregator.metrics.classification.labelled import (
    class_count,
    flags_of,
    has_named_classes,
    has_scores,
    rows_per_range,
)
from aggregator.metrics.classification.ranking import curves_of, positive_scores
from aggregator.metrics.classification.shares import share_right_where
from aggregator.metrics.definition import Context, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.flags import NO_ANSWER
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format.arrays import Array
from writer.format.messages import some_of

_LACKING = {"sensitivity": "positive", "specificity": "negative"}


def _by_class(rate: str, samples: Samples, context: Context) -> dict[int, float | Undefined]:
    """Computes the rate of each class that is predicted or a target, or of every label."""
    counts = class_counts(samples, context)
    right, among = counts.hits, counts.actual
    if rate == "specificity":
        right, among = _negatives(samples, context)
    none = Undefined(f"There are no {_LACKING[rate]} samples.")
    rows = zip(counts.labels.tolist(), right.tolist(), among.tolist(), strict=True)
    return {label: n / d if d > 0 else none for label, n, d in rows}


def _negatives(samples: Samples, context: Context) -> Sequence[Array]:
    """The weight of each class's true negatives, and of all its negatives.

    Nothing is subtracted from a sum that includes positives, where a large weight would swamp it.
    """

    def of_labels(some: Samples) -> Array:
        negatives = (some["target"] == 0) * (1 if some.weight is None else some.weight[:, None])
        return np.array([(negatives * (some["pred"] == 0)).sum(0), negatives.sum(0)])

    if context.task == "multilabel":
        return list(np.sum(list(samples.by_range(of_labels, rows_per_range(context))), axis=0))
    counts = class_counts(samples, context)
    among = np.append(0, np.cumsum(counts.actual)[:-1])
    among += np.append(sums_from_each(counts.actual)[1:], 0)
    if not (samples.is_weighted or samples.may_have(NO_ANSWER)):
        return among - (counts.predicted - counts.hits), among
    cells = confusion_of(samples, context)
    wrong = np.bincount(cells.columns, cells.cells * (cells.rows != cells.columns), len(among))
    if samples.may_have(NO_ANSWER):  # no answer is no true negative either
        silent = counts.actual - np.bincount(cells.rows, cells.cells, len(among))
        wrong = wrong + silent.sum() - silent
    return among - wrong, among


def _logged_labels(samples: Samples, context: Context) -> set[object]:
    """Finds the labels of the whole evaluation, so that a slice of two classes is not binary."""
    counts = class_counts(with_targets(Samples(samples.source, None)), context)
    return set(counts.labels_where(counts.occurs))


def _is_binary(rate: str, samples: Samples, context: Context) -> bool:
    if (
        context.task == "multilabel"
        or (classes := class_count(context) or len(context.class_names)) > 2
    ):
        return False
    if classes == 2 and not has_named_classes(context):
        return True
    labels = _logged_labels(samples, context)
    if labels <= {0, 1} or labels <= {-1, 1}:
        return True
    if len(labels) <= 2:
        raise Undefined(f"Nothing says which class is positive. Use {rate}_per_class.")
    return False


def _overall(rate: str, counts: ClassCounts, samples: Samples, context: Context) -> Any:
    if _is_binary(rate, samples, context):
        counted = (counts.labels == 1) == (rate == "sensitivity")
        among = counts.total(counts.actual * counted)
        counts.require(among > 0, f"There are no {_LACKING[rate]} samples.")
        return counts.total(counts.hits * counted) / among
    if isinstance(counts, PartCounts):
        return None
    values = _by_class(rate, samples, context)
    labels = counts.labels_where(counts.occurs | (context.task == "multilabel"))
    return _mean({label: values[label] for label in labels})


def _per_sample(rate: str, samples: Samples, context: Context) -> SampleValues | None:
    if context.options.get("specificity") is not None or not _is_binary(rate, samples, context):
        return None
    return share_right_where("target", rate == "sensitivity", samples, context)


def _mean(values: dict[int, float | Undefined]) -> float:
    if undefined := {label: why for label, why in values.items() if isinstance(why, Undefined)}:
        why = next(iter(undefined.values()))
        raise Undefined(f"It is undefined for class {some_of(list(undefined))}. {why}")
    return float(np.mean([value for value in values.values() if isinstance(value, float)]))


def _per_class(rate: str, samples: Samples, context: Context) -> Outcome:
    values = _by_class(rate, samples, context)
    return Outcome(parts={context.class_name(label): value for label, value in values.items()})


def _at_specificity(
    curve: Curve, least: float, context: Context
) -> tuple[float, float | Undefined]:
    """Finds the highest sensitivity, and the lowest score that then counts as positive."""
    if not (len(curve.thresholds) and curve.negatives):
        raise Undefined("It needs both positive and negative samples.")
    enough = np.flatnonzero(curve.negatives_below / curve.negatives >= least)
    if not len(enough):
        return 0.0, Undefined("No threshold that finds a positive sample is that specific.")
    threshold = float(curve.thresholds[enough[0]])
    sensitivity = float(curve.positives[enough[0] :].sum() / curve.positives.sum())
    # One yes-or-no score is ranked as it was logged, and others by `Items.softmax_ranks`.
    is_yes_or_no = context.task == "multilabel" or (context.classes or 1) == 1
    is_logit = "logits" in context.columns and (is_yes_or_no or not 0 <= threshold <= 1)
    return sensitivity, float(1 / (1 + np.exp(-threshold))) if is_logit else threshold


def _sensitivity_statistics(rows: Rows, context: Context) -> Statistics:
    if context.options["specificity"] is None:
        return predicted_labels(rows, context)
    if not has_scores(context):
        raise Undefined("To choose a threshold, it needs a column logits or probs.")
    # The threshold is a probability, so the order of the scores is not enough.
    return {**flags_of(rows, context, None), **positive_scores(rows, context)}


def _sensitivity(samples: Samples, context: Context) -> float | Outcome:
    if (least := context.options["specificity"]) is None:
        return _PLAIN_SENSITIVITY.reduce(samples, context)
    curves = curves_of(with_targets(samples), context)
    if context.task != "multilabel" and len(curves) == 1:
        value, threshold = _at_specificity(curves[1], least, context)
        return Outcome(value, {"threshold": threshold})
    values, thresholds = dict[int, float | Undefined](), {}
    for label, curve in curves.items():
        try:
            values[label], threshold = _at_specificity(curve, least, context)
            thresholds[f"threshold/{context.class_name(label)}"] = threshold
        except Undefined as why:
            values[label] = why
    return Outcome(_mean(values), thresholds)


def _sensitivity_by_part(samples: Samples, context: Context) -> Any:
    quick = _PLAIN_SENSITIVITY.reduce_parts
    return quick(samples, context) if quick and context.options["specificity"] is None else None


_PLAIN_SENSITIVITY = count_metric(
    "sensitivity",
    partial(_overall, "sensitivity"),
    "The share of the positives found, or the most at a given specificity",
    options={"specificity": Option(float, minimum=0, maximum=1, replaces="threshold")},
    higher_is_better={"": True, "threshold": None},
    per_sample=partial(_per_sample, "sensitivity"),
)
METRICS = [
    replace(
        _PLAIN_SENSITIVITY,
        statistics=_sensitivity_statistics,
        reduce=_sensitivity,
        reduce_parts=_sensitivity_by_part,
    ),
    count_metric(
        "specificity",
        partial(_overall, "specificity"),
        "The share of the negatives rejected",
        per_sample=partial(_per_sample, "specificity"),
    ),
    *(
        label_metric(f"{rate}_per_class", partial(_per_class, rate), "One value a class")
        for rate in _LACKING
    ),
]
