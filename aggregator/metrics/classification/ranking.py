"""AUROC and average precision: exact, and in bounded memory however many classes there are.

Both depend only on how many negatives fall below, on and above each positive's score. So the first
pass keeps the positives' scores, and a second counts the negatives against them. Two classes need
one score a sample, which is simply kept.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aggregator.metrics.classification import by_part
from aggregator.metrics.classification.ignoring import UNMEASURED, ignoring, note_unmeasured
from aggregator.metrics.classification.items import Items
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
from aggregator.metrics.definition import Context, Metric, Outcome, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from aggregator.parallel import map_in_threads
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.messages import some_of

_SCORES_PER_CHUNK = 1 << 22
_THRESHOLDS_PER_BLOCK = 1 << 16
_TOKEN_ROWS_PER_CHUNK = 16


class Curve:
    """One class's distinct positive scores, ascending, and the weight at and below each.

    May reorder `scores`.
    """

    def __init__(self, scores: Array, weight: Array | None) -> None:
        if weight is None:
            scores.sort()
        else:
            order = np.flatnonzero(weight)[np.argsort(scores[weight > 0], kind="stable")]
            scores, weight = scores[order], weight[order]
        starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))[: len(scores)]
        self.thresholds = scores[starts]
        if weight is None:
            self.positives = np.diff(starts, append=len(scores)).astype(np.float64)
        else:
            self.positives = np.add.reduceat(weight, starts)
        self.negatives = 0.0
        self.negatives_below = np.zeros(len(starts))
        self.negatives_up_to = np.zeros(len(starts))

    def count(self, scores: Array, weight: Array | None) -> tuple[float, Array, Array]:
        """The weight of these negatives: in all, below each threshold, and at or below it.

        NaN marks a place that holds none. May reorder `scores`.
        """
        if weight is None:
            scores.sort()
            total = float(scores.searchsorted(scores.dtype.type(np.nan)))
            below = scores.searchsorted(self.thresholds)
            return total, below, scores.searchsorted(self.thresholds, "right")
        present = ~np.isnan(scores)
        scores, weight, size = scores[present], weight[present], len(self.thresholds) + 1
        below, up_to = (
            np.cumsum(np.bincount(self.thresholds.searchsorted(scores, side), weight, size))[:-1]
            for side in ("right", "left")
        )
        return float(weight.sum()), below, up_to

    def count_sorted(self, scores: Array) -> None:
        """Counts all the negatives at once, in blocks that fit the cache, on several threads."""

        def count_block(start: int) -> None:
            block = slice(start, start + _THRESHOLDS_PER_BLOCK)
            thresholds = self.thresholds[block]
            first = scores.searchsorted(thresholds[0])
            near = scores[first : scores.searchsorted(thresholds[-1], "right")]
            below = near.searchsorted(thresholds)
            self.negatives_below[block] = first + below
            if len(near):  # only a tie needs the second search
                tied = np.flatnonzero(near.take(below, mode="clip") == thresholds)
                below[tied] = near.searchsorted(thresholds[tied], "right")
            self.negatives_up_to[block] = first + below

        list(map_in_threads(count_block, range(0, len(self.thresholds), _THRESHOLDS_PER_BLOCK)))
        self.negatives = float(len(scores))

    def add(self, total: float, below: Array, up_to: Array) -> None:
        self.negatives += total
        self.negatives_below += below
        self.negatives_up_to += up_to

    def auroc(self) -> float:
        self._require("positive", len(self.thresholds))
        self._require("negative", self.negatives)
        beaten = self.negatives_below + self.negatives_up_to
        beaten *= self.positives
        return float(beaten.sum() / 2 / (self.positives.sum() * self.negatives))

    def average_precision(self) -> float:
        self._require("positive", len(self.thresholds))
        found = np.cumsum(self.positives[::-1])[::-1]
        precision = found / (found + (self.negatives - self.negatives_below))
        return float((self.positives * precision).sum() / found[0])

    @staticmethod
    def _require(kind: str, count: float) -> None:
        if not count:
            raise Undefined(f"There are no {kind} samples.")


def _ranked_scores(items: Items) -> Array:
    """The scores to rank by, in a new array that has a class at a time in memory.

    A sigmoid keeps the order, and would only round distinct logits together.
    """
    as_logged = items.yes_or_no or not items.are_logits
    return items.given_scores.copy("F") if as_logged else items.probabilities("F")


def positive_scores(rows: Rows, context: Context) -> Statistics:
    items = read_items(rows, context)
    if context.task == "multilabel":
        positive = items.target == 1
        counts = positive.sum(axis=1)
        return {
            "target": arrays.lists_of(arrays.from_numpy(np.nonzero(positive)[1]), counts),
            "score": arrays.lists_of(arrays.from_numpy(items.given_scores[positive]), counts),
            **flags_of(rows, context, items.has_nan, of_scores=True),
        }
    if items.yes_or_no:
        scores = items.given_scores
    else:
        choices = class_count(context) if items.choices is None else items.choices
        scores = items.probability_of(np.where(choices == 2, 1, items.target))
        scores = scores if items.are_logits else scores.astype(items.given_scores.dtype)
    return {
        "target": items.listed(items.target),
        "score": items.listed(scores),
        **flags_of(rows, context, items.has_nan | np.isnan(scores), of_scores=True),
    }


def curves_of(samples: Samples, context: Context) -> dict[int, Curve]:
    return samples.shared(curves_of, lambda: _curves(samples, context))


def _curves(samples: Samples, context: Context) -> dict[int, Curve]:
    require_same_choices(samples, context)
    classes = classes_among(samples, context) or 0
    is_binary = context.task != "multilabel" and classes == 2
    samples = samples.for_counting()
    (target, weight), (scores, _) = samples.items("target"), samples.items("score")

    def among(chosen: Array) -> tuple[Array, Array | None]:
        return scores.take(chosen), None if weight is None else weight.take(chosen)

    if is_binary and weight is None:

        def side(label: int) -> Any:
            chosen = np.compress(target == label, scores)
            return Curve(chosen, None) if label else np.sort(chosen)

        negatives, curve = map_in_threads(side, (0, 1))
        curve.count_sorted(negatives)
        return {1: curve}
    if is_binary:
        curve = Curve(*among(np.flatnonzero(target == 1)))
        curve.add(*curve.count(*among(np.flatnonzero(target == 0))))
        return {1: curve}
    by_class = np.argsort(target, kind="stable")
    groups = np.split(by_class, np.cumsum(np.bincount(target, minlength=classes))[:-1])
    curves = [Curve(*among(group)) for group in groups]

    def count_chunk(chunk: tuple[Rows, Array | None]) -> list[tuple[float, Array, Array]]:
        rows, row_weight = chunk
        with np.errstate(all="ignore"):
            items = read_items(rows, context)
            negatives = _ranked_scores(items)
        others = (  # the positives, and a multilabel target's unknowns
            items.target != 0 if items.yes_or_no else (np.arange(len(negatives)), items.target)
        )
        negatives[others] = np.nan
        if row_weight is not None and items.counts is not None:
            row_weight = np.repeat(row_weight, items.counts)
        columns = negatives.T[:classes]  # the rest is padding
        return [curve.count(one, row_weight) for curve, one in zip(curves, columns, strict=True)]

    # The chunks depend on the classes alone, so weighted sums are grouped alike for any sharding.
    rows_per_chunk = (
        _TOKEN_ROWS_PER_CHUNK if context.task == "tokens" else _SCORES_PER_CHUNK // classes
    )
    for counted in map_in_threads(count_chunk, samples.reread(max(1, rows_per_chunk))):
        for curve, counts in zip(curves, counted, strict=True):
            curve.add(*counts)
    return dict(enumerate(curves))


def _by_class(
    measure: Callable[[Curve], float], samples: Samples, context: Context
) -> dict[int, float | Undefined]:
    values: dict[int, float | Undefined] = {}
    for label, curve in curves_of(samples, context).items():
        try:
            values[label] = measure(curve)
        except Undefined as undefined:
            values[label] = undefined
    return values


def _unmeasured(samples: Samples, context: Context) -> list[int]:
    """The labels with no known target, and so neither positives nor negatives."""
    curves = curves_of(samples, context).items()
    empty = [label for label, curve in curves if not (len(curve.thresholds) or curve.negatives)]
    return empty if context.task == "multilabel" else []


def _macro(measure: Callable[[Curve], float], samples: Samples, context: Context) -> Outcome:
    values, unmeasured = _by_class(measure, samples, context), _unmeasured(samples, context)
    values = {label: value for label, value in values.items() if label not in unmeasured}
    undefined = {label: why for label, why in values.items() if isinstance(why, Undefined)}
    if undefined:
        why = next(iter(undefined.values()))
        if len(values) == 1 and not unmeasured:
            raise why
        raise Undefined(
            f"It is undefined for class {some_of(list(undefined))}. {why} "
            "The _per_class form gives the other classes."
        )
    mean = np.mean([value for value in values.values() if isinstance(value, float)])
    return Outcome(float(mean), note=note_unmeasured(unmeasured))


def _per_class(measure: Callable[[Curve], float], samples: Samples, context: Context) -> Outcome:
    values = _by_class(measure, samples, context)
    values |= dict.fromkeys(_unmeasured(samples, context), Undefined(UNMEASURED))
    return Outcome(parts={context.class_name(label): value for label, value in values.items()})


METRICS = [
    Metric(
        f"{name}{suffix}",
        positive_scores,
        ignoring(partial(reduce, measure)),
        LABELLED,
        READS,
        SCORES,
        summary=f"{summary}: {how}",
        higher_is_better=True,
        reduce_parts=None if suffix else ignoring(quick),
    )
    for name, measure, quick, summary in (
        ("auroc", Curve.auroc, by_part.auroc, "Area under the ROC curve"),
        (
            "average_precision",
            Curve.average_precision,
            by_part.average_precision,
            "Average precision",
        ),
    )
    for suffix, reduce, how in (
        ("", _macro, "of class 1, or the mean of one against the rest"),
        ("_per_class", _per_class, "one value a class"),
    )
]


def usual(context: Context) -> list[str]:
    ranked = context.task in ("classification", "multilabel") and has_scores(context)
    return ["auroc", "average_precision"] if ranked and not context.choices_vary else []
