"""Draws detections, marked as the metric matched them: on an image, or in 3D from above."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from aggregator.metrics.coco.annotations import read_annotations
from aggregator.metrics.coco.instances import Shapes
from aggregator.metrics.coco.matching import Objects, evaluated
from aggregator.metrics.coco.statistics import lacking, objects_in, of_boxes, of_masks
from aggregator.metrics.definition import Undefined
from aggregator.metrics.nuscenes.boxes import Boxes, read_boxes, read_ego, read_predictions
from aggregator.metrics.nuscenes.geometry import yaw_of
from aggregator.metrics.nuscenes.matching import match
from aggregator.metrics.nuscenes.rules import CLASSES, ERRORS_AT, MATCH_METRES
from aggregator.metrics.nuscenes.statistics import (
    metres_from_ego,
    rows_by_column,
    scored_among,
    statistics,
)
from aggregator.report.samples.images import (
    SIDE,
    as_image,
    backdrop,
    data_url,
    paletted,
    subsampled,
)
from aggregator.report.samples.sample import (
    FALSE,
    IGNORED,
    MATCHED,
    MISSED,
    Sample,
    View,
    clipped,
    require_numbers,
    rounded_apart,
)
from writer.errors import InputError
from writer.format.arrays import Array, ids_at

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_OF_A_MARK = 100
_MARKS = (MISSED, FALSE, MATCHED, IGNORED)

_IOU = 0.5  # the first of COCO's thresholds

_KINDS: tuple[Shapes, ...] = ("boxes", "masks")
_RULE = (
    f"Matched as COCO matches at IoU {_IOU}, the loosest threshold of its AP. A target's box is "
    "dashed, and its mask filled. Ignored are crowds, detections inside them, labels that a "
    "ground-truth file lacks, and a class's detections past the 100th."
)
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
# Clear, the inside of a mask, and its edge. The page gives each mark its colour.
_OPACITIES = np.array([[0, 0, 0, alpha] for alpha in (0, 110, 255)])
# How far objects may reach past an image that is still taken to be in their pixels.
_OVERHANG = 1.1

_RULE_3D = (
    "From above, with x to the right and y up. Matched as nuScenes matches, with centres within "
    f"{MATCH_METRES[ERRORS_AT]:g} m: its mAP also takes 0.5, 1 and 4 m. Targets are dashed. "
    "Ignored are boxes out of range, without points, or in a bike rack."
)
# Along and across a box: around it from the middle of its front, then in to its centre.
_OUTLINE = np.array([[1, 0], [1, 1], [-1, 1], [-1, -1], [1, -1], [1, 0], [0, 0]]) / 2
_LEAST_METRES = 20


@dataclass(frozen=True)
class _Outline:
    """A target, or with a score a prediction. `points` is [N, 2], in shares of the picture."""

    mark: str
    name: str
    points: Array
    score: float | None = None


def _panel_of(title: str | None, shapes: Sequence[_Outline]) -> dict[str, Any]:
    """Counts every shape, and keeps those of each mark that have the highest scores."""
    ordered = sorted(shapes, key=lambda one: -np.inf if one.score is None else -one.score)
    kept = []
    for kind in product(_MARKS, (False, True)):
        kept += [one for one in ordered if (one.mark, one.score is None) == kind][:_MOST_OF_A_MARK]
    scores = iter(rounded_apart(one.score for one in kept if one.score is not None))
    # A match is two shapes.
    counts = Counter(one.mark for one in shapes if one.mark != MATCHED or one.score is not None)
    return {
        "title": title,
        "counts": {mark: counts[mark] for mark in _MARKS if counts[mark]},
        "undrawn": len(shapes) - len(kept),
        "layers": {},
        "shapes": [
            {
                "mark": one.mark,
                "name": clipped(one.name),
                "score": None if one.score is None else next(scores),
                "points": np.rint(1000 * one.points.clip(-9, 9)).astype(int).ravel().tolist(),
            }
            for one in kept
        ],
    }


@dataclass(frozen=True)
class _Detections:
    """One image's instances with a mark for each. `size` is its width and height, where known."""

    found: Objects
    truth: Objects
    found_marks: list[str]
    truth_marks: list[str]
    class_names: Mapping[int, str]
    size: tuple[int, int] | None


