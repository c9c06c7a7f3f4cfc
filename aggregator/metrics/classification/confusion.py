"""Metrics of predicted labels. Each equals scikit-learn's, except that undefined is null."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from aggregator.metrics.classification import by_part
from aggregator.metrics.classification.class_counts import (
    ClassCounts,
    Confusion,
    class_counts,
    confusion_of,
    predicted_labels,
    unmeasured_labels,
)
from aggregator.metrics.classification.ignoring import (
    UNMEASURED,
    ignoring,
    note_unmeasured,
)
from aggregator.metrics.classification.labelled import (
    LABELLED,
    READS,
    SINGLE_LABEL,
    class_count,
    has_named_classes,
    require_same_choices,
    rows_per_range,
)
from aggregator.metrics.classification.shares import (
    right_on_every_label,
    share_right,
    share_right_where,
    wrong_labels,
)
from aggregator.metrics.definition import NO_DIRECTION, Context, Option, Outcome, Undefined
from aggregator.metrics.flags import AS_LOGGED, NO_ANSWER
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array
from writer.format.messages import some_of

_MAX_TABLE_CELLS = 100_000

# Each ratio's numerator and denominator for every class, and what a zero denominator means.
_RATIOS: dict[str, tuple[Callable[[ClassCounts], tuple[Array, Array]], str]] = {
    "precision": (lambda c: (c.hits, c.predicted), "is never predicted"),
    "recall": (lambda c: (c.hits, c.actual), "is never the target"),
    "f1": (lambda c: (2 * c.hits, c.actual + c.predicted), "is neither predicted nor a target"),
}


def _accuracy(samples: Samples, context: Context) -> float:
    if context.task == "multilabel":
        return sum(samples.by_range(_all_right, rows_per_range(context))) / samples.total_weight
    return float(_share_right(class_counts(samples, context), samples, context))


def _share_right(counts: ClassCounts, samples: Samples, context: Context) -> Any:
    return counts.total(counts.hits) / counts.total(counts.actual)


def _all_right(samples: Samples) -> float:
    """The weight of the samples that are right on every known label."""
    right = right_on_every_label(samples)
    return float((right if samples.weight is None else right * samples.weight).sum())


def _balanced_accuracy(counts: ClassCounts, samples: Samples, context: Context) -> Any:
    return counts.mean(counts.hits / counts.actual, counts.actual > 0)


def _micro(ratio: str, counts: ClassCounts, samples: Samples, context: Context) -> Any:
    if context.task != "multilabel":  # every miss, no answer included, counts on both sides
        return _share_right(counts, samples, context)
    fraction, why_not = _RATIOS[ratio]
    numerator, denominator = map(counts.total, fraction(counts))
    counts.require(denominator > 0, f"Every class {why_not}.")
    return numerator / denominator


def _averaged(
    ratio: str, counts: ClassCounts, samples: Samples, context: Context, *, by_support: bool
) -> Outcome:
    fraction, why_not = _RATIOS[ratio]
    numerator, denominator = fraction(counts)
    # scikit-learn averages over the classes that occur, and for multilabel over all of them.
    occurs = counts.occurs | (context.task == "multilabel")
    unmeasured = unmeasured_labels(samples, context)
    occurs[unmeasured] = False
    weights = counts.actual if by_support else occurs.astype(np.float64)
    counts.require(counts.total(weights) > 0, "Every class is never the target.")
    counts.require(counts.total(denominator) > 0, f"Every class {why_not}.")
    values = np.where(denominator > 0, numerator / denominator, 0)
    zeroed = counts.labels_where((denominator == 0) & (weights > 0))
    note = f"Counts as 0, as scikit-learn does, each class that {why_not}: {some_of(zeroed)}."
    notes = filter(None, [note if zeroed else None, note_unmeasured(unmeasured)])
    mean = counts.total(values * weights) / counts.total(weights)
    return Outcome(mean, note=" ".join(notes) or None)


def _binary(ratio: str, counts: ClassCounts, samples: Samples, context: Context) -> Any:
    (fraction, why_not), is_one = _RATIOS[ratio], counts.labels == 1
    strays = [counts.total(counts.occurs & ~is_one & (counts.labels != low)) for low in (0, -1)]
    counts.require(
        np.minimum(*strays) == 0,
        f"There are labels other than 0 and 1. Use {ratio}_macro or {ratio}_per_class.",
    )
    numerator, denominator = (counts.total(part * is_one) for part in fraction(counts))
    counts.require(denominator > 0, f"Class 1 {why_not}.")
    return numerator / denominator


def _by_class(ratio: str, counts: ClassCounts) -> list[float | None]:
    numerators, denominators = _RATIOS[ratio][0](counts)
    values, defined = np.full(len(numerators), None), np.flatnonzero(denominators)
    values[defined] = numerators[defined] / denominators[defined]
    return list(values.tolist())


def _per_class(ratio: str, samples: Samples, context: Context) -> Outcome:
    counts, undefined = class_counts(samples, context), Undefined(f"The class {_RATIOS[ratio][1]}.")
    pairs = zip(counts.labels.tolist(), _by_class(ratio, counts), strict=True)
    values = {label: undefined if value is None else value for label, value in pairs}
    values |= dict.fromkeys(unmeasured_labels(samples, context), Undefined(UNMEASURED))
    return Outcome(parts={context.class_name(label): value for label, value in values.items()})


def _per_class_table(samples: Samples, context: Context) -> Outcome:
    counts = class_counts(samples, context)
    labels = counts.labels.tolist()
    names = {"name": [context.class_name(label) for label in labels]} if context.class_names else {}
    support = counts.actual if samples.is_weighted else counts.actual.astype(np.int64)
    ratios = {ratio: _by_class(ratio, counts) for ratio in _RATIOS}
    return Outcome(table={"class": labels, **names, "support": support.tolist(), **ratios})


def _confusion_matrix(samples: Samples, context: Context) -> Outcome:
    confusion = confusion_of(samples, context)
    shown = np.sort(np.argsort(-confusion.cells, kind="stable")[:_MAX_TABLE_CELLS])
    table = {
        "target": confusion.labels[confusion.rows[shown]].tolist(),
        "pred": confusion.labels[confusion.columns[shown]].tolist(),
        "count": confusion.cells[shown].tolist(),
    }
    note = f"Only the largest {len(shown):,} of {len(confusion.cells):,} cells are listed."
    return Outcome(table=table, note=note if len(shown) < len(confusion.cells) else None)


def _mcc(counts: ClassCounts, samples: Samples, context: Context) -> Any:
    require_same_choices(samples, context)
    # No answer is one more way to answer.
    total, unanswered = counts.total(counts.actual), counts.unanswered
    counts.require(
        (counts.total(counts.actual > 0) > 1)
        & (counts.total(counts.predicted > 0) + (unanswered > 0) > 1),
        "The targets or the predictions are all one class.",
    )
    covariance = counts.total(counts.hits) * total - counts.total(counts.actual * counts.predicted)
    of_targets, of_answers = (
        counts.total(side * (counts.for_each_class(total) - side))
        for side in (counts.actual, counts.predicted)
    )
    return covariance / np.sqrt(of_targets * (of_answers + unanswered * (total - unanswered)))


def _kappa(counts: ClassCounts, samples: Samples, context: Context) -> Any:
    require_same_choices(samples, context)
    counts.require(
        counts.total(counts.occurs) > 1, "The targets and the predictions are all one class."
    )
    if context.options["weights"] != "none":
        if isinstance(counts, by_part.PartCounts):  # they lack the pairs of labels
            return None
        if samples.flagged(NO_ANSWER).found:
            raise Undefined("A `pred` of None has no distance from its target. Log a grade for it.")
        return _weighted_kappa(confusion_of(samples, context), context)
    total = counts.total(counts.actual)
    by_chance = counts.total(counts.actual * (counts.for_each_class(total) - counts.predicted))
    return 1 - (total - counts.total(counts.hits)) / (by_chance / total)


def _weighted_kappa(counts: Confusion, context: Context) -> float:
    """Weighs each miss by the distance between the two grades, or by its square."""
    if has_named_classes(context):
        raise Undefined("Names have no order. Log the grades as integers.")
    power, grades = (
        1 + (context.options["weights"] == "quadratic"),
        counts.labels.astype(np.float64),
    )
    occurs = np.flatnonzero(counts.occurs)
    misses = (np.abs(grades[counts.rows] - grades[counts.columns]) ** power * counts.cells).sum()
    by_chance = math.fsum(
        counts.actual[at]
        * (np.abs(grades[occurs] - grades[at]) ** power * counts.predicted[occurs]).sum()
        for at in occurs
    )
    return float(1 - misses * counts.actual.sum() / by_chance)


def label_metric(
    name: str,
    reduce: Callable[[Samples, Context], float | Outcome],
    summary: str,
    tasks: Sequence[str] = LABELLED,
    options: Mapping[str, Option] | None = None,
    **fields: Any,
) -> Metric:
    """Defines a metric of predicted labels. `fields` are further ones of `Metric`."""
    options = {
        "threshold": Option(float, 0.5, minimum=0, maximum=1),
        **(options or {}),
        **AS_LOGGED,
    }
    reduce = ignoring(reduce)
    fields.setdefault("higher_is_better", NO_DIRECTION if fields.get("is_table") else True)
    return Metric(
        name, predicted_labels, reduce, tasks, READS, (), options, summary=summary, **fields
    )


def count_metric(
    name: str, formula: by_part.Formula, summary: str, *more: Any, **fields: Any
) -> Metric:
    """Defines a `label_metric` by one formula of the class counts, which `per=` also uses."""
    reduce, quick = partial(_of_counts, formula), ignoring(partial(by_part.of_counts, formula))
    return label_metric(name, reduce, summary, *more, reduce_parts=quick, **fields)


def _of_counts(formula: by_part.Formula, samples: Samples, context: Context) -> Any:
    return formula(class_counts(samples, context), samples, context)


def _ratio_metrics(ratio: str) -> list[Metric]:
    side = {"precision": "pred", "recall": "target"}.get(ratio)
    averaged = partial(_averaged, ratio)
    return [
        count_metric(f"{ratio}_macro", partial(averaged, by_support=False), "Mean over classes"),
        count_metric(f"{ratio}_micro", partial(_micro, ratio), "From counts summed over classes"),
        count_metric(f"{ratio}_weighted", partial(averaged, by_support=True), "Mean by support"),
        count_metric(
            f"{ratio}_binary",
            partial(_binary, ratio),
            "Of class 1",
            SINGLE_LABEL,
            per_sample=partial(share_right_where, side, True) if side else None,
        ),
        label_metric(f"{ratio}_per_class", partial(_per_class, ratio), "One value a class"),
    ]


METRICS = [
    label_metric(
        "accuracy",
        _accuracy,
        "The share that is right (multilabel: on every label)",
        per_sample=share_right,
        errors=wrong_labels,
        reduce_parts=ignoring(partial(by_part.of_counts, _share_right)),
    ),
    count_metric("balanced_accuracy", _balanced_accuracy, "Mean recall over classes", SINGLE_LABEL),
    *(metric for ratio in _RATIOS for metric in _ratio_metrics(ratio)),
    count_metric("mcc", _mcc, "Matthews correlation coefficient", SINGLE_LABEL),
    count_metric(
        "kappa",
        _kappa,
        "Cohen's kappa",
        SINGLE_LABEL,
        {"weights": Option(str, "none", ("none", "linear", "quadratic"), reduce_only=True)},
    ),
    label_metric(
        "confusion_matrix",
        _confusion_matrix,
        "A table of the non-zero cells",
        SINGLE_LABEL,
        is_table=True,
    ),
    label_metric(
        "per_class", _per_class_table, "A table of support, precision, recall and F1", is_table=True
    ),
]


def usual(context: Context) -> list[str]:
    if context.task == "classification":
        binary = ["f1_binary"] if class_count(context) == 2 else []
        return [
            "accuracy",
            "balanced_accuracy",
            "f1_macro",
            *binary,
            "confusion_matrix",
            "per_class",
        ]
    if context.task == "multilabel":
        return ["accuracy", "f1_macro", "f1_micro", "per_class"]
    return ["accuracy", "f1_macro"]
