"""Draws a target map, the predicted one and their difference, for segmentation and regression."""

from __future__ import annotations

import colorsys
import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aggregator.metrics.definition import Undefined
from aggregator.metrics.segmentation import class_pixels
from aggregator.report.samples.images import (
    as_image,
    backdrop,
    data_url,
    paletted,
    pooled,
    stretched,
    subsampled,
)
from aggregator.report.samples.sample import Sample, View, clipped, rounded_apart, sentences
from writer.format.arrays import Array, regular_array

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_CLASSES = 12
_CLEAR = 255
_COUNTED = ("both", "actual", "predicted")


def _colour(label: int) -> list[int]:
    # Steps of the golden angle keep near labels apart, and a label's colour the same everywhere.
    lightness, saturation = ((0.5, 0.65), (0.68, 0.75), (0.36, 0.6))[label // 5 % 3]
    colour = colorsys.hls_to_rgb((0.58 + 0.382 * label) % 1, lightness, saturation)
    return [round(255 * one) for one in colour]


_COLOURS = np.array([*([*_colour(label), 255] for label in range(_CLEAR)), [0, 0, 0, 0]])
_REDS = np.array([[255, 45, 60, alpha] for alpha in (0, 140, 180, 220, 255)])
_ALL_REDS = np.array([[255, 45, 60, alpha] for alpha in range(256)])
_GREYS = np.array([[level, level, level, 255] for level in range(256)])


def _place_of(labels: Array | int) -> Array:
    """Finds labels in `_COLOURS`. Each round is shifted, since a mask is often 0 and 255."""
    return np.asarray((labels + labels // _CLEAR * 101) % _CLEAR)


def segmentation_view(sample: Sample) -> View:
    counts = class_pixels(sample.rows, sample.context)
    target, pred = (_label_map(sample, name) for name in ("target", "pred"))
    ignore = sample.context.options["ignore"]
    scored = np.ones(target.shape, bool) if ignore is None else target != ignore
    wrong = scored & (pred != target)
    plane = _Plane.with_most(wrong)

    def coloured(labels: Array) -> str:
        shown = scored if ignore is None else scored & (labels != ignore)
        flat = plane.of(np.where(shown, _place_of(labels), _CLEAR), _CLEAR)
        return data_url(lambda n: paletted(subsampled(flat, n), _COLOURS))

    errors, total = plane.of(wrong), int(scored.sum())
    height, width = errors.shape
    legend = _legend(sample, {n: counts[n][0].as_py() for n in ("label", *_COUNTED)})
    notes = [
        f"{np.count_nonzero(wrong):,} of {total:,} pixels differ.",
        f"{scored.size - total:,} are ignored, and left clear." * (total < scored.size),
        plane.note,
        f"Of {len(legend):,} classes, the lowest are listed." * (len(legend) > _MOST_CLASSES),
    ]
    return {
        "kind": "maps",
        "rule": "Pixels that differ are red. Beside each class is its IoU in the whole sample.",
        "note": sentences(*notes),
        "image": plane.backdrop(sample, height, width),
        "ratio": width / height,
        "panels": _panels(
            coloured(target), coloured(pred), data_url(partial(_differences, errors))
        ),
        "legend": legend[:_MOST_CLASSES],
    }


def _panels(target: str, prediction: str, difference: str) -> list[dict[str, str]]:
    sources = {"target": target, "prediction": prediction, "difference": difference}
    return [{"title": title, "src": src} for title, src in sources.items()]


def _label_map(sample: Sample, name: str) -> Array:
    labels = regular_array(sample.rows.arrow(name), allow_null=False)
    if labels is None or not labels.size:
        raise Undefined(f"Its {name} is empty, or has rows of different lengths.")
    return np.asarray(labels[0], np.int64)


def _differences(wrong: Array, side: int) -> Image:
    """Draws one wrong pixel among many as a paler red, but never as none."""
    counts, sizes = (pooled(one, side, np.add, np.int32) for one in (wrong, np.ones_like(wrong)))
    return paletted(np.ceil(counts / sizes * (len(_REDS) - 1)), _REDS)


def _legend(sample: Sample, counts: dict[str, list[int]]) -> list[dict[str, Any]]:
    both, actual, predicted = (np.array(counts[name]) for name in _COUNTED)
    iou = both / (actual + predicted - both)
    texts, names = rounded_apart(iou, 1), sample.context.class_names
    return [
        {
            "name": clipped(names.get(label := counts["label"][at], f"class {label}")),
            "colour": "#{:02x}{:02x}{:02x}".format(*_COLOURS[_place_of(label)]),
            "value": texts[at],
        }
        for at in np.lexsort((-actual - predicted, iou)).tolist()
    ]


def regression_maps(target: Array, pred: Array, error: Array) -> View:
    plane = _Plane.with_most(error)
    target, pred, error = map(plane.of, (target, pred, error))
    low, high = float(min(target.min(), pred.min())), float(max(target.max(), pred.max()))

    def grey(values: Array) -> str:
        return data_url(lambda n: paletted(stretched(subsampled(values, n), low, high), _GREYS))

    red = stretched(error, 0, error.max())

    def largest_errors(side: int) -> Image:
        return paletted(pooled(red, side, np.maximum, np.uint8), _ALL_REDS)

    black, white, largest = rounded_apart([low, high, error.max()])
    scale = f"Black is {black} and white {white}. Full red is an error of {largest}."
    return {
        "kind": "maps",
        "note": sentences(scale, plane.note),
        "ratio": error.shape[1] / error.shape[0],
        "panels": _panels(grey(target), grey(pred), data_url(largest_errors)),
        "legend": [],
    }


@dataclass(frozen=True)
class _Plane:
    """The flat part that is drawn of a map, a volume or a list of points.

    `shape` is the whole array's. It has no axis of length 1, unless it has only two axes.
    """

    shape: tuple[int, ...]
    at: tuple[int | slice, ...]

    @staticmethod
    def with_most(error: Array) -> _Plane:
        """Of the planes along the two longest axes, finds the one with the largest sum."""
        error = error if error.ndim == 2 else np.atleast_1d(error.squeeze())
        if error.ndim <= 2:
            return _Plane(error.shape, ())
        longest = np.argsort(error.shape, kind="stable")[-2:].tolist()
        sums = error.sum(tuple(longest), keepdims=True)
        worst = np.unravel_index(sums.argmax(), sums.shape)
        at = (slice(None) if axis in longest else int(n) for axis, n in enumerate(worst))
        return _Plane(error.shape, tuple(at))

    def of(self, values: Array, padding: float = 0) -> Array:
        """Takes the plane. A list is wrapped into rows, and its last row padded."""
        if len(self.shape) > 1:
            return values.reshape(self.shape)[self.at]
        width = math.ceil(math.sqrt(2 * values.size))
        padded = np.pad(values.ravel(), (0, -values.size % width), constant_values=padding)
        return padded.reshape(-1, width)

    @property
    def note(self) -> str | None:
        if len(self.shape) == 1:
            return f"Its {self.shape[0]:,} values are laid out in rows."
        where = ", ".join(":" if isinstance(one, slice) else str(one) for one in self.at)
        return f"Slice [{where}] of {list(self.shape)}, which differs most." if self.at else None

    def backdrop(self, sample: Sample, height: int, width: int) -> str | None:
        """Encodes the same plane of the sample's image, if it has one."""
        if sample.image is None or len(self.shape) == 1:
            return None
        pixels = sample.image[1]
        if self.at:
            volume = pixels.squeeze()
            volume = volume[0] if volume.shape[1:] == self.shape else volume  # the first channel
            if volume.shape != self.shape:
                return None
            pixels = self.of(volume)
        return backdrop(sample, as_image(pixels), width, height)