def _match_detections(sample: Sample, shapes: Shapes) -> _Detections:
    context = sample.context
    read = of_boxes if shapes == "boxes" else of_masks
    kept = read(sample.rows, context)
    require_numbers(kept)
    found, names = objects_in(kept, "pred"), dict(context.class_names)
    sizes = np.zeros((1, 2), np.int64)
    if context.ground_truth:
        file = read_annotations(context.ground_truth)
        ids = file.own_ids(ids_at(kept["image"], np.arange(1)))
        truth, classes = file.objects(ids, shapes), np.array(sorted(file.class_names), np.int64)
        names = {**file.class_names, **names}
        sizes = np.nan_to_num(file.known_sizes(ids)).astype(np.int64)
    else:
        truth = objects_in(kept, "target")
        classes = np.union1d(truth.labels, found.labels)
        if masks := truth.masks or found.masks:
            sizes = np.array([masks[0]["size"]])
    # What the matching passes over: a label that the file lacks, or a rank past the hundredth.
    found_marks, truth_marks = [IGNORED] * len(found.labels), [IGNORED] * len(truth.labels)
    if len(classes):
        evaluation = evaluated(found, truth, classes, np.ones(1, np.int64), sizes)
        any_area = list(evaluation.params.area_rng[0])
        for one in (each for each in evaluation.eval_imgs if each and each["aRng"] == any_area):
            _mark(found_marks, one["dtIds"], one["dtMatched"][0], one["dtIgnore"][0], FALSE)
            _mark(truth_marks, one["gtIds"], one["gtMatched"][0], one["gtIgnore"], MISSED)
    height, width = sizes[0].tolist()
    size = (width, height) if width and height else None
    return _Detections(found, truth, found_marks, truth_marks, names, size)


def _mark(
    marks: list[str], ids: list[int], matched: list[bool], ignored: list[bool], unmatched: str
) -> None:
    for number, is_matched, is_ignored in zip(ids, matched, ignored, strict=True):
        marks[number - 1] = IGNORED if is_ignored else MATCHED if is_matched else unmatched


def detection_view(sample: Sample) -> View:
    matched, notes = {}, []
    for kind in [one for one in _KINDS if not lacking(sample.context, one)] or _KINDS[:1]:
        try:
            matched[kind] = _match_detections(sample, kind)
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
                **_panel_of(kind if len(matched) > 1 else None, [*_shapes(one, origin, extent)]),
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


def _frame(matched: list[_Detections], image: Image | None) -> tuple[Array, Array, bool]:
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


def _shapes(one: _Detections, origin: Array, extent: Array) -> Iterator[_Outline]:
    for objects, marks in ((one.truth, one.truth_marks), (one.found, one.found_marks)):
        for at, points in enumerate((_corners(objects) - origin) / extent):
            name = one.class_names.get(label := int(objects.labels[at]), f"class {label}")
            is_crowd = objects.crowd is not None and objects.crowd[at]
            score = None if objects.scores is None else float(objects.scores[at])
            yield _Outline(marks[at], f"{name} (crowd)" if is_crowd else name, points, score)


def _layers(one: _Detections) -> dict[str, Any]:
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


def detection3d_view(sample: Sample) -> View:
    require_numbers(statistics(sample.rows, sample.context))
    sources = rows_by_column(sample.rows, sample.context)
    pred, target = read_predictions(sample.rows), read_boxes(sources["target"], "target")
    racks = read_boxes(sources["bike_racks"], "bike_racks") if "bike_racks" in sources else None
    ego = read_ego(sources["ego_translation"]) if "ego_translation" in sources else None
    pred_metres, target_metres = metres_from_ego(pred, target, ego, 1)
    said, meant = scored_among(pred, pred_metres, racks), scored_among(target, target_metres, racks)
    partners = match(pred.take(said), target.take(meant))[ERRORS_AT]
    pred_marks, target_marks = (np.full(len(boxes), IGNORED, object) for boxes in (pred, target))
    pred_marks[said] = np.where(partners >= 0, MATCHED, FALSE)
    target_marks[meant] = MISSED
    target_marks[meant[partners[partners >= 0]]] = MATCHED

    outlines = np.concatenate([_outlines(pred), _outlines(target)])
    marks, labels = [*pred_marks, *target_marks], [*pred.label, *target.label]
    scores = [*pred.score.tolist(), *[None] * len(target)]
    # A box that is far out of range would shrink the others to nothing.
    framed = outlines[[*said, *(len(pred) + meant)]] if len(said) + len(meant) else outlines
    vehicle = np.zeros((0, 2)) if ego is None else ego[~np.isnan(ego).any(axis=1), :2]
    points = np.vstack([framed.reshape(-1, 2), vehicle])
    low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else np.zeros((2, 2))
    metres = max(_LEAST_METRES, 1.15 * float((high - low).max()))

    def placed(where: Array) -> Array:
        return np.asarray((where - (low + high) / 2) / [metres, -metres] + 0.5)

    shapes = [
        _Outline(str(mark), CLASSES[label], placed(outline), score)
        for mark, label, outline, score in zip(marks, labels, outlines, scores, strict=True)
    ]
    cross = " The cross is the ego vehicle." if len(vehicle) else ""
    return {
        "kind": "boxes",
        "rule": _RULE_3D,
        "note": f"{metres:,.0f} m across.{cross}",
        "ratio": 1,
        "origin": np.rint(1000 * placed(vehicle[0])).tolist() if len(vehicle) else None,
        "panels": [_panel_of(None, shapes)],
    }


def _outlines(boxes: Boxes) -> Array:
    yaw = yaw_of(boxes)
    front = np.stack([np.cos(yaw), np.sin(yaw)], axis=1) * boxes.size[:, 1:2]
    left = np.stack([-np.sin(yaw), np.cos(yaw)], axis=1) * boxes.size[:, :1]
    return np.asarray(boxes.translation[:, None, :2] + _OUTLINE @ np.stack([front, left], axis=1))
