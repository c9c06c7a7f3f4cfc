"""Draws one frame's 3D boxes from above."""

from __future__ import annotations

import numpy as np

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
from aggregator.report.samples.sample import (
    FALSE,
    IGNORED,
    MATCHED,
    MISSED,
    Sample,
    View,
    require_numbers,
)
from aggregator.report.samples.shapes import Shape, panel_of
from writer.format.arrays import Array

_RULE = (
    "From above, with x to the right and y up. Matched as nuScenes matches, with centres within "
    f"{MATCH_METRES[ERRORS_AT]:g} m: its mAP also takes 0.5, 1 and 4 m. Targets are dashed. "
    "Ignored are boxes out of range, without points, or in a bike rack."
)
# Along and across a box: around it from the middle of its front, then in to its centre.
_OUTLINE = np.array([[1, 0], [1, 1], [-1, 1], [-1, -1], [1, -1], [1, 0], [0, 0]]) / 2
_LEAST_METRES = 20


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
        Shape(str(mark), CLASSES[label], placed(outline), score)
        for mark, label, outline, score in zip(marks, labels, outlines, scores, strict=True)
    ]
    cross = " The cross is the ego vehicle." if len(vehicle) else ""
    return {
        "kind": "boxes",
        "rule": _RULE,
        "note": f"{metres:,.0f} m across.{cross}",
        "ratio": 1,
        "origin": np.rint(1000 * placed(vehicle[0])).tolist() if len(vehicle) else None,
        "panels": [panel_of(None, shapes)],
    }


def _outlines(boxes: Boxes) -> Array:
    yaw = yaw_of(boxes)
    front = np.stack([np.cos(yaw), np.sin(yaw)], axis=1) * boxes.size[:, 1:2]
    left = np.stack([-np.sin(yaw), np.cos(yaw)], axis=1) * boxes.size[:, :1]
    return np.asarray(boxes.translation[:, None, :2] + _OUTLINE @ np.stack([front, left], axis=1))
