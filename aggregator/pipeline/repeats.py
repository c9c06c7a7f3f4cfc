"""Makes sure that the rows about to be dropped are a sampler's padding, and not real data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from aggregator.pipeline.kept_rows import IdRange, KeptRows, SomeIds
from aggregator.settings import RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import rows_within
from writer.errors import EvaluationFailed
from writer.format.arrays import Array, take_rows, to_numpy
from writer.format.columns import DRAW, INDEX, is_target
from writer.format.equality import differing_copies
from writer.format.messages import some_of

_CHUNK_BYTES = 16 << 20


@dataclass
class _Differences:
    """The repeats that differ from their kept copies, in any column and in each."""

    rows: SomeIds = field(default_factory=lambda: SomeIds(0, []))
    by_column: dict[str, SomeIds] = field(default_factory=dict)
    # For each column, the ranks that logged the first two copies to differ.
    ranks: dict[str, list[int]] = field(default_factory=dict)
    # For each draw, how many of them only padding could explain.
    unexplained: Counter[int] = field(default_factory=Counter)

    def add(self, later: _Differences) -> None:
        self.rows = SomeIds.joined([self.rows, later.rows])
        for name, ids in later.by_column.items():
            self.by_column[name] = SomeIds.joined([self.by_column.get(name, SomeIds(0, [])), ids])
        self.ranks = later.ranks | self.ranks
        self.unexplained += later.unexplained


def check_repeats(
    evaluation: Evaluation, rows: KeptRows, largest_batch: int, policy: RepeatPolicy
) -> str | None:
    """Compares each repeat with its kept copy, and returns a warning if some differ.

    Raises `EvaluationFailed` if data would be lost.
    """
    names, found = list(evaluation.layout.columns), _Differences()
    if not rows.counts.dropped or not names:
        return None
    rows_per_chunk = 2 * rows_within(evaluation, _CHUNK_BYTES)
    for one in rows.read("repeats", [INDEX, *names], rows_per_chunk, partial(_compare, evaluation)):
        found.add(one)
    columns = [name for name in names if name in found.by_column]
    for name in filter(is_target, columns):
        ids, ranks = found.by_column[name], found.ranks[name]
        raise EvaluationFailed(
            f"Index {ids.ids[0]!r} was logged with two different targets in column {name!r}, by "
            f"rank {ranks[0]} and rank {ranks[1]}"
            f"{f' (all such ids: {ids})' if ids.total > 1 else ''}. The index "
            "must identify a sample in the whole dataset: take it from indexed(loader), not "
            "from a per-rank counter or a per-rank Subset."
        )
    if not (count := found.rows.total):
        return None
    said = (
        f"{count:,} repeated {'row differs' if count == 1 else 'rows differ'} from the "
        f"first copy in {some_of(columns)} (ids {found.rows})"
    )
    if policy == "first" or _is_padding(found.unexplained, evaluation, rows, largest_batch):
        return f"{said}. The first copy of each was kept."
    raise EvaluationFailed(
        f"{said}, which a sampler's padding does not explain. If the index is a per-rank counter "
        "or a position in a Subset, log the sample's own id. If these are several generations for "
        "one id, number them in a `draw` column. To keep the first copy anyway, pass "
        "--repeats first."
    )


def _compare(evaluation: Evaluation, pairs: Array, chunk: Columns) -> _Differences:
    found, differs = _Differences(), np.zeros(len(pairs) // 2, bool)
    ranks = evaluation.ranks_of(pairs).reshape(-1, 2)
    for name, column_type in evaluation.layout.columns.items():
        first, second = _every_other(chunk[name], 0), _every_other(chunk[name], 1)
        if len(at := np.flatnonzero(differing_copies(name, column_type, first, second))):
            differs[at] = True
            found.by_column[name] = SomeIds.at(chunk[INDEX], 2 * at)
            found.ranks[name] = ranks[at[0]].tolist()
    found.rows = SomeIds.at(chunk[INDEX], 2 * np.flatnonzero(differs))
    if not evaluation.has_ranks:
        # A sample that another worker does again may come out differently, as sampled text does.
        # A worker also does all of an id's draws again, if it lost some.
        differs &= (ranks[:, 0] == ranks[:, 1]) & ((evaluation.draws or 1) == 1)
    draws = to_numpy(chunk[DRAW])[1::2] if DRAW in chunk else np.zeros(len(differs), int)
    found.unexplained.update(draws[differs].tolist())
    return found


def _every_other(values: pa.Array, start: int) -> pa.Array:
    return take_rows(values, np.arange(start, len(values), 2))


def _is_padding(
    differing_by_draw: Counter[int], evaluation: Evaluation, rows: KeptRows, largest_batch: int
) -> bool:
    """Tells whether a sampler's padding explains the differing repeats.

    A padded sample is repeated in every draw, so each draw's rows are judged on their own.
    """
    ranks = evaluation.world_size
    # DistributedSampler pads with under one row a rank.
    draws = np.array(sorted(draw for draw, count in differing_by_draw.items() if count >= ranks))
    if not len(draws):
        return True
    counts, last_kept, first_dropped = _positions(evaluation, draws, None)
    for more, last, first in rows.each(partial(_positions, evaluation, draws)):
        counts += more
        last_kept, first_dropped = np.maximum(last_kept, last), np.minimum(first_dropped, first)
    kept, dropped = counts
    are_few = dropped < np.minimum(ranks * largest_batch, kept)
    # Accelerate fills the last batches, so no kept row follows a repeat within its rank.
    return bool(are_few.all() and (last_kept < first_dropped).all())


def _positions(
    evaluation: Evaluation, draws: Array, id_range: IdRange | None
) -> tuple[Array, Array, Array]:
    """Counts each draw's kept and dropped rows, and finds each rank's last and first of those."""
    counts, shape = np.zeros((2, len(draws)), np.int64), (len(draws), evaluation.world_size)
    last_kept, first_dropped = np.full(shape, -1), np.full(shape, evaluation.rows)
    if id_range is None:
        return counts, last_kept, first_dropped
    kept, dropped = id_range.selection.kept, id_range.selection.dropped
    numbers: list[Array] = [np.zeros(len(kept), int), np.zeros(len(dropped), int)]
    if DRAW in evaluation.layout.columns:
        numbers = [to_numpy(id_range.of_kept(DRAW)), id_range.dropped_draws()]
    sides = (kept, np.maximum, last_kept), (dropped, np.minimum, first_dropped)
    for side, (rows, extreme, found) in enumerate(sides):
        chosen = np.isin(numbers[side], draws)
        places, rows = draws.searchsorted(numbers[side][chosen]), rows[chosen]
        counts[side] = np.bincount(places, minlength=len(draws))
        extreme.at(found, (places, evaluation.ranks_of(rows)), rows)
    return counts, last_kept, first_dropped
