"""Flags samples whose rotations cannot be in nuScenes' convention."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.flags import OR_AS_LOGGED, Mistake, among
from aggregator.metrics.nuscenes.boxes import Boxes
from aggregator.metrics.samples import Statistics
from writer.format.arrays import Array

_USE_ROTATIONS = ("nds", "nuscenes_aoe")


def rotation_mistakes(boxes: Boxes, column: str, samples: int) -> Statistics:
    def count(which: Array) -> Array:
        return np.bincount(boxes.row[which], minlength=samples)

    w, x, y, z = np.square(boxes.rotation).T
    norm, total = w + x + y + z, np.bincount(boxes.row, minlength=samples)
    # An upright box is (w, 0, 0, z). Written as x, y, z, w, it begins with the two zeros.
    begins_with_zeros = count(w + x < 0.01 * norm) == total
    degrees = Mistake(
        f"A yaw in {column!r} is over two full turns. Convert degrees to radians. {OR_AS_LOGGED}",
        min_share=0.25,
        spoils=_USE_ROTATIONS,
    )
    xyzw = Mistake(
        f"The boxes in {column!r} are upside down, as from rotations written x, y, z, w. "
        f"Log w, x, y, z. {OR_AS_LOGGED}",
        min_share=0.5,
        spoils=_USE_ROTATIONS,
    )
    return {
        degrees: among(count(~np.isnan(boxes.yaw)) > 0, count(abs(boxes.yaw) > 4 * np.pi) > 0),
        xyzw: among(total > 0, begins_with_zeros & (count(y > 0.02 * norm) > 0)),
    }
