"""Puts the samples into batches, and the batches into a seeded random order."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa

from writer.errors import InputError
from writer.format import paths
from writer.format.arrays import Array, ids_at, to_numpy
from writer.format.records import encode_record, read_if_valid
from writer.format.resumable.ids import Id, are_integers, digest_of, runs_of
from writer.format.resumable.records import StoredOrder
from writer.storage.folder import Folder

# Neighbouring batches move together if there are more than this, so that ids stay in long runs.
_MOST_SHUFFLED = 65_536
_SUFFIX = ".order.json"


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
        self._seed, self._shuffle = seed, shuffle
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
        self.group = max(1, -(-movable // _MOST_SHUFFLED))
        self._groups = random.permutation(movable // self.group)
        self.name = digest_of(made_of)

    def positions(self, number: int) -> Sequence[int]:
        """The positions in the batch that has this number in the order."""
        group, inside = divmod(number, self.group)
        batch = (
            int(self._groups[group]) * self.group + inside if group < len(self._groups) else number
        )
        if self._bounds is None:
            start, stop = batch * self.batch_size, min((batch + 1) * self.batch_size, len(self.ids))
        else:
            start, stop = self._bounds[batch : batch + 2]
        return (
            range(start, stop) if self._positions is None else self._positions[start:stop].tolist()
        )

    def numbers(self) -> Array:
        """The number in the order of each position's batch."""
        of_batch, moved = np.arange(self.count), len(self._groups) * self.group
        of_batch[:moved] = of_batch[:moved].reshape(-1, self.group)[self._groups.argsort()].ravel()
        sizes = self.batch_size if self._bounds is None else np.diff(self._bounds)
        numbers = of_batch.repeat(sizes)[: len(self.ids)]
        return numbers if self._positions is None else numbers[self._positions.argsort()]

    def positions_of(self, index: pa.Array) -> Array:
        """The position of each id in an index column."""
        if are_integers(self.ids):
            by_id = (ids := np.asarray(self.ids)).argsort()
            return by_id[np.searchsorted(ids, to_numpy(index), sorter=by_id)]
        position = {one: at for at, one in enumerate(self.ids)}
        return np.array([position[one] for one in ids_at(index, np.arange(len(index)))], np.int64)

    def store(self, attempt: Folder) -> None:
        """Stores what it is made from, unless another worker has. Raises `OSError`."""
        plans, file = attempt / paths.PLANS, self.name + _SUFFIX
        if file in plans.list().files:
            return
        batches, in_runs = None, are_integers(self.ids)
        if self._bounds is not None and self._positions is not None:
            batches = [one.tolist() for one in np.split(self._positions, self._bounds[1:-1])]
        record = StoredOrder(
            runs=runs_of(self.ids).tolist() if in_runs else [],
            ids=[] if in_runs else list(self.ids),
            seed=self._seed,
            batch_size=self.batch_size,
            shuffle=self._shuffle,
            batches=batches,
        )
        with suppress(FileExistsError):
            plans.create(file, encode_record(record))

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
        found, moved = np.logical_or.reduceat(marks, starts), len(self._groups) * self.group
        found[:moved] = found[:moved].reshape(-1, self.group)[self._groups].reshape(-1)
        return np.flatnonzero(found)

    def fits_a_batch(self, positions: Sequence[int], batch_size: int) -> bool:
        """Tells whether the caller has room for these samples in one batch."""
        if self._bounds is None or self._positions is None:
            return len(positions) <= batch_size
        places = np.flatnonzero(np.isin(self._positions, positions))
        return len(set(np.searchsorted(self._bounds, places, "right"))) == 1


def stored_orders(attempt: Folder) -> Iterator[Order]:
    """Yields the orders that workers have followed. A stream has none. Raises `OSError`."""
    plans = attempt / paths.PLANS
    for file in plans.list().files:
        if file.endswith(_SUFFIX) and (one := read_if_valid(plans, file, StoredOrder)):
            runs = [range(first, last + 1) for first, last in one.runs]
            ids: Sequence[Id] = runs[0] if len(runs) == 1 else one.ids or [*chain(*runs)]
            order = Order(ids, one.seed, one.batch_size, shuffle=one.shuffle, batches=one.batches)
            if file == order.name + _SUFFIX:
                yield order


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
