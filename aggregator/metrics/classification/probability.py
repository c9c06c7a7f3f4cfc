"""Metrics of each item's own scores: top-k accuracy, log loss, Brier score and calibration."""

from __future__ import annotations

from functools import reduce

import numpy as np

from aggregator.metrics.classification import by_part
from aggregator.metrics.classification.ignoring import ALL_IGNORED, ignoring
from aggregator.metrics.classification.items import UNKNOWN, Items, pick
from aggregator.metrics.classification.labelled import (
    LABELLED,
    READS,
    SCORES,
    SINGLE_LABEL,
    class_count,
    classes_among,
    flags_of,
    has_scores,
    read_items,
    rows_per_range,
)
from aggregator.metrics.definition import Context, Option, SampleValues, Undefined
from aggregator.metrics.flags import AS_LOGGED
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_of
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format.arrays import Array
from writer.format.columns import IGNORED_LABEL


def _as_statistics(
    rows: Rows, context: Context, values: Array, *, by_order: bool = False
) -> Statistics:
    items, shares = read_items(rows, context), {}
    if values.ndim > 1:  # multilabel: the mean over labels, and the share of them that are known
        known = items.target != UNKNOWN
        values, shares = np.where(known, values, 0).mean(axis=1), {"known": known.mean(axis=1)}
    flags = flags_of(rows, context, items.has_nan | np.isnan(values), by_order=by_order)
    return {**items.summed(value=values), **shares, **flags}


def _mean_value(samples: Samples, context: Context) -> float:
    some_unknown = "known" in samples and any(samples.by_range(lambda s: (s["known"] < 1).any()))
    return samples.mean("value", per="known" if some_unknown else "items")


_own_values = mean_of("value", "items", "known")


def _mean_by_part(samples: Samples, context: Context) -> Array:
    return samples.mean_by_part("value", per="known" if "known" in samples else "items")


def _in_top_k(rows: Rows, context: Context) -> Statistics:
    items, k = read_items(rows, context), context.options["k"]
    if items.scores is None:
        return _among_top_classes(rows, context, items, k)
    scores, target = items.given_scores, items.target
    if items.yes_or_no:
        right = (scores > (0 if items.are_logits else 0.5)) == target
        return _as_statistics(rows, context, right | (k > 1))
    own = pick(scores, target)[:, None]
    ahead = np.count_nonzero(scores >= own, axis=1) - 1
    # A tie goes to the lower class, as in argmax, so the higher are not ahead after all.
    unsure = np.flatnonzero(ahead >= k)
    tied_rows, tied_classes = np.divmod(
        np.flatnonzero(scores[unsure] == own[unsure]), scores.shape[1]
    )
    higher = tied_classes > target[unsure][tied_rows]
    ahead[unsure] -= np.bincount(tied_rows[higher], minlength=len(unsure))
    return _as_statistics(rows, context, ahead < k, by_order=True)


def _among_top_classes(rows: Rows, context: Context, items: Items, k: int) -> Statistics:
    """Counts the targets that are among the best `k` classes.

    It reads the few classes that `writer.top_k` keeps in place of all the scores.
    """
    classes = rows.flat("top_classes")[0]
    all_targets = rows.flat("target")[0] if context.task == "tokens" else items.target
    best = classes.reshape(len(all_targets), -1)
    if context.task == "tokens":
        best = best[all_targets != IGNORED_LABEL]
    if best.shape[1] < k:
        raise Undefined(f"Only the top {best.shape[1]} classes were logged.")
    right = (best[:, :k] == items.target[:, None]).any(axis=1)
    return {**items.summed(value=right), **flags_of(rows, context, best[:, 0] < 0, by_order=True)}


def _log_losses(rows: Rows, context: Context) -> Statistics:
    items = read_items(rows, context)
    scores, target = items.given_scores, items.target
    if items.are_logits and items.yes_or_no:
        wrong_way = np.multiply(scores, 1 - 2 * target, dtype=np.float64)
        return _as_statistics(rows, context, np.logaddexp(0, wrong_way))
    if items.are_logits:
        margin = items.highest - pick(scores, target)
        return _as_statistics(rows, context, np.log(items.softmax_sums) + margin)
    if items.yes_or_no:
        probability = np.subtract(1 - target, scores, dtype=np.float64)
        probability *= 1 - 2 * target
    else:
        probability = items.probability_of(target)
    epsilon = float(np.finfo(scores.dtype).eps)
    np.log(np.clip(probability, epsilon, 1 - epsilon, out=probability), out=probability)
    return _as_statistics(rows, context, np.negative(probability, out=probability))


