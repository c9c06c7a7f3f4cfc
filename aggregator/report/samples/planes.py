"""Chooses the flat part of a map, a volume or a list of points that is drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from aggregator.report.samples.images import as_image, backdrop
from aggregator.report.samples.sample import Sample
from writer.format.arrays import Array


@dataclass(frozen=True)
class Plane:
    """Two axes of an array of `shape`, which has no axis of length 1 unless it has only two."""

    shape: tuple[int, ...]
    at: tuple[int | slice, ...]

    @staticmethod
    def with_most(error: Array) -> Plane:
        """Of the planes along the two longest axes, finds the one with the largest sum."""
        error = error if error.ndim == 2 else np.atleast_1d(error.squeeze())
        if error.ndim <= 2:
            return Plane(error.shape, ())
        longest = np.argsort(error.shape, kind="stable")[-2:].tolist()
        sums = error.sum(tuple(longest), keepdims=True)
        worst = np.unravel_index(sums.argmax(), sums.shape)
        at = (slice(None) if axis in longest else int(n) for axis, n in enumerate(worst))
        return Plane(error.shape, tuple(at))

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
