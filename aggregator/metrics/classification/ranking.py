"""AUROC and average precision: exact, and in bounded memory however many classes there are.

Both depend only on how many negatives fall below, on and above each positive's score. So the first
pass keeps the positives' scores and the softmax's normalisers, and a second counts the negatives
against them. Two classes need one score a sample, which is kept and counted by ranges of scores.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from aggregator.metrics.classification import by_part
from aggregator.metrics.classification.curve import Counted, Curve, with_absent_classes
from aggregator.metrics.classification.ignoring import UNMEASURED, ignoring, note_unmeasured
from aggregator.metrics.classification.items import pick
from aggregator.metrics.classification.labelled import (
    LABELLED,
    READS,
    SCORES,
    class_count,
    classes_among,
    flags_of,
    has_scores,
    read_items,
    require_same_choices,
)
from aggregator.metrics.classification.negatives import (
    negative_scores,
    reread_items,
    rows_per_chunk,
)
from aggregator.metrics.classification.reweighting import rank_once
from aggregator.metrics.classification.score_ranges import Areas, areas_by_ranges
from aggregator.metrics.definition import Context, Outcome, Undefined
from aggregator.metrics.flags import AS_LOGGED
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.messages import some_of


def positive_scores(rows: Rows, context: Context) -> Statistics:
    items = read_items(rows, context)
    if context.task == "multilabel":
        positive = items.target == 1
        counts = positive.sum(axis=1)
        return {
            "target": arrays.lists_of(arrays.from_numpy(np.nonzero(positive)[1]), counts),
            "score": arrays.lists_of(arrays.from_numpy(items.given_scores[positive]), counts),
            **flags_of(rows, context, items.has_nan, by_order=True),
        }
    if items.yes_or_no:
        scores = items.given_scores
    else:
        choices = class_count(context) if items.choices is None else items.choices
        own = np.where(choices == 2, 1, items.target)
        scores = pick(items.given_scores, own)
        scores = items.softmax_ranks(scores) if items.are_logits else scores
    # A second softmax keeps the order of the samples only for two classes.
    by_order = not items.are_logits or class_count(context) == 2
    return {
        "target": items.listed(items.target),
        "score": items.listed(scores),
        **({} if by_order else items.normalisers()),
        **flags_of(rows, context, items.has_nan | np.isnan(scores), by_order=by_order),
    }


def curves_of(samples: Samples, context: Context) -> dict[int, Curve]:
    return samples.shared(curves_of, lambda: _curves(samples, context))


def _is_binary(samples: Samples, context: Context) -> bool:
    require_same_choices(samples, context)
    return context.task != "multilabel" and classes_among(samples, context) == 2


def _curves(samples: Samples, context: Context) -> dict[int, Curve]:
    is_binary, classes = _is_binary(samples, context), classes_among(samples, context) or 0
    population, drawn = samples.population, samples.drawn
    if population is not None and drawn is not None and not (is_binary or context.choices_vary):
        ranking = population.once(rank_once, lambda: rank_once(population, context, classes))
        if ranking and (reweighted := ranking.curves(drawn)):
            return reweighted
    counted = samples.for_counting()
    (target, weight), (scores, _) = counted.items("target"), counted.items("score")

    def among(chosen: Array) -> tuple[Array, Array | None]:
        return scores.take(chosen), None if weight is None else weight.take(chosen)

    if is_binary:
        curve = Curve.of(*among(np.flatnonzero(target == 1)))
        curve.add(*curve.count(*among(np.flatnonzero(target == 0))))
        return {1: curve}
    by_class, sizes = np.argsort(target, kind="stable"), np.bincount(target, minlength=classes)
    labels = np.flatnonzero(sizes)
    groups = np.split(by_class, np.cumsum(sizes[labels])[:-1])
    curves = [Curve.of(*among(group)) for group in groups[: len(labels)]]

    def count_chunk(
        rows: Rows, row_weight: Array | None, some: Samples | None
    ) -> tuple[list[Counted], Array]:
        items = reread_items(rows, some, context)
        if row_weight is not None and items.counts is not None:
            row_weight = np.repeat(row_weight, items.counts)
        targets = items.target if row_weight is None else items.target[row_weight > 0]
        # This matters only for a class with no positives.
        is_negative = (targets == 0).any(axis=0) if items.yes_or_no else len(targets) > 0
        pairs = zip(curves, negative_scores(items, labels), strict=True)
        return [curve.count(scores, row_weight) for curve, scores in pairs], np.asarray(is_negative)

    has_negatives = np.zeros(classes, bool)
    for found, is_negative in counted.by_chunk(count_chunk, rows_per_chunk(context, classes)):
        has_negatives |= is_negative
        for curve, counts in zip(curves, found, strict=True):
            curve.add(*counts)
    return with_absent_classes(dict(zip(labels.tolist(), curves, strict=True)), has_negatives)


def _areas_of(samples: Samples, context: Context) -> Mapping[int, Curve | Areas]:
    def find() -> Mapping[int, Curve | Areas]:
        if _is_binary(samples, context) and (areas := areas_by_ranges(samples, context)):
            return {1: areas}
        return curves_of(samples, context)

    return samples.shared(_areas_of, find)


def _measured(measure: str, curve: Curve | Areas) -> float | Undefined:
    try:
        return float(getattr(curve, measure)())
    except Undefined as undefined:
        return Undefined.from_error(undefined)


def _by_class(measure: str, samples: Samples, context: Context) -> dict[int, float | Undefined]:
    curves, of_curve = _areas_of(samples, context), cache(partial(_measured, measure))
    return dict(zip(curves, map(of_curve, curves.values()), strict=True))


def _unmeasured(samples: Samples, context: Context) -> list[int]:
    """The labels with no known target, and so neither positives nor negatives."""
    curves = curves_of(samples, context).items() if context.task == "multilabel" else ()
    return [label for label, curve in curves if not (len(curve.thresholds) or curve.negatives)]


def _macro(measure: str, samples: Samples, context: Context) -> Outcome:
    curves, unmeasured = _areas_of(samples, context), _unmeasured(samples, context)
    if left_out := set(unmeasured):
        curves = {label: curve for label, curve in curves.items() if label not in left_out}
    values = {curve: _measured(measure, curve) for curve in set(curves.values())}
    failing = {curve for curve, value in values.items() if isinstance(value, Undefined)}
    if undefined := [label for label, curve in curves.items() if curve in failing]:
        why = values[curves[undefined[0]]]
        if isinstance(why, Undefined) and len(curves) == 1 and not unmeasured:
            raise why
        raise Undefined(
            f"It is undefined for class {some_of(undefined)}. {why} "
            "The _per_class form gives the other classes."
        )
    mean = np.array([values[curve] for curve in curves.values()], np.float64).mean()
    return Outcome(float(mean), note=note_unmeasured(unmeasured))


def _per_class(measure: str, samples: Samples, context: Context) -> Outcome:
    values = _by_class(measure, samples, context)
    values |= dict.fromkeys(_unmeasured(samples, context), Undefined(UNMEASURED))
    return Outcome(parts={context.class_name(label): value for label, value in values.items()})


METRICS = [
    Metric(
        f"{name}{suffix}",
        positive_scores,
        ignoring(partial(reduce, name)),
        LABELLED,
        READS,
        SCORES,
        AS_LOGGED,
        summary=f"{summary}: {how}",
        higher_is_better=True,
        reduce_parts=None if suffix else ignoring(quick),
    )
    for name, quick, summary in (
        ("auroc", by_part.auroc, "Area under the ROC curve"),
        ("average_precision", by_part.average_precision, "Average precision"),
    )
    for suffix, reduce, how in (
        ("", _macro, "of class 1, or the mean of one against the rest"),
        ("_per_class", _per_class, "one value a class"),
    )
]


def usual(context: Context) -> list[str]:
    ranked = context.task in ("classification", "multilabel") and has_scores(context)
    return ["auroc", "average_precision"] if ranked and not context.choices_vary else []
