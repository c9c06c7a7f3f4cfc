"""Accumulates precision and recall for resamples of images that were matched once.

A curve changes only at a hit, so most detections need only be counted, each as often as its image
was drawn. The others, hits and whatever ties with one, are laid out copy by copy: pycocotools
breaks a tie by image, so two tied detections of an image that is drawn twice come as A B A B.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aggregator.metrics.coco.hits import Judged, judge
from aggregator.metrics.coco.matching import AREAS, THRESHOLDS, Objects, class_numbers, is_within
from aggregator.metrics.groups import Groups
from aggregator.metrics.rows import Sharing
from writer.format.arrays import Array

_RECALLS = np.linspace(0, 1, 101)


class Matched:
    """Some images, matched and ranked by class and falling score."""

    def __init__(self, found: Objects, truth: Objects, classes: Array) -> None:
        self.classes, self.image_count = classes, len(found.counts)
        judged = judge(found, truth, classes)
        order = np.lexsort((-judged.scores, judged.classes))
        numbers, scores = judged.classes[order], judged.scores[order]
        is_new = np.ones(len(order), bool)
        is_new[1:] = (numbers[1:] != numbers[:-1]) | (scores[1:] != scores[:-1])
        levels = np.empty_like(order)
        levels[order] = np.cumsum(is_new) - 1
        true_numbers = class_numbers(truth.labels, classes)
        is_object = ~np.asarray(truth.crowd, bool) & (true_numbers < len(classes))
        self.areas = {}
        for at, area in enumerate(AREAS):
            objects = is_object & is_within(truth.area, area)
            self.areas[area] = _Ranking(
                judged,
                at,
                levels,
                len(found.counts),
                len(classes),
                truth.images[objects],
                true_numbers[objects],
            )


class _Ranking:
    """The detections that count at one size of object. Those that tie share one of `levels`.

    The listed ones are laid out for each resample. The rest are wrong at every IoU threshold.
    """

    def __init__(
        self,
        judged: Judged,
        area: int,
        levels: Array,
        images: int,
        classes: int,
        object_images: Array,
        object_classes: Array,
    ) -> None:
        self._object_images, self._object_classes = object_images, object_classes
        hits, counted = judged.hits[area], judged.counted[area]
        ever, always = counted.any(axis=0), counted.all(axis=0)
        is_listed = ever & (~always | np.isin(levels, levels[hits.any(axis=0)]))
        listed, rest = np.flatnonzero(is_listed), np.flatnonzero(ever & ~is_listed)
        rest = rest[np.argsort(levels[rest])]
        self._by_image = Groups(np.bincount(judged.images[listed], minlength=images))
        self._levels, self._ranks = levels[listed], judged.ranks[listed]
        self._classes = judged.classes[listed]
        self._hits, self._counted = hits.take(listed, axis=1), counted.take(listed, axis=1)
        self._rest_images = judged.images[rest]
        # How many of the rest come before each listed detection, and before each class.
        self._rest_before = np.searchsorted(levels[rest], self._levels)
        self._rest_starts = np.searchsorted(judged.classes[rest], np.arange(classes))

    def hits_in(self, drawn: Array, times: Array) -> _Hits:
        """Ranks the images `drawn`, which has each of them so many `times`."""
        copies = self._by_image.take(drawn)[0]
        # As a stable sort by level, but several times quicker.
        keys = np.sort(self._levels.take(copies) << 32 | np.arange(len(copies)))
        copies = copies.take(keys & 0xFFFFFFFF)
        classes = self._classes.take(copies)
        edges = np.searchsorted(classes, np.arange(len(self._rest_starts) + 1))
        sums = _running(times.take(self._rest_images))
        rest = sums.take(self._rest_before.take(copies)) - sums[self._rest_starts].take(classes)
        counts, precisions, ranks = [], [], []
        for hits, counted in zip(self._hits, self._counted, strict=True):
            at, seen = np.flatnonzero(hits.take(copies)), _running(counted.take(copies))
            starts = np.searchsorted(at, edges)
            counts.append(count := np.diff(starts))
            right = np.arange(1, len(at) + 1) - starts[:-1].repeat(count)
            detections = seen[1:].take(at) - seen.take(edges[:-1]).repeat(count) + rest.take(at)
            precisions.append(right / (detections + np.spacing(1)))
            ranks.append(self._ranks.take(copies.take(at)))
        objects = np.bincount(self._object_classes, times.take(self._object_images), len(edges) - 1)
        return _Hits(
            objects, np.stack(counts), np.concatenate([*precisions, [0]]), np.concatenate(ranks)
        )


@dataclass(frozen=True)
class _Hits:
    """A resample's hits, by IoU threshold, class and falling score. `precisions` has one spare."""

    objects: Array
    counts: Array
    precisions: Array
    ranks: Array

    def precision(self) -> Array:
        objects = np.maximum(self.objects, 1)[:, None]
        # The fewest hits that reach each recall, by the very comparison that pycocotools makes.
        needed = np.ceil(_RECALLS * objects) - 1
        for _ in range(2):
            needed += needed / objects < _RECALLS
        skipped, counts = np.maximum(needed, 1).astype(np.int64) - 1, self.counts[..., None]
        starts = _running(self.counts.ravel())[:-1].reshape(counts.shape)
        best = np.maximum.reduceat(self.precisions, (starts + np.minimum(skipped, counts)).ravel())
        best = best.reshape(len(THRESHOLDS), -1, len(_RECALLS)) * (skipped < counts)
        best = np.maximum.accumulate(best[..., ::-1], axis=-1)[..., ::-1]
        best[:, self.objects == 0] = -1
        return best.transpose(0, 2, 1)

    def recall(self, detections: int) -> Array:
        hits = np.diff(
            np.searchsorted(np.flatnonzero(self.ranks < detections), _running(self.counts.ravel()))
        )
        return np.where(
            self.objects > 0, hits.reshape(self.counts.shape) / np.maximum(self.objects, 1), -1
        )


class ResampledCurves(Sharing):
    """The `Curves` of the images `drawn`, in which a tie goes to the one that comes first."""

    def __init__(self, matched: Matched, drawn: Array) -> None:
        super().__init__()
        self.classes, self._areas, self._drawn = matched.classes, matched.areas, drawn
        self._times = np.bincount(drawn, minlength=matched.image_count)

    def precision(self, area: str) -> Array:
        return self.shared(("precision", area), self._hits(area).precision)

    def recall(self, area: str, detections: int) -> Array:
        return self._hits(area).recall(detections)

    def _hits(self, area: str) -> _Hits:
        return self.shared(area, lambda: self._areas[area].hits_in(self._drawn, self._times))


def _running(values: Array) -> Array:
    """The sum of the values before each position, and then of all."""
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=sums[1:])
    return sums
