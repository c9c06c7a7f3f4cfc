"""Reduces the images to COCO's twelve figures, and to AP by class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from aggregator.metrics.coco.annotations import read_annotations
from aggregator.metrics.coco.instances import check_inverted
from aggregator.metrics.coco.matching import Curves, Objects, match
from aggregator.metrics.coco.resampling import Matched, ResampledCurves
from aggregator.metrics.coco.statistics import objects_in, sides
from aggregator.metrics.definition import BadData, Context, Outcome, Undefined
from aggregator.metrics.flags import OR_AS_LOGGED, is_meant
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array, ids_at, lengths_of, owner_of
from writer.format.messages import some_of

_THRESHOLDS = {None: slice(None), 0.5: slice(0, 1), 0.75: slice(5, 6)}
_OBJECTS = {
    "all": "object",
    "small": "small object (area up to 32 x 32)",
    "medium": "medium object (area from 32 x 32 to 96 x 96)",
    "large": "large object (area from 96 x 96)",
}


@dataclass(frozen=True)
class _Images:
    """What there is to match. A tie goes to the image of lowest `precedence`, then to the first."""

    found: Objects
    truth: Objects
    classes: Array
    sizes: Array
    precedence: Array
    class_names: Mapping[int, str]
    note: str | None


@dataclass(frozen=True)
class _Scored:
    curves: Curves | ResampledCurves
    images: _Images


@dataclass(frozen=True)
class Figure:
    """A `reduce` function for one line of pycocotools' summary."""

    recall: bool = False
    iou: float | None = None
    area: str = "all"
    detections: int = 100

    def __call__(self, samples: Samples, context: Context) -> Outcome:
        scored = _scored(samples, context)
        if self.recall:
            values = scored.curves.recall(self.area, self.detections)
        else:
            values = scored.curves.precision(self.area)
        mean = _mean(values[_THRESHOLDS[self.iou]], _OBJECTS[self.area])
        if isinstance(mean, Undefined):
            raise mean
        return Outcome(mean, note=scored.images.note)


def ap_per_class(samples: Samples, context: Context) -> Outcome:
    scored = _scored(samples, context)
    known = {**scored.images.class_names, **context.class_names}
    names = {label: known.get(label, str(label)) for label in scored.curves.classes.tolist()}
    uses = Counter(names.values())
    parts = {
        name if uses[name] == 1 else f"{name} ({label})": _mean(
            scored.curves.precision("all")[:, :, at], "object of this class"
        )
        for at, (label, name) in enumerate(names.items())
    }
    return Outcome(parts=parts, note=scored.images.note)


def _count_objects(samples: Samples, context: Context) -> tuple[Array, Array]:
    """Counts each image's detections, and its true objects with the crowds."""
    found = lengths_of(samples["pred"])
    if not context.ground_truth:
        return found, lengths_of(samples["target"])
    file = read_annotations(context.ground_truth)
    ids = file.own_ids(ids_at(samples["image"], np.arange(len(samples))))
    return found, np.array([len(file.by_image[one]) for one in ids], np.int64)


def count_unmatched(samples: Samples, context: Context) -> Array:
    """Counts each image's detections and objects that are in no pair at IoU 0.5."""
    found, truth = _count_objects(samples, context)
    unmatched = found + truth
    for at in np.flatnonzero((found > 0) & (truth > 0)):
        scored = _score(samples.take(np.array([at])), context)
        labels = scored.images.truth.labels[~np.asarray(scored.images.truth.crowd, bool)]
        objects = (scored.curves.classes[:, None] == labels).sum(axis=1)
        unmatched[at] -= 2 * round(float((scored.curves.recall("all", 100)[0] * objects).sum()))
    return unmatched


def _mean(values: Array, what: str) -> float | Undefined:
    defined = values[values > -1]
    if not defined.size:
        return Undefined(f"The ground truth has no {what}, crowds aside.")
    return float(defined.mean())


def _scored(samples: Samples, context: Context) -> _Scored:
    path = context.ground_truth
    if path and read_annotations(path).is_lvis and not is_meant(context):
        raise Undefined(
            f"{path.name} is an LVIS file. COCO's rules would count a detection of an unchecked "
            f"class as wrong. Export the results, and score them with the LVIS API. {OR_AS_LOGGED}"
        )
    return samples.shared("coco", lambda: _score(samples, context))


