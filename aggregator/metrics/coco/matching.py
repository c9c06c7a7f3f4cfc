"""Runs COCO's matching and accumulation, by hotcoco's array interface."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from writer.format.arrays import Array

_BOUNDS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
AREAS = tuple(_BOUNDS)
THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = (1, 10, 100)


@dataclass(frozen=True)
class Objects:
    """The instances of many images, end to end, with either `boxes` (xywh) or `masks` (RLE)."""

    counts: Array
    labels: Array
    area: Array
    boxes: Array | None = None
    masks: list[Any] | None = None
    scores: Array | None = None
    crowd: Array | None = None

    @cached_property
    def images(self) -> Array:
        """The position of each instance's image."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


@dataclass(frozen=True)
class Curves:
    """Precision and recall, which are -1 where there is no object."""

    classes: Array
    _precision: Array
    _recall: Array

    def precision(self, area: str) -> Array:
        """By IoU threshold, recall and class."""
        return self._precision[..., AREAS.index(area), -1]

    def recall(self, area: str, detections: int) -> Array:
        """By IoU threshold and class, with at most so many detections of a class in an image."""
        return self._recall[..., AREAS.index(area), MAX_DETECTIONS.index(detections)]


def is_within(areas: Array, name: str) -> Array:
    """Tells which areas are of that size. As in pycocotools, NaN is of every size."""
    low, high = _BOUNDS[name]
    return np.asarray(~((areas < low) | (areas > high)))


def own_area(boxes: Array | None, masks: list[Any] | None) -> Array:
    """The area of each box, or else of each mask. Raises `ValueError` for damaged run lengths."""
    if boxes is not None:
        return np.asarray(boxes[:, 2] * boxes[:, 3])
    from hotcoco import mask

    return np.asarray(mask.area(masks) if masks else [], np.float64)


def match(found: Objects, truth: Objects, classes: Array, places: Array, sizes: Array) -> Curves:
    """Matches detections to objects, and accumulates precision and recall.

    `classes` is sorted, and other labels are left out. Ties go to the image of lowest place.
    """
    evaluation = evaluated(found, truth, classes, places, sizes)
    evaluation.accumulate()
    curves = evaluation.eval
    return Curves(classes, np.asarray(curves["precision"]), np.asarray(curves["recall"]))


def evaluated(found: Objects, truth: Objects, classes: Array, places: Array, sizes: Array) -> Any:
    """Returns hotcoco's `COCOeval` after matching. It numbers each side's instances from 1."""
    import hotcoco

    images = [
        {"id": place, "height": height, "width": width}
        for place, (height, width) in zip(places.tolist(), sizes.tolist(), strict=True)
    ]
    # Classes are renumbered, since hotcoco takes no negative id. One more holds all the rest.
    categories = [{"id": number, "name": str(number)} for number in range(len(classes) + 1)]
    ground_truth = hotcoco.COCO.from_arrays(
        images,
        categories,
        np.repeat(places, truth.counts),
        class_numbers(truth.labels, classes),
        np.zeros((len(truth.area), 4)) if truth.boxes is None else truth.boxes,
        area=truth.area,
        iscrowd=truth.crowd,
        segmentation=truth.masks,
    )
    table = np.zeros((len(found.labels), 7))
    table[:, 0] = np.repeat(places, found.counts)
    table[:, 1:5] = 0 if found.boxes is None else found.boxes
    table[:, 5] = found.scores
    table[:, 6] = class_numbers(found.labels, classes)
    detections = ground_truth.load_res(table, segmentation=found.masks)
    if found.masks:
        detections.update_anns(ids=np.arange(len(table)) + 1, area=found.area)
    evaluation = hotcoco.COCOeval(
        ground_truth, detections, "bbox" if found.masks is None else "segm"
    )
    evaluation.params.cat_ids = list(range(len(classes)))
    evaluation.evaluate()
    return evaluation


def class_numbers(labels: Array, classes: Array) -> Array:
    """Each label's position in `classes`, or one past the last."""
    return np.where(np.isin(labels, classes), np.searchsorted(classes, labels), len(classes))
