"""Shows a segmentation's target, its prediction and where they differ."""

from __future__ import annotations

import colorsys
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aggregator.metrics.definition import Undefined
from aggregator.metrics.segmentation import class_pixels
from aggregator.report.samples.abridging import clipped
from aggregator.report.samples.images import data_url, paletted, pooled, subsampled
from aggregator.report.samples.numerals import rounded_apart
from aggregator.report.samples.planes import Plane
from aggregator.report.samples.sample import Sample, View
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


def _place_of(labels: Array | int) -> Array:
    """Finds labels in `_COLOURS`. Each round is shifted, since a mask is often 0 and 255."""
    return np.asarray((labels + labels // _CLEAR * 101) % _CLEAR)


def segmentation_view(sample: Sample) -> View:
    counts = class_pixels(sample.rows, sample.context)
    target, pred = (_label_map(sample, name) for name in ("target", "pred"))
    ignore = sample.context.options["ignore"]
    scored = np.ones(target.shape, bool) if ignore is None else target != ignore
    wrong = scored & (pred != target)
    plane = Plane.with_most(wrong)

    def panel(title: str, labels: Array) -> dict[str, str]:
        shown = scored if ignore is None else scored & (labels != ignore)
        flat = plane.of(np.where(shown, _place_of(labels), _CLEAR), _CLEAR)
        return {"title": title, "src": data_url(lambda n: paletted(subsampled(flat, n), _COLOURS))}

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
        "note": " ".join(one for one in notes if one),
        "image": plane.backdrop(sample, height, width),
        "ratio": width / height,
        "panels": [
            panel("target", target),
            panel("prediction", pred),
            {"title": "difference", "src": data_url(partial(_differences, errors))},
        ],
        "legend": legend[:_MOST_CLASSES],
    }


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
