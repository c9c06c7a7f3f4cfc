"""Draws one image's boxes and instance masks, on the image or on a blank canvas."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aggregator.metrics.coco.instances import Shapes
from aggregator.metrics.coco.matching import Objects
from aggregator.metrics.coco.statistics import lacking
from aggregator.metrics.definition import Undefined
from aggregator.report.samples.detections import IOU, Detections, match_detections
from aggregator.report.samples.images import (
    SIDE,
    as_image,
    backdrop,
    data_url,
    paletted,
    subsampled,
)
from aggregator.report.samples.sample import Sample, View
from aggregator.report.samples.shapes import Shape, panel_of
from writer.errors import InputError
from writer.format.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_KINDS: tuple[Shapes, ...] = ("boxes", "masks")
_RULE = (
    f"Matched as COCO matches at IoU {IOU}, the loosest threshold of its AP. A target's box is "
    "dashed, and its mask filled. Ignored are crowds, detections inside them, labels that a "
    "ground-truth file lacks, and a class's detections past the 100th."
)
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
# Clear, the inside of a mask, and its edge. The page gives each mark its colour.
_OPACITIES = np.array([[0, 0, 0, alpha] for alpha in (0, 110, 255)])
# How far objects may reach past an image that is still taken to be in their pixels.
_OVERHANG = 1.1


def detection_view(sample: Sample) -> View:
    matched, notes = {}, []
    for kind in [one for one in _KINDS if not lacking(sample.context, one)] or _KINDS[:1]:
        try:
            matched[kind] = match_detections(sample, kind)
        except InputError as error:  # a file may have boxes, and no masks
            notes.append(str(error))
    if not matched:
        raise Undefined(notes[0])
    image = as_image(sample.image[1]) if sample.image else None
    origin, extent, fits = _frame(list(matched.values()), image)
    # Boxes in shares of the image say nothing of its proportions.
    width, height = image.size if image and fits and (extent == 1).all() else extent.tolist()
    under = backdrop(sample, image, width, height) if fits else None
    if image and not under:
        notes.append("The image has another size than the boxes suggest, so it is shown apart.")
    return {
        "kind": "boxes",
        "rule": _RULE,
        "note": " ".join(notes),
        "image": under,
        "ratio": width / height,
        "panels": [
            {
                **panel_of(kind if len(matched) > 1 else None, [*_shapes(one, origin, extent)]),
                "layers": _layers(one),
            }
            for kind, one in matched.items()
        ],
    }


def _boxes_of(objects: Objects) -> Array:
    if objects.boxes is not None:
        return objects.boxes
    from hotcoco import mask

    return np.array([mask.to_bbox(one) for one in objects.masks or ()]).reshape(-1, 4)


def _corners(objects: Objects) -> Array:
    boxes = _boxes_of(objects)
    return np.asarray(boxes[:, None, :2] + _CORNERS * boxes[:, None, 2:])


def _frame(matched: list[Detections], image: Image | None) -> tuple[Array, Array, bool]:
    """Finds the canvas's corner and size, and whether an image can fill it."""
    first, zero = matched[0], np.zeros(2)
    truth, found = (_corners(one).reshape(-1, 2) for one in (first.truth, first.found))
    if size := next((one.size for one in matched if one.size), None):
        return zero, np.array(size), True
    reach = (truth if len(truth) else found).max(axis=0, initial=0)
    if image and (reach <= _OVERHANG * np.array(image.size)).all():
        return zero, np.ones(2) if 0 < reach.max() <= _OVERHANG else np.array(image.size), True
    points = np.vstack([zero, truth, found])
    extent = 1.04 * np.ptp(points, axis=0)
    return points.min(axis=0), np.maximum(extent, extent.max() / 2 or 1), False


def _shapes(one: Detections, origin: Array, extent: Array) -> Iterator[Shape]:
    for objects, marks in ((one.truth, one.truth_marks), (one.found, one.found_marks)):
        for at, points in enumerate((_corners(objects) - origin) / extent):
            name = one.class_names.get(label := int(objects.labels[at]), f"class {label}")
            is_crowd = objects.crowd is not None and objects.crowd[at]
            score = None if objects.scores is None else float(objects.scores[at])
            yield Shape(marks[at], f"{name} (crowd)" if is_crowd else name, points, score)


def _layers(one: Detections) -> dict[str, Any]:
    """Draws the masks of each mark into one picture. A target is filled, and a prediction edged."""
    from hotcoco import mask

    layers: dict[str, Array] = {}
    for objects, marks in ((one.truth, one.truth_marks), (one.found, one.found_marks)):
        for runs, mark in zip(objects.masks or (), marks, strict=False):
            inside = subsampled(mask.decode(runs), SIDE) > 0
            levels = inside.astype(np.uint8)
            if objects is one.found:
                levels = 2 * _edge(inside).astype(np.uint8)
            layers[mark] = np.maximum(layers.get(mark, levels), levels)
    return {mark: data_url(partial(_layer, levels)) for mark, levels in layers.items()}


def _edge(inside: Array) -> Array:
    core = inside
    for _ in range(1 + max(inside.shape) // 200):
        wide = np.pad(core, 1)
        core = core & wide[:-2, 1:-1] & wide[2:, 1:-1] & wide[1:-1, :-2] & wide[1:-1, 2:]
    return np.asarray(inside & ~core)


def _layer(levels: Array, side: int) -> Image:
    return paletted(subsampled(levels, side), _OPACITIES)
