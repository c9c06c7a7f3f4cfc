"""Arithmetic on pairs of boxes, written out by axis so that no bit depends on the batch."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.nuscenes.boxes import Boxes
from aggregator.metrics.nuscenes.rules import CLASSES
from writer.format.arrays import Array


def ground_length(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.square(vectors[:, 0]) + np.square(vectors[:, 1])))


def pairs_by_key(keys: Array, sorted_keys: Array) -> tuple[Array, Array]:
    """Finds every pair with equal keys, in order, and returns its positions in both arrays."""
    starts = np.searchsorted(sorted_keys, keys, "left")
    counts = np.searchsorted(sorted_keys, keys, "right") - starts
    left = np.repeat(np.arange(len(keys)), counts)
    return left, np.arange(len(left)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def contains(boxes: Boxes, points: Array) -> Array:
    """Whether each box holds its point, faces included."""
    offset, (width, length, height) = (points - boxes.translation).T, boxes.size.T
    inside = np.ones(len(boxes), bool)
    for axis, extent in zip(_axes(boxes.rotation), (length, width, height), strict=True):
        inside &= abs(sum(a * b for a, b in zip(axis, offset, strict=True))) <= extent / 2
    return inside


def errors_between(pred: Boxes, target: Boxes) -> Array:
    """The errors of each pair of boxes, as a row in the order of `ERRORS`.

    NaN is an error that doesn't count.
    """
    overlap = _volume(np.minimum(pred.size, target.size))
    scale = 1 - overlap / (_volume(target.size) + _volume(pred.size) - overlap)
    # A barrier looks the same from both sides.
    period = np.where(target.label == CLASSES.index("barrier"), np.pi, 2 * np.pi)
    turn = (yaw_of(target) - yaw_of(pred) + period / 2) % period - period / 2
    attribute = np.where(target.attribute == 0, np.nan, pred.attribute != target.attribute)
    translation = ground_length(pred.translation - target.translation)
    velocity = ground_length(pred.velocity - target.velocity)
    return np.stack([translation, scale, abs(turn), velocity, attribute], axis=1)


def _volume(size: Array) -> Array:
    return np.asarray(size[:, 0] * size[:, 1] * size[:, 2])


def yaw_of(boxes: Boxes) -> Array:
    x, y, _ = _axes(boxes.rotation)[0]
    return np.asarray(np.arctan2(y, x))


def _axes(rotation: Array) -> list[tuple[Array, Array, Array]]:
    """The directions in which a box's front, left side and top face."""
    w, x, y, z = rotation.T
    norm = w * w + x * x + y * y + z * z
    s = 2 / np.where(norm == 0, 1, norm)  # all zeros has a yaw of 0 in the devkit
    return [
        (1 - s * (y * y + z * z), s * (x * y + w * z), s * (x * z - w * y)),
        (s * (x * y - w * z), 1 - s * (x * x + z * z), s * (y * z + w * x)),
        (s * (x * z + w * y), s * (y * z - w * x), 1 - s * (x * x + y * y)),
    ]
