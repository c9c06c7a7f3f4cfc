"""Finds scores and labels that cannot be what their names declare."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from aggregator.metrics.classification.items import Items
from aggregator.metrics.flags import OR_AS_LOGGED, Mistake, among
from aggregator.metrics.samples import Statistics
from writer.format.arrays import Array, sum_by_row

_SUM_ROUNDING = 0.02
_NEAR_AN_END = 0.02

NOT_NORMALISED = Mistake(
    "`probs` does not sum to 1 over the classes. Apply a softmax over the last dimension, or "
    f"declare task='multilabel' if the classes do not exclude each other. {OR_AS_LOGGED}"
)
_NOT_LOGITS = Mistake(
    "`logits` holds probabilities or percentages. Log probabilities from 0 to 1 as `probs`. "
    f"{OR_AS_LOGGED}",
    min_share=1,
)
_UNSHIFTED = Mistake(
    "The predictions match the next position's target far more often than their own. For a causal "
    f"language model, log logits[:, :-1] or pred[:, :-1] against labels[:, 1:]. {OR_AS_LOGGED}",
    min_share=0.5,
)


def scale_mistakes(items: Items) -> Statistics:
    """The mistakes that keep the scores in order, and spoil the probabilities read from them."""
    scores = items.given_scores
    if not items.are_logits and items.yes_or_no:
        return {}
    if not items.are_logits:
        return {NOT_NORMALISED: items.any_in_row(_misses(scores, 1) & items.is_scored)}
    if not _all_pass(items, _are_within_0_and_1 if items.yes_or_no else _are_shares):
        return {_NOT_LOGITS: np.zeros(items.rows, np.int8)}
    telling = np.full(len(scores), items.is_scored)
    if items.yes_or_no:
        # An untrained model's logits may lie from 0 to 1 too, but seldom stop just at an end.
        gaps = np.minimum(scores, 1 - scores)
        near = (gaps > 0) & (gaps < _NEAR_AN_END)
        telling &= near.any(axis=1) if near.ndim > 1 else near
    else:
        telling &= (scores > 0).sum(axis=1) > 1  # [1, 0] is as likely to be logits written by hand
    flags = items.any_in_row(telling)
    return {_NOT_LOGITS: among(flags, flags)}


def _all_pass(items: Items, test: Callable[[Array], Array]) -> bool:
    """Tests the scored items. The first nearly always settles it, which spares reading the rest."""
    scored = items.given_scores if items.ignored is None else items.given_scores[~items.ignored]
    return bool(test(scored[:1]).all() and test(scored).all())


def _are_within_0_and_1(scores: Array) -> Array:
    return np.asarray((scores >= 0) & (scores <= 1))


def _are_shares(scores: Array) -> Array:
    scores = np.where(scores == -np.inf, 0, scores)  # the padding of absent choices
    return np.asarray((scores >= 0).all(axis=1) & ~(_misses(scores, 1) & _misses(scores, 100)))


def _misses(scores: Array, total: float) -> Array:
    return np.asarray(np.abs(scores.sum(axis=1) - total) > _SUM_ROUNDING * total)


def shift_mistakes(items: Items) -> Statistics:
    """Flags the rows of tokens whose predictions are one position ahead of their targets."""
    if (counts := items.counts) is None or (items.pred is None and items.yes_or_no):
        return {}
    pred = items.best if items.pred is None else items.pred
    matches_next = pred == np.roll(items.target, -1)
    matches_next[np.cumsum(counts)[counts > 0] - 1] = False  # that target is another row's
    own, following = sum_by_row(pred == items.target, counts), sum_by_row(matches_next, counts)
    return {_UNSHIFTED: following > 2 * own + 3}
