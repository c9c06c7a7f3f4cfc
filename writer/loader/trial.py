"""Finds which sample each row of a batch holds, by collating copies of the samples alone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from writer.format.arrays import Array
from writer.loader.fields import Parts, Path, copied, digest, parts_of
from writer.loader.random_state import save_state

_ENOUGH_SAMPLES = 32  # on which to try what may be random, so that chance does not hide it
_PATTERN = np.array([0, 1, 1, 0, 0, 1, 1, 1])  # which a sort, reversal or rotation changes


class Trial:
    """Extra calls of a collate function, which leave its samples and random state as they were."""

    def __init__(self, collate: Callable[[Any], Any], samples: list[Any], batch: Any) -> None:
        self._collate, self._samples, self._batch = collate, samples, batch
        self._parts, self._rewind = parts_of(batch), save_state(collate)
        self._random: set[Path] | None = None
        self._rounds = max(1, _ENOUGH_SAMPLES // len(samples))
        read = [at for at, one in enumerate(samples) if one is not None]
        self._alone = [self._run([at] if at in read else []) for at in range(len(samples))]
        kept = [at for at in read if digest(self._alone[at])]
        self._kept = kept if kept != read and self._are_enough(kept) else read
        self._sources, self._stays, self.row_axes = self._match(self._parts, self._kept)

    def moves_samples(self) -> bool:
        """Whether the rows leave the order given, in this batch or in others of its samples."""
        rotated = self._kept[1:] + self._kept[:1]
        others = (self._run(rotated) for _ in range(self._rounds))
        if not self._stays or not all(self._match(one, rotated)[1] for one in others):
            return True
        if self._sources.sum() == len(self._sources) == len(self._kept):
            return False  # each row shows its sample
        pairs = [*pairwise(self._kept)]
        return any(starmap(self._sorts, pairs)) or any(starmap(self._mixes, (pairs * 3)[:3]))

    def order(self, *, moves: bool) -> list[int] | None:
        """The sample in each row, or None if the samples moved and the rows do not show where."""
        stays, missing = self._stays and not moves, len(self._kept) - len(self._sources)
        if len(self._kept) < len(self._samples) and not self._are_enough(self._kept):
            # Something took the place of a None, and only a sample of this batch has an id here.
            order = self._assign()
            return order if order and self._are_enough(order) else None
        if stays and missing <= 0:
            return self._kept
        order = self._assign()
        if missing > 0 and not (order and self._are_enough(sorted(order))) and self._packs():
            # Rows that show no sample still hold only those that the batch cannot do without.
            spare = (at for at in self._kept if self._are_enough(sorted({*self._kept} - {at})))
            return sorted({*self._kept}.difference(() if order else spare)) if stays else None
        # A batch that lists its order may be put back in it by the loop, or may not.
        ranks = (self._parts[path].tolist() for path in self._ranks())
        return None if any(one != sorted(one) for one in ranks) else order

    def finish(self) -> Any:
        """The batch, made again if the function fills one buffer and so overwrote it."""
        self._rewind()
        is_intact = digest(parts_of(self._batch)) == digest(self._parts)
        return self._batch if is_intact else self._collate(self._samples)

    def _run(self, positions: Sequence[int], *, rewind: bool = False) -> Parts:
        if rewind:
            self._rewind()
        # It may fail for needing more samples, or for having dropped the only one.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return parts_of(self._collate([copied(self._samples[at]) for at in positions]))
        return {}

    def _are_enough(self, some: list[int]) -> bool:
        """Whether these samples alone make the whole batch, so that the others were dropped."""
        ours, whole = (self._run(one, rewind=True) for one in (some, range(len(self._samples))))
        return digest(ours) == digest(whole) and bool(digest(whole) or not digest(self._parts))

    def _packs(self) -> bool:
        """Whether the same samples always give this few rows, unlike when some are drawn."""
        again = (self._run(self._kept) for _ in _PATTERN)
        return all(len(self._match(one, self._kept)[0]) == len(self._sources) for one in again)

    def _ranks(self) -> list[Path]:
        """The parts that number the samples, as the order of a sort does."""
        numbers = np.arange(len(self._kept))
        return [
            path
            for path, part in self._parts.items()
            if all(np.array_equal(self._alone[at].get(path, ()), [0]) for at in self._kept)
            and np.array_equal(np.sort(part, None), numbers)
        ]

    def _digests(self, *batches: list[int]) -> list[Any]:
        ranks, made = self._ranks(), (self._run(one, rewind=True) for one in batches)
        return [digest({at: one[at] for at in one if at not in ranks}) for one in made]

    def _sorts(self, a: int, b: int) -> bool:
        """Whether two samples that both count give the same rows in either order."""
        ab, ba = self._digests([a, b], [b, a])
        has_rows = any(one.ndim for one in self._parts.values())
        return has_rows and ab == ba and ab not in self._digests([a, a], [b, b], [a], [b])

    def _mixes(self, a: int, b: int) -> bool:
        """Whether copies of two samples give two kinds of row, in other places than were given."""
        parts, stay = self._run([(a, b)[at] for at in _PATTERN]), []
        for path in self.row_axes.keys() & parts:
            rows = np.unique(parts[path], return_inverse=True, axis=self.row_axes[path])[1].ravel()
            for kinds in (rows, 1 - rows):
                if sorted(kinds) == sorted(_PATTERN) and not self._is_random(path):
                    stay.append(np.array_equal(kinds, _PATTERN))
        return bool(stay) and not any(stay)

    def _match(self, parts: Parts, given: list[int]) -> tuple[Array, bool, dict[Path, int]]:
        """Which samples each row could hold, whether the order given fits, and the rows' axes."""
        axes = []  # along which a sample alone takes one place
        for path, part in parts.items():
            shapes = {one[path].shape for one in self._alone if path in one}
            if shapes and all(len(shape) == part.ndim for shape in shapes):
                axes += [(path, at) for at in range(part.ndim) if {s[at] for s in shapes} == {1}]
        counts = {parts[path].shape[axis] for path, axis in axes}
        rows = len(given) if len(given) in counts else max(counts, default=len(given))
        row_axes = {path: axis for path, axis in axes[::-1] if parts[path].shape[axis] == rows}
        is_given = np.isin(range(len(self._samples)), given)
        sources, shown = np.tile(is_given, (rows, 1)), {}
        for path, axis in row_axes.items():
            held = [_holding(parts[path], one.get(path), axis) for one in self._alone]
            # A part with a row like no sample depends on the whole batch, and shows nothing.
            if (found := np.stack(held, 1) & is_given).any(1).all():
                shown[path] = found, rows == len(given) and found[range(rows), given].all()
        fits, all_fit = [], all(fit for _, fit in shown.values())
        for path, (found, fit) in shown.items():
            if all_fit or not self._is_random(path):
                sources &= found
                fits.append(fit or rows != len(given))
        # Parts disagree where one holds the other samples, as with mixup or in-batch negatives.
        return sources, (all if sources.any(1).all() else any)(fits), row_axes

    def _is_random(self, path: Path) -> bool:
        if self._random is None:
            self._random = set()
            for at in (self._kept * self._rounds)[:_ENOUGH_SAMPLES]:
                first, again = self._alone[at], self._run([at])
                shared = first.keys() & again
                self._random |= {p for p in shared if first[p].tobytes() != again[p].tobytes()}
        return path in self._random

    def _assign(self) -> list[int] | None:
        """Gives each row a sample, if it could hold no other that is collated differently."""
        left = {row: set(np.flatnonzero(one).tolist()) for row, one in enumerate(self._sources)}
        order: dict[int, int] = {}
        while left:
            some = sorted(fewest := min(left.values(), key=len))
            pairs = ([[a, b], [a, a], [b, b]] for a, b in pairwise(some))
            if not some or any(len(set(self._digests(*one))) > 1 for one in pairs):
                return None
            rows = [row for row in left if left[row] == fewest]
            order |= (chosen := dict(zip(rows, some * len(rows), strict=False)))
            left = {row: left[row] - {*chosen.values()} for row in left if row not in chosen}
        return [order[row] for row in sorted(order)]


def _holding(part: Array, alone: Array | None, axis: int) -> Array:
    """Which rows hold what a sample gave alone, padded or cut at either end."""
    holds = np.full(part.shape[axis], alone is None)
    if alone is None:
        return holds
    rows, alone = np.moveaxis(part, axis, 0), np.moveaxis(alone, axis, 0)
    shape = list(map(min, rows.shape[1:], alone.shape[1:]))
    tolerance = 1e-5 if part.dtype.kind == "f" else 0
    ends: list[Any] = [(..., *map(slice, shape)), (..., *(slice(-size, None) for size in shape))]
    for end in ends:
        some, wanted, hits = rows[end], alone[end], np.flatnonzero(~holds)
        for most in (8, part.size + 1):  # a few values rule out most rows
            thin: Any = (..., *(slice(None, None, size // most + 1) for size in shape))
            close = np.isclose(some[thin][hits], wanted[thin], tolerance, tolerance / 10, True)
            hits = hits[close.all(tuple(range(1, close.ndim)))]
        holds[hits] = True
    return holds
