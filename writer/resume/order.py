"""Puts the samples into batches, and the batches into a seeded random order."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.resumable.ids import Id, digest_of

# Neighbouring batches move together if there are more than this, so that ids stay in long runs.
_MOST_SHUFFLED = 65_536


class Order:
    """The batches of `ids`, numbered in the order in which they are handed out.

    They have `batch_size` neighbours each, or with `shuffle` any samples, unless the caller has
    its own `batches` of positions. The order depends only on those and on the `seed`.
    """

    def __init__(
        self,
        ids: Sequence[Id],
        seed: str,
        batch_size: int,
        *,
        shuffle: bool = False,
        batches: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.ids, self.batch_size, self.is_callers = ids, batch_size, batches is not None
        # This generator's numbers are the same in every release of NumPy.
        random = np.random.RandomState(zlib.crc32(seed.encode()))
        self._positions: Array | None = random.permutation(len(ids)) if shuffle else None
        self._bounds: Array | None = None
        self.count, movable = -(-len(ids) // batch_size), len(ids) // batch_size
        made_of: list[Id] = [digest_of(ids), f"{batch_size} {shuffle}"]
        if batches is not None:
            self._positions = np.concatenate([np.zeros(0, np.int64), *batches])
            self._bounds = np.cumsum([0, *map(len, batches)])
            self.count = movable = len(batches)
            made_of[1:] = [digest_of(one.tolist()) for one in (self._positions, self._bounds)]
        # A short last batch stays last, or those after it would be cut at other places.
        self._group = max(1, -(-movable // _MOST_SHUFFLED))
        self._groups = random.permutation(movable // self._group)
        self.name = digest_of(made_of)

    def positions(self, number: int) -> Sequence[int]:
        """The positions in the batch that has this number in the order."""
        group, inside = divmod(number, self._group)
        batch = (
            int(self._groups[group]) * self._group + inside if group < len(self._groups) else number
        )
        if self._bounds is None:
            start, stop = batch * self.batch_size, min((batch + 1) * self.batch_size, len(self.ids))
        else:
            start, stop = self._bounds[batch : batch + 2]
        return (
            range(start, stop) if self._positions is None else self._positions[start:stop].tolist()
        )

    def with_any(self, is_marked: Array) -> Array:
        """The numbers, in order, of the batches that have a marked position."""
        if not self.count:
            return np.zeros(0, np.int64)
        starts = (
            np.arange(0, len(self.ids), self.batch_size)
            if self._bounds is None
            else self._bounds[:-1]
        )
        marks = is_marked if self._positions is None else is_marked[self._positions]
        found, moved = np.logical_or.reduceat(marks, starts), len(self._groups) * self._group
        found[:moved] = found[:moved].reshape(-1, self._group)[self._groups].reshape(-1)
        return np.flatnonzero(found)

    def fits_a_batch(self, positions: Sequence[int], batch_size: int) -> bool:
        """Tells whether the caller has room for these samples in one batch."""
        if self._bounds is None or self._positions is None:
            return len(positions) <= batch_size
        places = np.flatnonzero(np.isin(self._positions, positions))
        return len(set(np.searchsorted(self._bounds, places, "right"))) == 1


def checked_batches(batches: object, size: int) -> list[list[int]]:
    """Returns `batches=` as lists. Raises `InputError` unless each position is in one, once."""
    try:
        listed = [np.asarray(batch) for batch in batches if len(batch)]  # type: ignore[attr-defined]
        joined = np.concatenate(
            [np.zeros(0, np.int64), *listed], casting="same_kind", dtype=np.int64
        )
    except (TypeError, ValueError):
        raise InputError("batches= must be lists of positions, such as [[0, 2], [1]].") from None
    if not np.array_equal(np.sort(joined), np.arange(size)):
        raise InputError(
            f"The batches must hold each position from 0 to {size - 1:,} once, but they have "
            f"{len(joined):,} positions, of which {len(np.unique(joined)):,} differ. Give every "
            "worker all the batches, with no sample dropped or repeated."
        )
    return [batch.tolist() for batch in listed]
