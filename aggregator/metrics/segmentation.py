"""Semantic segmentation: overlaps summed over all pixels of the whole set, then divided."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from aggregator.metrics.definition import Context, Metric, Option, Outcome, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array

_MAX_CLASSES = 1 << 16
_USUAL_VOID = 255
_COUNTS = ("both", "actual", "predicted")

# From the pixels in both, and those in the target plus those predicted.
_Ratio = Callable[[Array, Array], Array]


def _declared_classes(context: Context) -> int | None:
    named = max(context.class_names) + 1 if context.class_names else None
    classes: int | None = context.options["classes"] or named
    return classes


def _class_pixels(rows: Rows, context: Context) -> Statistics:
    """For each image, the classes that it has, and their pixel counts."""
    ignore, classes = context.options["ignore"], _declared_classes(context)
    (pred, sizes), (target, _) = rows.flat("pred"), rows.flat("target")
    rows.require_same_shape("pred", "target")
    found: dict[str, list[Array]] = {name: [] for name in ("label", *_COUNTS)}
    for row, end in enumerate(np.cumsum(sizes)):
        predicted, actual = (
            side[end - sizes[row] : end].astype(np.int64) for side in (pred, target)
        )
        if ignore is not None:
            predicted, actual = predicted[actual != ignore], actual[actual != ignore]
        both = actual[predicted == actual]
        if ignore is not None:
            predicted = predicted[predicted != ignore]  # a miss, and no class of its own
        size = max(
            _check_labels(rows, row, "target", actual, classes),
            _check_labels(rows, row, "pred", predicted, classes),
        )
        counts = [np.bincount(labels, minlength=size) for labels in (both, actual, predicted)]
        present = np.flatnonzero(counts[1] + counts[2])
        for name, values in zip(found, (present, *(one[present] for one in counts)), strict=True):
            found[name].append(values)
    lengths = np.array([len(labels) for labels in found["label"]])
    return {
        name: arrays.lists_of(arrays.from_numpy(np.concatenate(parts)), lengths)
        for name, parts in found.items()
    }


def _check_labels(rows: Rows, row: int, name: str, labels: Array, classes: int | None) -> int:
    """Checks that an image's labels are classes, and returns one more than the highest."""
    lowest, highest = int(labels.min(initial=0)), int(labels.max(initial=0))
    bad = lowest if lowest < 0 else highest if highest >= (classes or _MAX_CLASSES) else None
    if bad is None and classes is None and highest >= _USUAL_VOID and _USUAL_VOID in labels:
        bad = _USUAL_VOID
    if bad is not None:
        rows.refuse(
            row,
            name,
            f"holds {bad}. If such pixels are to be ignored, say so: miou(ignore={bad}). "
            "If it is a class, declare how many there are: miou(classes=N).",
        )
    return highest + 1


def _totals(samples: Samples, context: Context) -> list[Array]:
    def add_up() -> list[Array]:
        labels, weight = samples.items("label")
        size = _declared_classes(context) or 0
        scale = 1 if weight is None else weight
        return [np.bincount(labels, samples.items(name)[0] * scale, size) for name in _COUNTS]

    totals = samples.shared(_totals, add_up)
    if not totals[1].any():
        raise Undefined("There is nothing to score: every pixel is ignored.")
    return totals


def _mean(ratio: _Ratio, samples: Samples, context: Context) -> float:
    both, actual, predicted = _totals(samples, context)
    occurs = actual + predicted > 0
    return float(ratio(both, actual + predicted)[occurs].mean())


def _per_class(ratio: _Ratio, samples: Samples, context: Context) -> Outcome:
    both, actual, predicted = _totals(samples, context)
    absent = Undefined("The class is neither predicted nor a target.")
    return Outcome(
        parts={
            context.class_name(label): absent if np.isnan(value) else float(value)
            for label, value in enumerate(ratio(both, actual + predicted))
            if label != context.options["ignore"]
        }
    )


def _pixel_accuracy(samples: Samples, context: Context) -> float:
    both, actual, _ = _totals(samples, context)
    return float(both.sum() / actual.sum())


def _iou(both: Array, summed: Array) -> Array:
    return np.asarray(both / (summed - both))


def _dice(both: Array, summed: Array) -> Array:
    return np.asarray(2 * both / summed)


_OPTIONS = {
    "ignore": Option(int, describes_data=True),
    "classes": Option(int, minimum=1, maximum=_MAX_CLASSES, describes_data=True),
}
_REDUCTIONS: list[tuple[str, Callable[[Samples, Context], float | Outcome], str]] = [
    ("miou", partial(_mean, _iou), "Mean intersection over union, over the classes that occur"),
    ("dice", partial(_mean, _dice), "Mean Dice coefficient, over the classes that occur"),
    ("pixel_accuracy", _pixel_accuracy, "The share of pixels that are right"),
    ("iou_per_class", partial(_per_class, _iou), "One value a class"),
    ("dice_per_class", partial(_per_class, _dice), "One value a class"),
]

METRICS = [
    Metric(
        name,
        _class_pixels,
        reduce,
        ("segmentation",),
        ("pred", "target"),
        (),
        _OPTIONS,
        summary=text,
    )
    for name, reduce, text in _REDUCTIONS
]


def usual(context: Context) -> list[str]:
    return ["miou", "dice", "pixel_accuracy"] if context.task == "segmentation" else []
