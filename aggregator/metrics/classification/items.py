"""The checked targets, labels and scores of some rows, and what is computed from their scores.

An item is what gets a label: a sample, or for `tokens` each token that is not ignored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from aggregator.metrics.samples import Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array, sum_by_row

# In a multilabel target, a label that was not measured.
UNKNOWN = -1
SCORES_IN_CACHE = 1 << 16
_NORMALISERS = ("highest", "softmax_sums")
# Beyond these, float64 rounds the probabilities of different logits together.
_LEAST_APART, _MOST_APART = 1e-300, 1 - 1e-6


@dataclass(frozen=True)
class Items:
    """The targets and predictions of everything that is classified: samples or tokens.

    `scores` has a last dimension for classes, unless it is one yes-or-no score for each target.
    That is so for binary classification from one score, and for multilabel.
    """

    target: Array
    pred: Array | None
    scores: Array | None
    are_logits: bool
    counts: Array | None  # the items in each row, where that is not always one
    ignored: Array | None  # the samples that have no target, if there are any
    choices: Array | None  # each row's scores, if any row is padded

    @property
    def rows(self) -> int:
        return len(self.target if self.counts is None else self.counts)

    @property
    def is_scored(self) -> Array | bool:
        return True if self.ignored is None else ~self.ignored

    @property
    def given_scores(self) -> Array:
        assert self.scores is not None, "the metric must list SCORES in needs_one_of"
        return self.scores

    @property
    def yes_or_no(self) -> bool:
        return self.given_scores.ndim == self.target.ndim

    @cached_property
    def best(self) -> Array:
        """The first class with the highest score, or with NaN if there is one."""
        return np.asarray(self.given_scores.argmax(axis=1))

    @cached_property
    def has_nan(self) -> Array:
        scores = self.given_scores
        if self.yes_or_no:
            return np.asarray(np.isnan(scores).any(axis=1) if scores.ndim > 1 else np.isnan(scores))
        return np.asarray(~(pick(scores, self.best) > -np.inf))

    @cached_property
    def highest(self) -> Array:
        return pick(self.given_scores, self.best).astype(np.float64)

    def _powers(self) -> Iterator[tuple[slice, Array]]:
        """exp(logit - highest) in float64, a few rows at a time so that they stay in the cache."""
        scores = self.given_scores
        step = max(1, SCORES_IN_CACHE // scores.shape[1])
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            powers = scores[rows].astype(np.float64)
            powers -= self.highest[rows, None]
            yield rows, np.exp(powers, out=powers)

    @cached_property
    def softmax_sums(self) -> Array:
        return np.concatenate([np.zeros(0), *(powers.sum(axis=1) for _, powers in self._powers())])

    def normalisers(self) -> Statistics:
        """The statistics that spare a second pass each item's softmax."""
        return {name: self.listed(getattr(self, name)) for name in _NORMALISERS}

    def reuse_normalisers(self, samples: Samples) -> None:
        """Takes those of the first pass over the same rows, if it kept any."""
        vars(self).update({n: samples.items(n)[0] for n in _NORMALISERS if n in samples})

    def probabilities(self) -> Array:
        """The scores as probabilities, in a new float64 array of the same shape."""
        scores = self.given_scores
        if not self.are_logits:
            return scores.astype(np.float64)
        if self.yes_or_no:
            return np.asarray(1 / (1 + np.exp(-scores.astype(np.float64))))
        probabilities = np.empty(scores.shape)
        for rows, powers in self._powers():
            powers /= powers.sum(axis=1, keepdims=True)
            probabilities[rows] = powers
        return probabilities

    def probability_of(self, classes: Array) -> Array:
        """Each item's probability of the given class.

        It equals picking from `probabilities()`, without making the rest.
        """
        picked = pick(self.given_scores, classes).astype(np.float64)
        return np.exp(picked - self.highest) / self.softmax_sums if self.are_logits else picked

    def softmax_ranks(self, logits: Array) -> Array:
        """Turns some classes' logits, items last, into scores in the order of the probabilities.

        They are the probabilities, but log-odds near 0 and 1, which lie below 0 and above 1.
        """
        with np.errstate(all="ignore"):
            found: Array = logits.astype(np.float64)
            found -= self.highest
            np.exp(found, out=found)
            found /= self.softmax_sums
            if (low := found < _LEAST_APART).any():
                np.copyto(found, logits - self.highest - np.log(self.softmax_sums), where=low)
            if self._log_odds is not None:
                np.copyto(found, self._log_odds, where=found > _MOST_APART)
        return found

    @cached_property
    def _log_odds(self) -> Array | None:
        """Of each item's best class, where its probability is near 1. None if none is."""
        if not len(sure := np.flatnonzero(1 / self.softmax_sums > _MOST_APART)):
            return None
        others, odds = (
            self.given_scores[sure] - self.highest[sure, None],
            np.zeros(len(self.target)),
        )
        others[np.arange(len(sure)), others.argmax(axis=1)] = -np.inf
        odds[sure] = -np.logaddexp.reduce(others, axis=1)
        return odds

    def listed(self, values: Array) -> Any:
        """Groups a value for each item into a statistic with one entry for each row."""
        if self.counts is None:
            return values
        return arrays.lists_of(arrays.from_numpy(values), self.counts)

    def summed(self, **values: Array) -> Statistics:
        """Each row's sums, and in `items` what they are over, unless that is always one."""
        if self.counts is None:
            return values
        sums = {name: sum_by_row(value, self.counts) for name, value in values.items()}
        return {**sums, "items": self.counts}

    def any_in_row(self, flags: Array) -> Array:
        return flags if self.counts is None else sum_by_row(flags, self.counts) > 0


def pick(matrix: Array, columns: Array) -> Array:
    """One value from each row."""
    return np.asarray(matrix.reshape(-1).take(np.arange(len(matrix)) * matrix.shape[1] + columns))
