"""Notices scores and labels that look like another form of data than their names declare."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from aggregator.metrics.caveats import Caveat
from aggregator.metrics.classification.items import UNKNOWN, Items
from aggregator.metrics.definition import Context
from aggregator.metrics.samples import Statistics
from aggregator.spilling.memory import TooLarge
from writer.format.arrays import Array, sum_by_row
from writer.format.messages import some_of

_SUM_ROUNDING = 0.02

NOT_NORMALISED = Caveat(
    "`probs` does not sum to 1 over the classes, and is scored as it is. Apply a softmax over the "
    "last dimension, or declare task='multilabel' if the classes do not exclude each other."
)
_NOT_LOGITS = Caveat(
    "`logits` looks like probabilities or percentages, and is scored as logits. Log probabilities "
    "from 0 to 1 as `probs`, and 0/1 decisions as `pred`.",
    min_share=1,
)
_SOFTMAX_OF_LABELS = Caveat(
    "`probs` sums to 1 over the labels, as after a softmax. Multilabel scores need a sigmoid.",
    min_share=1,
)
_SOFTMAX_OF_ONE = Caveat(
    "`probs` is [B, 1] and always 1, as after a softmax over one score. Use a sigmoid.", min_share=1
)
_CONFIDENCES = Caveat(
    "`probs` is never below 0.5, like the confidence in `pred`, but is scored as the probability "
    "of class 1. Log that, or all the classes as [B, C].",
    min_share=1,
)
_ONE_HOT = Caveat(
    "Each target has exactly one label. If it is one-hot, declare task='classification'.",
    min_share=1,
)
_UNSHIFTED = Caveat(
    "The predictions match the next position's target far more often than their own. For a causal "
    "language model, log logits[:, :-1] or pred[:, :-1] against labels[:, 1:].",
    min_share=0.5,
)


def caveats_of(items: Items, context: Context, *, of_scores: bool) -> Statistics:
    """The caveats of the targets, with those of the scores or else of the predicted labels."""
    found = _of_scores(items, context) if of_scores else {}
    if context.task == "multilabel" and items.target.shape[1] > 1:
        found[_ONE_HOT] = _in_every_row(items, items.target, _are_one_hot)
    if items.counts is not None:
        found[_UNSHIFTED] = _is_unshifted(items, items.counts, of_scores)
    return found


def _of_scores(items: Items, context: Context) -> dict[str, Array]:
    scores = items.given_scores
    if items.are_logits:
        test = _are_within_0_and_1 if items.yes_or_no else _are_shares
        return {_NOT_LOGITS: _in_every_row(items, scores, test)}
    if not items.yes_or_no:
        return {NOT_NORMALISED: items.any_in_row(_misses(scores, 1) & items.is_scored)}
    if context.task == "multilabel" and context.classes != 1:
        return {_SOFTMAX_OF_LABELS: _in_every_row(items, scores, lambda s: ~_misses(s, 1))}
    if context.classes == 1:
        return {_SOFTMAX_OF_ONE: _in_every_row(items, scores, lambda s: s == 1)}
    if items.pred is not None:
        return {_CONFIDENCES: _in_every_row(items, scores, lambda s: s >= 0.5)}
    return {}


def _in_every_row(items: Items, values: Array, test: Callable[[Array], Array]) -> Array:
    """Flags all the rows if every scored item passes, for a caveat that needs all samples.

    One item nearly always settles it, so good data is not read again.
    """
    scored = values if items.ignored is None else values[~items.ignored]
    return np.full(items.rows, test(scored[:1]).all() and test(scored).all())


def _are_one_hot(target: Array) -> Array:
    return np.asarray((target.sum(axis=1) == 1) & (target != UNKNOWN).all(axis=1))


def _are_within_0_and_1(scores: Array) -> Array:
    return np.asarray((scores >= 0) & (scores <= 1))


def _are_shares(scores: Array) -> Array:
    scores = np.where(scores == -np.inf, 0, scores)  # the padding of absent choices
    return np.asarray((scores >= 0).all(axis=1) & ~(_misses(scores, 1) & _misses(scores, 100)))


def _misses(scores: Array, total: float) -> Array:
    return np.asarray(np.abs(scores.sum(axis=1) - total) > _SUM_ROUNDING * total)


def _is_unshifted(items: Items, counts: Array, of_scores: bool) -> Array:
    pred = items.best if of_scores and not items.yes_or_no else items.pred
    if pred is None:
        return np.zeros(len(counts), bool)
    matches_next = pred == np.roll(items.target, -1)
    matches_next[np.cumsum(counts)[counts > 0] - 1] = False  # that target is another row's
    own, following = sum_by_row(pred == items.target, counts), sum_by_row(matches_next, counts)
    return np.asarray(following > 2 * own + 1)


def explain_mismatch(
    target: Array, pred: Array, pairs: Callable[[], tuple[Array, Array, Array]]
) -> str | None:
    """Says if one class seems to have two names or numbers, from each side's ascending labels.

    `pairs` gives the confusion matrix's targets, predictions and counts, and is seldom called.
    """
    if target.dtype == object:
        return _explain_names(target.tolist(), pred.tolist())
    return _explain_numbering(target, pred, pairs)


def _explain_names(target: list[str], pred: list[str]) -> str | None:
    spellings: dict[str, list[str]] = {}
    for name in sorted({*target, *pred}):
        spellings.setdefault(name.strip().casefold(), []).append(name)
    if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
        return (
            "Some class names differ only in case or surrounding spaces, and count as separate "
            f"classes: {some_of(alike)}. If they are one class, spell it in one way."
        )
    if set(target).isdisjoint(pred):
        return (
            f"No predicted name ({some_of(pred)}) is ever a target ({some_of(target)}). If those "
            "are the same classes, name them alike."
        )
    return None


def _explain_numbering(
    target: Array, pred: Array, pairs: Callable[[], tuple[Array, Array, Array]]
) -> str | None:
    (low, high), (pred_low, pred_high) = ((side.min(), side.max()) for side in (target, pred))
    is_shifted = high - pred_high == low - pred_low and high > low
    if low == pred_low or not (is_shifted or len(target) == len(pred) == 2):
        return None
    with suppress(TooLarge):  # the ranges alone are worth a note
        target, pred, cells = pairs()
        renumbered = (
            pred + (low - pred_low) if is_shifted else np.where(pred == pred_low, low, high)
        )
        if cells[renumbered == target].sum() <= cells[pred == target].sum():
            return None
    return (
        f"The targets run from {low} to {high} and the predictions from {pred_low} to {pred_high}. "
        "If those are the same classes, number them alike."
    )
