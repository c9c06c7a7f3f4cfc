"""Matches predictions to targets, in all of a shard's samples at once."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.nuscenes.boxes import Boxes
from aggregator.metrics.nuscenes.geometry import ground_length, pairs_by_key
from aggregator.metrics.nuscenes.rules import CLASSES, MATCH_METRES
from writer.format.arrays import Array

_PREDICTIONS_PER_CHUNK = 8192  # bounds the pairs held at once, most of which are far apart


def match(pred: Boxes, target: Boxes) -> Array:
    """For each distance and prediction, the position of its target, or -1.

    From the highest score down, and from the last of a tie, each prediction takes the nearest free
    target of its class and sample.
    """
    matched = np.full((len(MATCH_METRES), len(pred)), -1)
    if len(pred) and len(target):
        preds, targets, metres = _near_pairs(pred, target)
        order = np.lexsort((metres, -preds, -pred.score[preds]))
        for found, limit in zip(matched, MATCH_METRES, strict=True):
            near = order[metres[order] < limit]
            _take_in_order(preds[near], targets[near], found, len(target))
    return matched


def class_in_sample(boxes: Boxes) -> Array:
    return np.asarray(boxes.row * len(CLASSES) + boxes.label)


def _near_pairs(pred: Boxes, target: Boxes) -> list[Array]:
    pred_keys, target_keys = class_in_sample(pred), class_in_sample(target)
    by_key = np.argsort(target_keys, kind="stable")
    target_keys, centres = target_keys[by_key], target.translation[by_key]
    chunks = []
    for start in range(0, len(pred), _PREDICTIONS_PER_CHUNK):
        preds, at = pairs_by_key(pred_keys[start : start + _PREDICTIONS_PER_CHUNK], target_keys)
        preds += start
        metres = ground_length(pred.translation.take(preds, axis=0) - centres.take(at, axis=0))
        near = np.flatnonzero(metres < max(MATCH_METRES))
        chunks.append((preds[near], by_key[at[near]], metres[near]))
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def _take_in_order(preds: Array, targets: Array, found: Array, target_count: int) -> None:
    """Accept each pair whose boxes are both still free. One prediction's pairs are adjacent.

    Nothing can displace a pair that is the first for both its boxes, so a round accepts them all.
    """
    taken = np.zeros(target_count, bool)
    while len(preds):
        position = np.arange(len(preds))
        first_claim = np.full(target_count, len(preds))
        np.minimum.at(first_claim, targets, position)
        accepted = (np.diff(preds, prepend=-1) != 0) & (first_claim[targets] == position)
        found[preds[accepted]] = targets[accepted]
        taken[targets[accepted]] = True
        free = (found[preds] < 0) & ~taken[targets]
        preds, targets = preds[free], targets[free]
