"""Hands a classification metric its scores in a form about which it cannot guess wrong.

torchmetrics takes a batch for logits if any score lies outside 0 to 1. Here the column's name
decides. The sigmoid or softmax is the metric's own, but it keeps large logits in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aggregator.metrics.definition import Undefined
from aggregator.user_metrics.torch_objects.receivers import origin_of

# The other multiclass metrics only rank a row's scores, among which a softmax could make ties.
_WITH_SOFTMAX = {
    "MulticlassPrecisionRecallCurve",
    "MulticlassCalibrationError",
    "MulticlassHingeLoss",
}
_LOWEST, _HIGHEST = -600, 17  # beyond these log-odds, float32 gives exactly 0 and 1
_ROUNDING = 0.01  # how far a 16-bit probability may stray from 0 to 1


def declare_scores(metric: Any, column: str, task: str | None) -> None:
    """Makes the metric's `update` take its first argument for what the column's name says."""
    if origin_of(metric).package == "classification":
        metric.update = partial(_update, metric.update, metric, column, task)


def activation_of(metric: Any) -> str | None:
    """Names the function that a classification metric applies to logits, if any."""
    if (name := origin_of(metric).name).startswith("Multiclass"):
        return "softmax" if name in _WITH_SOFTMAX else None
    return "sigmoid" if getattr(metric, "normalization", "sigmoid") == "sigmoid" else None


def _update(
    update: Callable[..., None], metric: Any, column: str, task: str | None, *args: Any, **more: Any
) -> None:
    (preds, *others), name = args, origin_of(metric).name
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
