"""Chooses one row for each id, and puts the ids in order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from aggregator.parallel import map_in_threads
from aggregator.shards.evaluation import Evaluation
from writer.format import arrays
from writer.format.arrays import Array

_BLOCK_ROWS = 1 << 18


@dataclass(frozen=True)
class Selection:
    """Which rows are kept. `dropped[i]` is a repeat of `originals[i]`, which is among `kept`."""

    kept: Array
    dropped: Array
    originals: Array
    samples: int


def select(
    evaluation: Evaluation, index: pa.Array, draw: pa.Array | None, numbers: Array | None = None
) -> Selection:
    """Selects among an evaluation's rows, or among those with these ascending `numbers`."""
    starts = evaluation.rank_starts
    if evaluation.has_ranks:
        return select_rows(index, draw, starts, numbers)
    starts = starts if numbers is None else np.searchsorted(numbers, starts)
    return select_by_worker(index, draw, evaluation.draws or 1, starts)


def select_rows(
    index: pa.Array, draw: pa.Array | None, rank_starts: Array, numbers: Array | None = None
) -> Selection:
    """Of rows with one id, keep the earliest within its rank, then the lowest rank.

    Samplers pad at the end of a rank's share, so that is the copy that is not padding. If these
    are only some of the rows that `rank_starts` counts, `numbers` says which.
    """
    if not len(index):
        nothing = np.zeros(0, np.int64)
        return Selection(nothing, nothing, nothing, 0)
    sample_codes = order_codes(index)
    codes = sample_codes if draw is None else _combine(sample_codes, order_codes(draw))
    row_type = np.int32 if len(codes) < 2**31 else np.int64
    # Scattering by code is a sort without comparisons. Any copy may win at first.
    winners: Array = np.full(int(codes.max()) + 1, -1, row_type)
    # In blocks, which spares three temporary arrays as long as the evaluation.
    starts = range(0, len(codes), _BLOCK_ROWS)

    def block(start: int) -> tuple[Array, Array]:
        part = codes[start : start + _BLOCK_ROWS]
        return part, np.arange(start, start + len(part), dtype=row_type)

    def scatter(start: int) -> None:
        part, rows = block(start)
        winners[part] = rows

    def find_losers(start: int) -> Array:
        part, rows = block(start)
        return np.compress(winners.take(part) != rows, rows)

    list(map_in_threads(scatter, starts))
    losers = np.concatenate(list(map_in_threads(find_losers, starts)))

    copies = np.union1d(losers, winners[codes[losers]]).astype(np.int64)
    places = copies if numbers is None else numbers[copies].astype(np.int64)
    ranks = np.searchsorted(rank_starts, places, "right") - 1
    copies = copies[np.lexsort((ranks, places - rank_starts[ranks], codes[copies]))]
    is_first = np.diff(codes[copies], prepend=-1) != 0
    winners[codes[copies[is_first]]] = copies[is_first]
    dropped = copies[~is_first]

    kept = winners if len(winners) == len(codes) - len(dropped) else winners[winners >= 0]
    samples = len(kept) if draw is None else 1 + np.count_nonzero(np.diff(sample_codes[kept]))
    return Selection(kept, dropped, winners[codes[dropped]], int(samples))


def order_codes(ids: pa.Array) -> Array:
    """Small non-negative integers that are equal and ordered as the ids are."""
    if pa.types.is_struct(ids.type):
        codes, *rest = map(order_codes, ids.flatten())
        for part in rest:
            codes = _combine(codes, part)
        return codes
    if pa.types.is_integer(ids.type):
        return _compact(arrays.to_numpy(ids).astype(np.int64, copy=False))
    import pyarrow.compute as pc

    return arrays.to_numpy(pc.rank(ids, tiebreaker="dense")).astype(np.int64)


def _compact(numbers: Array) -> Array:
    lowest, highest = int(numbers.min()), int(numbers.max())
    if lowest >= 0 and highest < 2 * len(numbers):
        return numbers
    if highest - lowest < 2 * len(numbers):
        return numbers - lowest
    return np.unique(numbers, return_inverse=True)[1]


def _combine(major: Array, minor: Array) -> Array:
    return _compact(major * (int(minor.max()) + 1) + minor)


def select_by_worker(
    index: pa.Array, draw: pa.Array | None, draws: int, worker_starts: Array
) -> Selection:
    """Keeps each id's rows from the first worker that has all its draws, whatever their values.

    The rows of an id that no worker has finished are dropped, each as its own original.
    """
    if not len(index):
        return select_rows(index, draw, worker_starts)
    ids, count = order_codes(index), len(worker_starts) - 1
    workers = np.repeat(np.arange(count), np.diff(worker_starts))
    keys = ids if draw is None else _combine(ids, order_codes(draw))
    _, firsts = np.unique(keys * count + workers, return_index=True)
    pairs, found = np.unique((ids * count + workers)[firsts], return_counts=True)
    winners = np.full(int(ids.max()) + 1, count)
    np.minimum.at(winners, *np.divmod(pairs[found >= draws], count))
    kept = firsts[workers[firsts] == winners[ids[firsts]]]  # in the order of their keys
    kept_at = np.full(int(keys.max()) + 1, -1)
    kept_at[keys[kept]] = kept
    dropped = np.delete(np.arange(len(index)), kept)
    dropped = dropped[np.argsort(keys[dropped], kind="stable")]
    originals = np.where(kept_at[keys[dropped]] < 0, dropped, kept_at[keys[dropped]])
    return Selection(kept, dropped, originals, int(np.count_nonzero(winners < count)))
