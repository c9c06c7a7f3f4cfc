"""Shows a regression's predictions beside its targets."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.definition import Undefined
from aggregator.report.samples.images import data_url, paletted, pooled, stretched, subsampled
from aggregator.report.samples.numerals import exact, rounded_apart
from aggregator.report.samples.planes import Plane
from aggregator.report.samples.sample import FALSE, Sample, View
from writer.format.arrays import Array, regular_array

_NAMES = ("target", "prediction", "error")
_MOST_ROWS = 10
_LEAST_MAP_SIDE = 8
_GREYS = np.array([[level, level, level, 255] for level in range(256)])
_REDS = np.array([[255, 45, 60, level] for level in range(256)])


def regression_view(sample: Sample) -> View:
    target, pred = (sample.rows.flat(name)[0] for name in ("target", "pred"))
    if target.size != pred.size or not target.size:
        raise Undefined("Its pred or its target is empty.")
    with np.errstate(all="ignore"):
        error = pred.astype(np.float64) - target
    if target.size == 1:
        texts = exact(target[0]), exact(pred[0]), *rounded_apart(error)
        return {"kind": "rows", "rows": [{"cells": row} for row in zip(_NAMES, texts, strict=True)]}
    regular = regular_array(sample.rows.arrow("target"))
    shape = (target.size,) if regular is None else regular.shape[1:]
    if sum(size >= _LEAST_MAP_SIDE for size in shape) >= 2 and np.isfinite(error).all():
        return _as_maps(*(one.reshape(shape) for one in (target, pred, abs(error))))
    worst = np.argsort(-np.where(np.isnan(error), np.inf, abs(error)), kind="stable")[:_MOST_ROWS]
    shown, rows = np.sort(worst).tolist(), []
    for at, text in zip(shown, rounded_apart(error[shown]), strict=True):
        place = ", ".join(map(str, np.unravel_index(at, shape)))
        mark = FALSE if at == worst[0] and error[at] else None
        rows.append({"cells": [place, exact(target[at]), exact(pred[at]), text], "mark": mark})
    is_cut = target.size > _MOST_ROWS
    return {
        "kind": "rows",
        "rule": "The largest error is marked.",
        "note": f"The {_MOST_ROWS} largest errors of {target.size:,}." if is_cut else None,
        "header": ["at", *_NAMES],
        "rows": rows,
    }


def _as_maps(target: Array, pred: Array, error: Array) -> View:
    plane = Plane.with_most(error)
    target, pred, error = map(plane.of, (target, pred, error))
    low, high = float(min(target.min(), pred.min())), float(max(target.max(), pred.max()))

    def grey(values: Array) -> str:
        return data_url(lambda n: paletted(stretched(subsampled(values, n), low, high), _GREYS))

    red = stretched(error, 0, error.max())
    black, white, largest = rounded_apart([low, high, error.max()])
    scale = f"Black is {black} and white {white}. Full red is an error of {largest}."
    return {
        "kind": "maps",
        "note": " ".join(filter(None, [scale, plane.note])),
        "ratio": error.shape[1] / error.shape[0],
        "panels": [
            {"title": "target", "src": grey(target)},
            {"title": "prediction", "src": grey(pred)},
            {
                "title": "difference",
                "src": data_url(lambda n: paletted(pooled(red, n, np.maximum, np.uint8), _REDS)),
            },
        ],
        "legend": [],
    }
