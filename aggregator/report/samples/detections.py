"""Says what COCO's matching makes of each of one image's detections and objects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from aggregator.metrics.coco import statistics
from aggregator.metrics.coco.annotations import read_annotations
from aggregator.metrics.coco.instances import Shapes
from aggregator.metrics.coco.matching import Objects, evaluated
from aggregator.report.samples.sample import (
    FALSE,
    IGNORED,
    MATCHED,
    MISSED,
    Sample,
    require_numbers,
)
from writer.format.arrays import ids_at

IOU = 0.5  # the first of COCO's thresholds


@dataclass(frozen=True)
class Detections:
    """One image's instances with a mark for each. `size` is its width and height, where known."""

    found: Objects
    truth: Objects
    found_marks: list[str]
    truth_marks: list[str]
    class_names: Mapping[int, str]
    size: tuple[int, int] | None


def match_detections(sample: Sample, shapes: Shapes) -> Detections:
    context = sample.context
    read = statistics.of_boxes if shapes == "boxes" else statistics.of_masks
    kept = read(sample.rows, context)
    require_numbers(kept)
    found, names = statistics.objects_in(kept, "pred"), dict(context.class_names)
    sizes = np.zeros((1, 2), np.int64)
    if context.ground_truth:
        file = read_annotations(context.ground_truth)
        ids = file.own_ids(ids_at(kept["image"], np.arange(1)))
        truth, classes = file.objects(ids, shapes), np.array(sorted(file.class_names), np.int64)
        names = {**file.class_names, **names}
        sizes = np.nan_to_num(file.known_sizes(ids)).astype(np.int64)
    else:
        truth = statistics.objects_in(kept, "target")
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
    return Detections(found, truth, found_marks, truth_marks, names, size)


def _mark(
    marks: list[str], ids: list[int], matched: list[bool], ignored: list[bool], unmatched: str
) -> None:
    for number, is_matched, is_ignored in zip(ids, matched, ignored, strict=True):
        marks[number - 1] = IGNORED if is_ignored else MATCHED if is_matched else unmatched
