"""Semantic segmentation: overlaps summed over all pixels of the whole set, then divided."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.flags import AS_LOGGED, OR_AS_LOGGED, Mistake, among, is_meant
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array

_MAX_CLASSES = 1 << 16
_USUAL_VOID = 255
_BLOCK_PIXELS = 1 << 18
_FEWEST_PIXELS = 100  # a smaller image can be one-hot by chance
_COUNTS = ("both", "actual", "predicted")

_CHANNELS = Mistake(
    "The masks are one-hot, or have a channel for each class. Log the argmax over the channels, or "
    f"each channel as a head of its own. {OR_AS_LOGGED}",
    min_share=0.9,
)
_COLOURS = Mistake(
    f"The masks are RGB images. Log one label a pixel. {OR_AS_LOGGED}", min_share=0.9
)
_BINARY = Mistake(
    "Every target is 0 or 255, so ignore=255 leaves no foreground. Log mask > 0 and ignore "
    f"nothing. {OR_AS_LOGGED}",
    min_share=1,
)

# From the pixels in both, and those in the target plus those predicted.
_Ratio = Callable[[Array, Array], Array]


def _declared_classes(context: Context) -> int | None:
    named = max(context.class_names) + 1 if context.class_names else None
    classes: int | None = context.options["classes"] or named
    return classes


def class_pixels(rows: Rows, context: Context) -> Statistics:
    """For each image, the classes that it has, and their pixel counts."""
    ignore, classes = context.options["ignore"], _declared_classes(context)
    (pred, sizes), (target, _) = rows.flat("pred"), rows.flat("target")
    rows.require_same_shape("pred", "target")
    found: dict[str, list[Array]] = {name: [] for name in ("label", *_COUNTS)}
    has_labels, channels, colours, binary = np.zeros((4, len(rows)), bool)
    for row, end in enumerate(np.cumsum(sizes)):
        image = slice(end - sizes[row], end)
        predicted, actual, pixels = _label_pairs(pred[image], target[image])
        shape = _shape_of(rows.arrow("target").slice(row, 1))
        has_labels[row] = actual.any()
        binary[row] = ignore == _USUAL_VOID and np.isin(actual, (0, _USUAL_VOID)).all()
        if actual.size and sizes[row] == math.prod(shape):
            highest = actual.max()
            channels[row] = highest == 1 and _has_channels(target[image].reshape(shape), classes)
            colours[row] = len(shape) == 3 and 3 in shape[::2] and highest >= 128
        # A prediction of `ignore` is a miss, and no class of its own.
        is_scored = _is_not(ignore, actual)
        is_class = is_scored & _is_not(ignore, predicted)
        size = max(
            _check_labels(rows, row, "target", actual[is_scored], classes),
            _check_labels(rows, row, "pred", predicted[is_class], classes),
        )
        counts = [
            np.bincount(labels[chosen], pixels[chosen], size).astype(np.int64)
            for labels, chosen in (
                (actual, is_scored & (predicted == actual)),
                (actual, is_scored),
                (predicted, is_class),
            )
        ]
        present = np.flatnonzero(counts[1] + counts[2])
        for name, values in zip(found, (present, *(one[present] for one in counts)), strict=True):
            found[name].append(values)
    lengths = np.array([len(labels) for labels in found["label"]])
    lists = {
        name: arrays.lists_of(arrays.from_numpy(np.concatenate(parts)), lengths)
        for name, parts in found.items()
    }
    if is_meant(context):
        return lists
    mistakes = {_CHANNELS: channels, _COLOURS: colours, _BINARY: binary}
    return {**lists, **{name: among(has_labels, flags) for name, flags in mistakes.items()}}


def _is_not(ignore: int | None, labels: Array) -> Array:
    return np.ones(len(labels), bool) if ignore is None else np.asarray(labels != ignore)


def _label_pairs(pred: Array, target: Array) -> list[Array]:
    """Reduces an image to pairs of a predicted and an actual label, and the pixels of each.

    A pair may come more than once. Working in blocks keeps a volume's temporaries small.
    """
    blocks = [slice(at, at + _BLOCK_PIXELS) for at in range(0, len(pred), _BLOCK_PIXELS)]
    found = [_pairs_of_block(pred[block], target[block]) for block in blocks]
    return [np.concatenate(parts) for parts in zip(*found, strict=True)] or 3 * [np.zeros(0, int)]


def _pairs_of_block(pred: Array, target: Array) -> tuple[Array, Array, Array]:
    ends_run = np.ones(len(pred), bool)
    np.not_equal(pred[1:], pred[:-1], out=ends_run[:-1])
    ends_run[:-1] |= target[1:] != target[:-1]
    pixels = None
    if 4 * np.count_nonzero(ends_run) < len(pred):  # as in real maps, where neighbours agree
        ends = np.flatnonzero(ends_run)
        pred, target, pixels = pred[ends], target[ends], np.diff(ends, prepend=-1)
    pred, target = pred.astype(np.int64), target.astype(np.int64)
    lowest = int(min(pred.min(), target.min()))
    span = int(max(pred.max(), target.max())) - lowest + 1
    if span * span > len(pred):
        return pred, target, np.ones(len(pred), np.int64) if pixels is None else pixels
    table = np.bincount((pred - lowest) * span + (target - lowest), pixels)
    pairs = np.flatnonzero(table)
    return pairs // span + lowest, pairs % span + lowest, table[pairs].astype(np.int64)


def _shape_of(sample: pa.Array) -> list[int]:
    """The shape of one row, going by the first list at each depth."""
    shape = []
    while pa.types.is_list(sample.type) and len(sample):
        sample = arrays.unwrap(sample.slice(0, 1))[0]
        shape.append(len(sample))
    return shape


def _has_channels(mask: Array, classes: int | None) -> bool:
    """Whether a mask of 0 and 1 has a first or last axis that stands for the classes."""
    if mask.ndim < 3 and mask.size < _FEWEST_PIXELS:
        return False
    ones = np.count_nonzero(mask)
    for axis in (0, -1):
        count = mask.shape[axis]
        if count > 2 and count == classes and mask.ndim > 2:
            return True
        pixels = mask.size // count
        # Void pixels may be in no channel.
        if 1 < count < pixels and pixels / 2 < ones <= pixels and mask.sum(axis).max() == 1:
            return True
    return mask.ndim == 4 and min(mask.shape) > 1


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
            "If it is a class, declare how many there are: miou(classes=N). If the masks are "
            "binary, log mask > 0.",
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
    occurs[0] &= context.options["background"]
    if not occurs.any():
        raise Undefined("No class but the background is predicted or a target.")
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


def _own_miou(samples: Samples, context: Context) -> SampleValues | None:
    if not context.options["background"]:
        return None
    both, actual, predicted = (samples.items(name)[0] for name in _COUNTS)
    classes = arrays.lengths_of(samples["both"])
    return SampleValues(arrays.sum_by_row(both / (actual + predicted - both), classes) / classes)


def _wrong_pixels(samples: Samples, context: Context) -> Array:
    wrong = samples.items("actual")[0] - samples.items("both")[0]
    return arrays.sum_by_row(wrong, arrays.lengths_of(samples["both"]))


_OPTIONS = {
    "ignore": Option(int, describes_data=True),
    "classes": Option(int, minimum=1, maximum=_MAX_CLASSES, describes_data=True),
    **AS_LOGGED,
}
_MEAN_OPTIONS = {**_OPTIONS, "background": Option(bool, True, reduce_only=True)}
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
        class_pixels,
        reduce,
        ("segmentation",),
        ("pred", "target"),
        (),
        _MEAN_OPTIONS if name in ("miou", "dice") else _OPTIONS,
        summary=text,
        higher_is_better=True,
        per_sample=_own_miou if name == "miou" else None,
        errors=_wrong_pixels,
    )
    for name, reduce, text in _REDUCTIONS
]


def usual(context: Context) -> list[str]:
    return ["miou", "dice", "pixel_accuracy"]
