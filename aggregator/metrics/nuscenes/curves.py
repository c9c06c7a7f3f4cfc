"""Ranks every sample's predictions together, and reads the figures off the curves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aggregator.metrics.nuscenes import rules
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array

_RECALLS = np.linspace(0, 1, 101)
_FIRST_COUNTED = rules.MIN_RECALL_PERCENT + 1


@dataclass(frozen=True)
class Figures:
    """Average precisions and errors, with a row for each class.

    An error from which the class is exempt is NaN.
    """

    ap: Array
    errors: Array

    @property
    def mean_ap(self) -> float:
        return float(self.ap.mean(axis=1).mean())

    @property
    def mean_errors(self) -> Array:
        return np.asarray(np.nanmean(self.errors, axis=0))

    @property
    def nds(self) -> float:
        total = rules.MAP_WEIGHT * self.mean_ap + np.maximum(1 - self.mean_errors, 0).sum()
        return float(total / (rules.MAP_WEIGHT + len(rules.ERRORS)))


def compute_figures(samples: Samples) -> Figures:
    score, label, matched, errors = (
        samples.items(name)[0] for name in ("score", "label", "matched", "errors")
    )
    errors = errors.reshape(-1, len(rules.ERRORS))
    error_row = np.cumsum(matched >> rules.ERRORS_AT & 1, dtype=np.int64) - 1
    figures = Figures(
        np.zeros((len(rules.CLASSES), len(rules.MATCH_METRES))),
        np.ones((len(rules.CLASSES), len(rules.ERRORS))),
    )
    for number, targets in enumerate(samples["targets"].sum(axis=0)):
        own = np.flatnonzero(label == number)
        ranked = own[np.argsort(score[own], kind="stable")[::-1]]  # the last of a tie comes first
        scores, bits = score[ranked], matched[ranked]
        for distance in range(len(rules.MATCH_METRES)):
            hit = (bits >> distance & 1).astype(bool)
            if not hit.any():
                continue
            found = np.cumsum(hit)
            recall, precision = found / targets, found / np.arange(1, len(hit) + 1)
            figures.ap[number, distance] = _average_precision(recall, precision)
            if distance == rules.ERRORS_AT:
                cutoffs = np.interp(_RECALLS, recall, scores, right=0)
                figures.errors[number] = [
                    _mean_error(one, scores[hit], cutoffs)
                    for one in errors[error_row[ranked[hit]]].T
                ]
    for name, exempt in rules.EXEMPT.items():
        figures.errors[rules.CLASSES.index(name), list(map(rules.ERRORS.index, exempt))] = np.nan
    return figures


def _average_precision(recall: Array, precision: Array) -> float:
    sampled = np.interp(_RECALLS, recall, precision, right=0)[_FIRST_COUNTED:]
    return float(np.maximum(sampled - rules.MIN_PRECISION, 0).mean()) / (1 - rules.MIN_PRECISION)


def _mean_error(errors: Array, scores: Array, cutoffs: Array) -> float:
    """The matches' running mean error, averaged over the score cutoffs of the recalls reached."""
    last = np.flatnonzero(cutoffs).max(initial=0)
    counted = np.cumsum(~np.isnan(errors))
    if last < _FIRST_COUNTED or not counted[-1]:
        return 1.0
    running = np.nancumsum(errors) / np.maximum(counted, 1)
    return float(np.interp(cutoffs[_FIRST_COUNTED : last + 1], scores[::-1], running[::-1]).mean())
