"""Flags samples whose boxes seem to follow another convention than nuScenes'."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.caveats import Caveat, among
from aggregator.metrics.nuscenes.boxes import Boxes
from aggregator.metrics.nuscenes.rules import CLASSES
from aggregator.metrics.samples import Statistics
from writer.format.arrays import Array

_IS_LONG = np.isin(CLASSES, ("car", "truck", "bus"))

OTHER_FRAME = Caveat(
    "Every prediction is out of range, while targets are in range. Give the predictions in the "
    "targets' frame, which for nuScenes is the global one, and in metres.",
    min_share=0.9,
)


def caveats_of(boxes: Boxes, column: str, samples: int) -> Statistics:
    def count(which: Array) -> Array:
        return np.bincount(boxes.row[which], minlength=samples)

    w, x, y, z = np.square(boxes.rotation).T
    norm, total = w + x + y + z, np.bincount(boxes.row, minlength=samples)
    # An upright box is (w, 0, 0, z). Written as x, y, z, w, it begins with the two zeros.
    begins_with_zeros = count(w + x < 0.01 * norm) == total
    width, length, height = boxes.size.T
    is_long = _IS_LONG[boxes.label]
    vehicles, stubby = count(is_long), count(is_long & (np.maximum(width, height) > 1.5 * length))
    degrees = Caveat(
        f"A yaw in {column!r} is over two full turns, and was read as radians. Convert degrees.",
        min_share=0.25,
    )
    xyzw = Caveat(
        f"The rotations in {column!r} look like x, y, z, w, and were read as w, x, y, z.",
        min_share=0.5,
    )
    order = Caveat(
        f"Vehicles in {column!r} are wider or taller than long. `size` was read as width, length "
        "and height.",
        min_share=0.9,
    )
    zeros = Caveat(f"A rotation of all zeros in {column!r} was read as no turn, as in the devkit.")
    return {
        degrees: among(count(~np.isnan(boxes.yaw)) > 0, count(abs(boxes.yaw) > 4 * np.pi) > 0),
        xyzw: among(total > 0, begins_with_zeros & (count(y > 0.02 * norm) > 0)),
        order: among(vehicles > 0, 2 * stubby > vehicles),
        zeros: count(norm == 0) > 0,
    }
