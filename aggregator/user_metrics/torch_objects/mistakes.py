"""Finds the columns that would give an object a wrong number, by the built-in metrics' evidence."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from aggregator.metrics.classification.items import Items
from aggregator.metrics.classification.lookalikes import scale_mistakes
from aggregator.metrics.definition import Context
from aggregator.metrics.flags import OR_AS_LOGGED, Mistake
from aggregator.metrics.regression import target_mistakes
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics
from aggregator.user_metrics.torch_objects.arguments import Chosen
from aggregator.user_metrics.torch_objects.class_scores import activation_of
from aggregator.user_metrics.torch_objects.receivers import Receiver
from writer.format.arrays import sum_by_row
from writer.format.columns import IGNORED_LABEL, INDEX, TARGET

_NOT_IGNORED = Mistake(
    f"A target of {IGNORED_LABEL} marks no target. Give the metric ignore_index={IGNORED_LABEL}."
)


def mistakes_in(
    receiver: Receiver, chosen: Mapping[str, Chosen], rows: Rows, context: Context
) -> Statistics:
    def has_numbers(name: str) -> bool:
        one = chosen.get(name)
        return bool(one and not one.keys and rows.flat(one.column)[0].dtype.kind in "iuf")

    metric, package = receiver.innermost, receiver.origin.package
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
