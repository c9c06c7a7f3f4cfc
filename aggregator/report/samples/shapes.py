"""Lists the outlines of one picture of detections, whether in 2D or from above."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aggregator.report.samples.abridging import clipped
from aggregator.report.samples.numerals import rounded_apart
from aggregator.report.samples.sample import FALSE, IGNORED, MATCHED, MISSED
from writer.format.arrays import Array

_MOST_OF_A_MARK = 100
_MARKS = (MISSED, FALSE, MATCHED, IGNORED)


@dataclass(frozen=True)
class Shape:
    """A target, or with a score a prediction. `points` is [N, 2], in shares of the picture."""

    mark: str
    name: str
    points: Array
    score: float | None = None


def panel_of(title: str | None, shapes: Sequence[Shape]) -> dict[str, Any]:
    """Counts every shape, and keeps those of each mark that have the highest scores."""
    ordered = sorted(shapes, key=lambda one: -np.inf if one.score is None else -one.score)
    kept = [
        shape
        for mark in _MARKS
        for is_target in (False, True)
        for shape in [s for s in ordered if (s.mark, s.score is None) == (mark, is_target)][
            :_MOST_OF_A_MARK
        ]
    ]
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
