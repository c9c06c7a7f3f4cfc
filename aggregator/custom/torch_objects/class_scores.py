"""Converts and checks the scores and targets of classification and regression metrics.

torchmetrics takes a batch for logits if any score lies outside 0 to 1. Here the column's name
decides. The sigmoid or softmax is the metric's own, but it keeps large logits in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from aggregator.custom.torch_objects.arguments import Chosen
from aggregator.custom.torch_objects.receivers import Receiver, kind_of
from aggregator.metrics.classification.items import Items
from aggregator.metrics.classification.lookalikes import scale_mistakes
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import OR_AS_LOGGED, Mistake
from aggregator.metrics.regression import target_mistakes
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics
from writer.format.arrays import sum_by_row
from writer.format.columns import IGNORED_LABEL, INDEX, TARGET

# The other multiclass metrics only rank a row's scores, among which a softmax could make ties.
_WITH_SOFTMAX = {
    "MulticlassPrecisionRecallCurve",
    "MulticlassCalibrationError",
    "MulticlassHingeLoss",
}
_LOWEST, _HIGHEST = -600, 17  # beyond these log-odds, float32 gives exactly 0 and 1
_ROUNDING = 0.01  # how far a 16-bit probability may stray from 0 to 1
_NOT_IGNORED = Mistake(
    f"A target of {IGNORED_LABEL} marks no target. Give the metric ignore_index={IGNORED_LABEL}."
)


def declare_scores(metric: Any, column: str, task: str | None) -> None:
    """Makes the metric's `update` take its first argument for what the column's name says."""
    if kind_of(metric).package == "classification":
        metric.update = partial(_update, metric.update, metric, column, task)


def activation_of(metric: Any) -> str | None:
    """Names the function that a classification metric applies to logits, if any."""
    if (name := kind_of(metric).name).startswith("Multiclass"):
        return "softmax" if name in _WITH_SOFTMAX else None
    return "sigmoid" if getattr(metric, "normalization", "sigmoid") == "sigmoid" else None


def _update(
    update: Callable[..., None], metric: Any, column: str, task: str | None, *args: Any, **more: Any
) -> None:
    (preds, *others), name = args, kind_of(metric).name
    if name.startswith("Binary") and others:
        _require_one_score_a_label(preds, others[0], column)
    if isinstance(preds, torch.Tensor) and (preds.is_floating_point() or column == "logits"):
        if name.startswith("Multiclass") and task == "tokens":
            preds = preds.movedim(-1, 1)  # logged as [B, T, C], and taken as [B, C, T]
        if activation := activation_of(metric):
            convert = _sigmoid if activation == "sigmoid" else _softmax
            preds = convert(preds) if column == "logits" else _probabilities(preds, column)
    update(preds, *others, **more)


def _require_one_score_a_label(preds: Any, target: Any, column: str) -> None:
    """Checks what `BinaryAUROC` does not. It flattens both, and pairs whatever comes first."""
    are_tensors = isinstance(preds, torch.Tensor) and isinstance(target, torch.Tensor)
    if are_tensors and preds.numel() != target.numel():
        raise Undefined(
            f"A binary metric takes one score for each label, but a batch of `{column}` is "
            f"{list(preds.shape)} and of its target {list(target.shape)}. Log the positive "
            "class's score and label alone, or use the multiclass or multilabel metric."
        )


def _sigmoid(logits: torch.Tensor) -> torch.Tensor:
    """Even float64 ties all logits above 37, so the excess over the limits counts by its log."""
    within = logits.double().clamp(_LOWEST, _HIGHEST)
    excess = logits - within
    return (within + excess.sign() * excess.abs().log1p()).sigmoid()


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.ndim < 2 or not logits.is_floating_point():
        return logits  # the metric says what is wrong with them
    shares = logits.double().softmax(1)
    # Near 1 they round together. There, 1 - p is the sum of the others, which does not.
    logs = logits.double().log_softmax(1)
    is_sure = logs > -math.exp(-_HIGHEST)
    others = logs.masked_fill(is_sure, -math.inf).logsumexp(1, keepdim=True)
    return torch.where(
        is_sure, _sigmoid(-others), torch.where(logs < _LOWEST, _sigmoid(logs), shares)
    )


def _probabilities(scores: torch.Tensor, column: str) -> torch.Tensor:
    outside = scores[(scores < -_ROUNDING) | (scores > 1 + _ROUNDING)]
    if len(outside):
        raise Undefined(
            f"`{column}` is taken for probabilities, but holds {float(outside[0]):g}. "
            "Log logits as `logits`."
        )
    return scores.clamp(0, 1)


def mistakes_in(
    receiver: Receiver, chosen: Mapping[str, Chosen], rows: Rows, context: Context
) -> Statistics:
    def has_numbers(name: str) -> bool:
        one = chosen.get(name)
        return bool(one and not one.keys and rows.flat(one.column)[0].dtype.kind in "iuf")

    metric, package = receiver.innermost, receiver.kind.package
    found: list[Statistics] = []
    if package == "regression" and has_numbers(TARGET):
        target = rows.arrow(chosen[TARGET].column)
        found.append(target_mistakes(Rows({INDEX: rows.index, TARGET: target}), context))
    if package == "classification":
        if has_numbers(TARGET) and getattr(metric, "ignore_index", None) != IGNORED_LABEL:
            labels, counts = rows.flat(chosen[TARGET].column)
            found.append({_NOT_IGNORED: sum_by_row(labels == IGNORED_LABEL, counts) > 0})
        if chosen["preds"].leaf == "logits" and activation_of(metric) and has_numbers("preds"):
            scores, counts = rows.flat(chosen["preds"].column)
            if activation_of(metric) == "softmax" and not (counts % metric.num_classes).any():
                scores = scores.reshape(-1, metric.num_classes)
                counts = counts // metric.num_classes
            items = Items(np.zeros(len(scores), np.int8), None, scores, True, counts, None, None)
            found.append(scale_mistakes(items))
    return {_reword(k, receiver.head): v for flags in found for k, v in flags.items()}


def _reword(mistake: str, head: str) -> Mistake:
    """An object takes no options, and each head of a wrapper needs a flag of its own."""
    assert isinstance(mistake, Mistake)
    text = mistake.removesuffix(f" {OR_AS_LOGGED}")
    return Mistake(f"{head}: {text}" if head else text, mistake.min_share)
