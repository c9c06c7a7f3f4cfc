"""Hands a classification metric its scores in a form about which it cannot guess wrong.

torchmetrics takes a batch for logits if any score lies outside 0 to 1. Here the column's name
decides. The sigmoid or softmax is the one that the metric would have applied, so the bits agree.
"""

from __future__ import annotations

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
_ROUNDING = 0.01  # how far a 16-bit probability may stray from 0 to 1


def declare_scores(metric: Any, column: str, task: str | None) -> None:
    """Makes the metric's `update` take its first argument for what the column's name says."""
    if origin_of(metric).package == "classification":
        metric.update = partial(_update, metric.update, metric, column, task)


def _update(
    update: Callable[..., None], metric: Any, column: str, task: str | None, *args: Any, **more: Any
) -> None:
    (preds, *others), name = args, origin_of(metric).name
    if name.startswith("Binary") and others:
        _require_one_score_a_label(preds, others[0], column)
    if isinstance(preds, torch.Tensor) and (preds.is_floating_point() or column == "logits"):
        if not name.startswith("Multiclass"):
            if getattr(metric, "normalization", "sigmoid") == "sigmoid":
                preds = preds.sigmoid() if column == "logits" else _probabilities(preds, column)
        else:
            if task == "tokens":  # logged as [B, T, C], and taken as [B, C, T]
                preds = preds.movedim(-1, 1)
            if name in _WITH_SOFTMAX:
                preds = _softmax(preds) if column == "logits" else _probabilities(preds, column)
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


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.ndim < 2 or not logits.is_floating_point():
        return logits  # the metric says what is wrong with them
    # Over the last axis, as the metric does it. Over another, torch rounds differently.
    return logits.movedim(1, -1).softmax(-1).movedim(-1, 1)


def _probabilities(scores: torch.Tensor, column: str) -> torch.Tensor:
    outside = scores[(scores < -_ROUNDING) | (scores > 1 + _ROUNDING)]
    if len(outside):
        raise Undefined(
            f"`{column}` is taken for probabilities, but holds {float(outside[0]):g}. "
            "Log logits as `logits`."
        )
    return scores.clamp(0, 1)