def _squared_errors(rows: Rows, context: Context) -> Statistics:
    items = read_items(rows, context)
    errors = np.clip(items.probabilities(), 0, 1)
    if items.yes_or_no:
        return _as_statistics(rows, context, np.square(errors - items.target))
    errors[np.arange(len(errors)), items.target] -= 1
    return _as_statistics(rows, context, np.square(errors).sum(axis=1))


def _brier_divisor(samples: Samples, context: Context) -> int:
    has_class_scores = context.task != "multilabel" and (context.classes or 1) > 1
    # With two classes scikit-learn halves it, to agree with the one-score form.
    return 2 if has_class_scores and classes_among(samples, context) == 2 else 1


def _brier(samples: Samples, context: Context) -> float:
    return _mean_value(samples, context) / _brier_divisor(samples, context)


def _brier_by_sample(samples: Samples, context: Context) -> SampleValues:
    own = _own_values(samples, context)
    return own._replace(values=own.values / _brier_divisor(samples, context))


def _brier_by_part(samples: Samples, context: Context) -> Array | None:
    if context.choices_vary:
        return None
    is_halved = context.task != "multilabel" and context.classes == 2
    return _mean_by_part(samples, context) / (2 if is_halved else 1)


def _confidences(rows: Rows, context: Context) -> Statistics:
    items = read_items(rows, context)
    if items.yes_or_no:
        confidence, happened = items.probabilities(), items.target == 1
    else:
        confidence, happened = items.probability_of(items.best), items.best == items.target
    return {
        "confidence": items.listed(np.clip(confidence, 0, 1)),
        "happened": items.listed(happened),
        **flags_of(rows, context, items.has_nan | np.isnan(confidence)),
    }


def _binned_gaps(samples: Samples, context: Context) -> tuple[Array, Array, float]:
    """Returns each item's bin and weighted gap, and the weight of all."""
    (confidence, weight), (happened, _) = samples.items("confidence"), samples.items("happened")
    total = len(confidence) if weight is None else weight.sum()
    # torchmetrics bins in float32, and gives a confidence of exactly 1 a bin of its own.
    edges = np.linspace(0, 1, context.options["bins"] + 1).astype(np.float32)
    bins = np.searchsorted(edges, confidence.astype(np.float32), "right")
    gaps = confidence - happened
    return bins, gaps if weight is None else gaps * weight, total


def _calibration_error(samples: Samples, context: Context) -> float:
    def add_up(some: Samples) -> Array:
        bins, gaps, total = _binned_gaps(some, context)
        return np.append(np.bincount(bins, gaps, context.options["bins"] + 2), total)

    sums = reduce(np.add, samples.by_range(add_up, rows_per_range(context)))
    if not sums[-1]:
        raise Undefined(ALL_IGNORED)
    return float(np.abs(np.trim_zeros(sums[:-1], "b")).sum() / sums[-1])


def _calibration_by_part(samples: Samples, context: Context) -> Array | None:
    if context.task != "classification":
        return None
    return by_part.calibration_error(samples, *_binned_gaps(samples, context)[:2])


METRICS = [
    Metric(
        "accuracy",
        _in_top_k,
        ignoring(_mean_value),
        SINGLE_LABEL,
        (*READS, "top_classes"),
        (*SCORES, "top_classes"),
        {"k": Option(int, minimum=1), **AS_LOGGED},
        summary="The share whose target is among the k highest scores",
        higher_is_better=True,
        reduce_parts=ignoring(_mean_by_part),
        per_sample=_own_values,
    ),
    Metric(
        "log_loss",
        _log_losses,
        ignoring(_mean_value),
        LABELLED,
        READS,
        SCORES,
        AS_LOGGED,
        summary="Cross-entropy",
        higher_is_better=False,
        reduce_parts=ignoring(_mean_by_part),
        per_sample=_own_values,
    ),
    Metric(
        "brier",
        _squared_errors,
        ignoring(_brier),
        LABELLED,
        READS,
        SCORES,
        AS_LOGGED,
        summary="Brier score",
        higher_is_better=False,
        reduce_parts=ignoring(_brier_by_part),
        per_sample=_brier_by_sample,
    ),
    Metric(
        "ece",
        _confidences,
        ignoring(_calibration_error),
        SINGLE_LABEL,
        READS,
        SCORES,
        {"bins": Option(int, 15, minimum=1, maximum=100_000, reduce_only=True), **AS_LOGGED},
        summary="Expected calibration error, over bins of equal width",
        higher_is_better=False,
        reduce_parts=ignoring(_calibration_by_part),
    ),
]


def usual(context: Context) -> list[str]:
    if not has_scores(context):
        return []
    top_five = context.task in SINGLE_LABEL and (class_count(context) or 0) > 5
    calibration = context.task == "classification"
    return [*["accuracy@5"] * top_five, "log_loss", *["ece"] * calibration]
