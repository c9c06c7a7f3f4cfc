"""Finds what the matching makes of each detection. That depends on the detection's image alone.

hotcoco gives its own matches only as nested Python lists, which cost ten times its whole run.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from aggregator.metrics.coco.matching import (
    AREAS,
    MAX_DETECTIONS,
    THRESHOLDS,
    Objects,
    class_numbers,
    is_within,
)
from aggregator.metrics.groups import Groups
from writer.format.arrays import Array


@dataclass(frozen=True)
class Judged:
    """The detections that are scored, by image, class and falling score.

    `ranks` counts from 0 within an image and class. `hits` and `counted` are by area, IoU
    threshold and detection. One that is not counted is ignored: neither right nor wrong.
    """

    images: Array
    classes: Array
    scores: Array
    ranks: Array
    hits: Array
    counted: Array


def judge(found: Objects, truth: Objects, classes: Array) -> Judged:
    """Matches every image by COCO's rules. `classes` is sorted, and other labels are left out."""
    assert found.scores is not None
    pairs = _pairs(found, classes)
    order = np.lexsort((-found.scores, pairs))
    pairs = pairs[order]
    ranks = np.arange(len(order)) - np.searchsorted(pairs, pairs)
    is_scored = (ranks < MAX_DETECTIONS[-1]) & np.isin(found.labels[order], classes)
    order, pairs, ranks = order[is_scored], pairs[is_scored], ranks[is_scored]

    detections, objects, ious = _overlaps(found, order, pairs, truth, _pairs(truth, classes))
    crowd = np.asarray(truth.crowd, bool)
    hits, counted = np.zeros((2, len(AREAS), len(THRESHOLDS), len(order)), bool)
    for at, area in enumerate(AREAS):
        counted[at] = is_within(found.area[order], area)  # unless it is matched
        counts = ~crowd & is_within(truth.area, area)
        # A detection prefers an object that counts, then the best IoU, then the last object.
        liked = np.lexsort((objects, ious, counts[objects], detections, ranks[detections]))
        is_free = np.ones((len(THRESHOLDS), len(crowd)), bool)
        # Detections of one rank never compete, so they all choose at once.
        for turn in np.split(liked, np.flatnonzero(np.diff(ranks[detections[liked]])) + 1):
            may = is_free[:, objects[turn]] & (ious[turn] >= THRESHOLDS[:, None])
            firsts = np.flatnonzero(np.diff(detections[turn], prepend=-1))
            best = np.maximum.reduceat(np.where(may, np.arange(len(turn)), -1), firsts, axis=1)
            threshold, chosen = np.nonzero(best >= 0)[0], turn[best[best >= 0]]
            is_free[threshold, objects[chosen]] = crowd[objects[chosen]]
            for flags in (hits, counted):
                flags[at, threshold, detections[chosen]] = counts[objects[chosen]]
    images, numbers = np.divmod(pairs, len(classes) + 1)
    return Judged(images, numbers, found.scores[order], ranks, hits, counted)


def _pairs(objects: Objects, classes: Array) -> Array:
    """One number for each instance's image and class."""
    return np.asarray(objects.images * (len(classes) + 1) + class_numbers(objects.labels, classes))


def _overlaps(
    found: Objects, order: Array, pairs: Array, truth: Objects, true_pairs: Array
) -> tuple[Array, Array, Array]:
    """Lists each detection, by its place in `order`, and object that may match, and their IoU."""
    from hotcoco import mask

    true_order, crowd = np.argsort(true_pairs, kind="stable"), np.asarray(truth.crowd, bool)
    distinct, sizes = np.unique(true_pairs, return_counts=True)
    starts, ends = (np.searchsorted(pairs, distinct, side) for side in ("left", "right"))
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    groups = Groups(sizes)
    for at in np.flatnonzero(starts < ends).tolist():
        objects = true_order[groups.starts[at] : groups.ends[at]]
        shapes = _shapes(found, order[starts[at] : ends[at]]), _shapes(truth, objects)
        ious = np.asarray(mask.iou(*shapes, crowd[objects].tolist()))
        rows, columns = np.nonzero(ious >= THRESHOLDS[0])
        parts.append((starts[at] + rows, objects[columns], ious[rows, columns]))
    detections, objects, ious = map(np.concatenate, zip(*parts, strict=True))
    return detections, objects, ious


def _shapes(objects: Objects, at: Array) -> Any:
    if objects.boxes is not None:
        return objects.boxes[at]
    assert objects.masks is not None
    return [objects.masks[one] for one in at.tolist()]
