"""Says when boxes or labels seem to be in another form than they were read in.

Nothing here changes a value. Each check sees the images in index order, whatever the sharding.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aggregator.metrics.coco.instances import BOX_FORMATS, as_logged, to_xywh
from aggregator.metrics.coco.matching import Objects
from aggregator.metrics.definition import BadData
from writer.format.arrays import Array, owner_of
from writer.format.messages import some_of

_IMAGES_TRIED = 200
_FEWEST_MATCHES = 3
_MANY_BOXES = 30


def check_inverted(
    boxes: Array, counts: Array, ids: list[object], column: str, box_format: str
) -> str | None:
    """Words the boxes of negative width or height. Raises `BadData` if most are so."""
    inverted = np.flatnonzero((boxes[:, 2] < 0) | (boxes[:, 3] < 0))
    if not inverted.size:
        return None
    problem = (
        f"id {ids[owner_of(inverted[0], counts)]!r}: column {column!r} has the box "
        f"{as_logged(boxes[inverted[:1]], box_format)[0].tolist()}, whose width or height is "
        f"negative under box_format={box_format}. That is so for {inverted.size:,} of "
        f"{len(boxes):,} boxes."
    )
    fix = f"one of {', '.join(BOX_FORMATS)}, as in coco(box_format=xywh)."
    if 2 * inverted.size > len(boxes):
        raise BadData(f"{problem} Set that option to the format logged, {fix}")
    return (
        f"At {problem} Such a box matches nothing, as in pycocotools. If the boxes have another "
        f"format, set that option to {fix}"
    )


def notes_on_boxes(boxes: Array, column: str, box_format: str) -> Iterator[str]:
    """Looks at one logged column's boxes alone."""
    if len(boxes) and 0 < boxes.max() <= 1.5:
        yield (
            f"The boxes in {column!r} look normalised to 0 to 1, and were read as pixels, so every "
            "one is small. Multiply them by the image's width and height."
        )
    if box_format != "xyxy" and len(boxes) >= _MANY_BOXES:
        logged = as_logged(boxes, box_format)
        if (logged[:, 2:] >= logged[:, :2]).all():
            yield (
                f"Every box in {column!r} would also be valid as corners, which is rare under "
                f"box_format={box_format}. If they are corners, set box_format=xyxy."
            )


def note_on_sizes(found: Objects, sizes: Array) -> str | None:
    """Says when many boxes reach well outside their images. An unknown size is NaN."""
    assert found.boxes is not None
    boxes = found.boxes[: found.counts[:_IMAGES_TRIED].sum()]
    limits = np.repeat(sizes[:_IMAGES_TRIED, ::-1], found.counts[:_IMAGES_TRIED], axis=0)
    outside = np.count_nonzero((boxes[:, :2] + boxes[:, 2:] > 1.2 * limits).any(axis=1))
    if outside < max(_FEWEST_MATCHES, len(boxes) / 4):
        return None
    return (
        "Many predicted boxes reach well outside their images. Scale them back to the original "
        "image's size, and check box_format."
    )


def note_on_better_reading(
    found: Objects, truth: Objects, classes: Array, box_format: str | None
) -> str | None:
    """Names another reading of the predictions under which far more of them would be right.

    It tries the best detection in each of the first images that have both detections and objects.
    """
    assert found.scores is not None
    images = np.flatnonzero((found.counts > 0) & (truth.counts > 0))[:_IMAGES_TRIED]
    if len(images) < _FEWEST_MATCHES:
        return None
    best = [at[found.scores[at].argmax()] for at in _positions(found, images)]
    # Each detection is paired with every object of its image.
    sizes, objects = truth.counts[images], np.concatenate(_positions(truth, images))
    detections, starts = np.repeat(best, sizes), np.cumsum(sizes) - sizes
    labels, wanted = found.labels[detections], truth.labels[objects]
    same_class, overlaps = labels == wanted, np.ones(len(objects), bool)
    readings = {}
    if found.boxes is not None and truth.boxes is not None and box_format:
        boxes, targets = found.boxes[detections], truth.boxes[objects]
        overlaps = _overlap(boxes, targets)
        for how, other in _box_readings(boxes, targets, same_class, box_format):
            readings[how] = same_class & _overlap(other, targets)
    for how, other in _label_readings(labels, classes):
        readings[how] = (other == wanted) & overlaps

    def count(matches: Array) -> int:
        return int(np.logical_or.reduceat(matches, starts).sum())

    how = max(readings, key=lambda one: count(readings[one]))
    now, then = count(same_class & overlaps), count(readings[how])
    if then < max(_FEWEST_MATCHES, len(images) / 3, 2 * now + 1):
        return None
    return (
        f"Of {len(images)} images tried, the best detection fits an object in {now}, but would in "
        f"{then} {how}. Log the predictions in the ground truth's form."
    )


def _positions(objects: Objects, images: Array) -> list[Array]:
    ends = np.cumsum(objects.counts)
    return [np.arange(ends[image] - objects.counts[image], ends[image]) for image in images]


def _box_readings(
    boxes: Array, targets: Array, same_class: Array, box_format: str
) -> Iterator[tuple[str, Array]]:
    for other in BOX_FORMATS:
        if other != box_format:
            yield f"if the boxes were read as {other}", to_xywh(as_logged(boxes, box_format), other)
    yield "with x and y swapped, as from yxyx", boxes[:, [1, 0, 3, 2]]
    ratios = (targets[:, 2:] / boxes[:, 2:])[same_class]
    if len(ratios := ratios[np.isfinite(ratios).all(axis=1)]):
        scale = np.median(ratios, axis=0)
        by = some_of([float(f"{one:.3g}") for one in scale])
        yield f"with x and y scaled by {by}, as from a resized image", boxes * np.tile(scale, 2)


def _label_readings(labels: Array, classes: Array) -> Iterator[tuple[str, Array]]:
    yield "with 1 added to each label", labels + 1
    yield "with 1 taken from each label", labels - 1
    for first in (0, 1):
        how = f"if the labels were positions, from {first}, among the sorted category ids"
        yield how, classes.take(labels - first, mode="clip")


def _overlap(boxes: Array, others: Array) -> Array:
    """Whether each pair's IoU is above a half."""
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], others[:, :2] + others[:, 2:])
    both = np.maximum(ends - np.maximum(boxes[:, :2], others[:, :2]), 0).prod(axis=1)
    areas = boxes[:, 2:].prod(axis=1) + others[:, 2:].prod(axis=1)
    return np.asarray((both > 0) & (3 * both > areas))