def _score(samples: Samples, context: Context) -> _Scored:
    population, drawn = samples.population, samples.drawn
    if population is None or drawn is None:
        images = _images(samples, context)
        places = np.argsort(np.argsort(images.precedence, kind="stable")) + 1
        return _Scored(
            match(images.found, images.truth, images.classes, places, images.sizes), images
        )
    images, matched = population.once("coco matched", lambda: _matched(population, context))
    drawn = drawn[np.argsort(images.precedence[drawn], kind="stable")]
    return _Scored(ResampledCurves(matched, drawn), images)


def _matched(samples: Samples, context: Context) -> tuple[_Images, Matched]:
    images = _images(samples, context)
    return images, Matched(images.found, images.truth, images.classes)


def _images(samples: Samples, context: Context) -> _Images:
    images = (_against_file if context.ground_truth else _against_targets)(samples, context)
    if not len(images.truth.labels):
        raise Undefined("The ground truth has no object.")
    return images


def _against_targets(samples: Samples, context: Context) -> _Images:
    found, truth = objects_in(samples, "pred"), objects_in(samples, "target")
    sizes = np.zeros((len(samples), 2), np.int64)
    for objects in (found, truth):
        if objects.masks:
            sizes[objects.images] = _mask_sizes(objects)
    for objects in (found, truth):
        _require_mask_sizes(samples, objects, sizes, "another of its masks")
    classes = np.union1d(truth.labels, found.labels)
    note = _joined(*_notes(samples, context, found, truth))
    return _Images(found, truth, classes, sizes, np.zeros(len(samples), np.int64), {}, note)


def _against_file(samples: Samples, context: Context) -> _Images:
    assert context.ground_truth
    file, found = read_annotations(context.ground_truth), objects_in(samples, "pred")
    ids = ids_at(samples["image"], np.arange(len(samples)))
    if samples.is_whole:
        file.require_images(list(dict(zip(samples.ids(), ids, strict=True)).values()))
    ids = file.own_ids(ids)
    sizes = np.zeros((len(ids), 2), np.int64) if found.masks is None else file.sizes(ids)
    _require_mask_sizes(samples, found, sizes, f"the image in {file.path}")
    truth = file.objects(ids, "boxes" if found.masks is None else "masks")
    # pycocotools breaks ties by image id, which an `image_id` may order otherwise than the index.
    in_file = {one: at for at, one in enumerate(file.images)}
    precedence = np.array([in_file[one] for one in ids], np.int64)
    classes, notes = np.array(sorted(file.class_names), np.int64), [*file.notes(truth)]
    if unknown := np.setdiff1d(found.labels, classes).tolist():
        notes.append(
            f"Detections with the labels {some_of(unknown)} were left out: {file.path.name} has no "
            "such category. Labels must be the file's category ids."
        )
    note = _joined(*notes, *_notes(samples, context, found, truth))
    return _Images(found, truth, classes, sizes, precedence, file.class_names, note)


def _notes(samples: Samples, context: Context, *objects: Objects) -> Iterator[str | None]:
    """Checks the logged boxes. A slice is too small to judge, and has been judged whole."""
    box_format = context.options.get("box_format")
    for side, one in zip(sides(context), objects, strict=False):
        if samples.is_whole and box_format and one.boxes is not None:
            yield check_inverted(one.boxes, one.counts, samples.ids(), side, box_format)


def _joined(*notes: str | None) -> str | None:
    return " ".join(filter(None, notes)) or None


def _mask_sizes(objects: Objects) -> Array:
    return np.array([mask["size"] for mask in objects.masks or ()], np.int64).reshape(-1, 2)


def _require_mask_sizes(samples: Samples, objects: Objects, sizes: Array, other: str) -> None:
    """Raises `BadData` for a mask whose height and width differ from `sizes`.

    pycocotools would silently count it as a miss.
    """
    if not objects.masks:
        return
    have, wanted = _mask_sizes(objects), np.repeat(sizes, objects.counts, axis=0)
    if (unequal := np.flatnonzero((have != wanted).any(axis=1))).size:
        at = unequal[0]
        raise BadData(
            f"id {samples.ids()[owner_of(at, objects.counts)]!r} has a mask of height and width "
            f"{have[at].tolist()}, but {other} has {wanted[at].tolist()}. Resize masks to the "
            "original image."
        )
