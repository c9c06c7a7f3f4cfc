"""Makes sure that the rows about to be dropped are a sampler's padding, and not real data."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.pipeline.dedup import Selection
from aggregator.pipeline.equality import any_output, differing, one_value_repeated
from aggregator.pipeline.summarise import Summaries
from aggregator.settings import RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.take import read_rows_at, rows_within
from writer.errors import EvaluationFailed
from writer.format import column_types
from writer.format.arrays import Array, ids_at, take_rows, to_numpy
from writer.format.columns import DRAW, is_target
from writer.format.messages import some_of

_CHUNK_BYTES = 16 << 20
# Kernels sum in an order that depends on the batch, and TF32 keeps 10 bits of mantissa.
_ROUNDING = 2e-3
_HALF_PRECISION_ROUNDING = 3e-2
_TARGET_ROUNDING = 1e-6


def check_repeats(
    evaluation: Evaluation,
    selection: Selection,
    summaries: Summaries,
    policy: RepeatPolicy,
) -> str | None:
    """Compares each repeat with its kept copy, and returns a warning if some differ.

    Raises `EvaluationFailed` if data would be lost.
    """
    if not len(selection.dropped) or not evaluation.layout.columns:
        return None
    index, by_column = summaries.index, _compare(evaluation, selection)
    for name, differs in by_column.items():
        if is_target(name) and differs.any():
            at = np.flatnonzero(differs)
            ranks = evaluation.ranks_of(
                np.array([selection.originals[at[0]], selection.dropped[at[0]]])
            )
            ids = ids_at(index, selection.dropped[at[:8]])
            raise EvaluationFailed(
                f"Index {ids[0]!r} was logged with two different targets in column {name!r}, by "
                f"rank {ranks[0]} and rank {ranks[1]}"
                f"{f' (all such ids: {some_of(ids, len(at))})' if len(at) > 1 else ''}. The index "
                "must identify a sample in the whole dataset: take it from indexed(loader), not "
                "from a per-rank counter or a per-rank Subset."
            )
    rows = selection.dropped[np.any(list(by_column.values()), axis=0)]
    if not len(rows):
        return None
    columns = [name for name, differs in by_column.items() if differs.any()]
    found = (
        f"{len(rows):,} repeated {'row differs' if len(rows) == 1 else 'rows differ'} from the "
        f"first copy in {some_of(columns)} (ids {some_of(ids_at(index, rows[:8]), len(rows))})"
    )
    if evaluation.seal:  # a sample that is redone may come out differently, as sampled text does
        rows = _within_one_worker(rows, evaluation, selection)
    if policy == "first" or not len(rows) or _is_padding(rows, evaluation, selection, summaries):
        return f"{found}. The first copy of each was kept."
    raise EvaluationFailed(
        f"{found}, which a sampler's padding does not explain. If the index is a per-rank counter "
        "or a position in a Subset, log the sample's own id. If these are several generations for "
        "one id, number them in a `draw` column. To keep the first copy anyway, pass "
        "--repeats first."
    )


def _within_one_worker(rows: Array, evaluation: Evaluation, selection: Selection) -> Array:
    """Leaves out the repeats that are of another worker than their kept copy, or are draws."""
    if (evaluation.draws or 1) > 1:  # a worker does all of an id's again, if it lost some
        return rows[:0]
    originals = selection.originals[np.searchsorted(selection.dropped, rows)]
    return np.compress(evaluation.ranks_of(rows) == evaluation.ranks_of(originals), rows)


def _is_padding(
    differing_rows: Array, evaluation: Evaluation, selection: Selection, summaries: Summaries
) -> bool:
    """Tells whether a sampler's padding explains the differing repeats.

    A padded sample is repeated in every draw, so each draw's rows are judged on their own.
    """
    is_dropped, differs = np.zeros((2, len(summaries.index)), bool)
    is_dropped[selection.dropped] = differs[differing_rows] = True
    most = evaluation.world_size * int(summaries.batch_rows.max())

    def explains(rows: Array | slice, rank_starts: Array) -> bool:
        if np.count_nonzero(differs[rows]) < evaluation.world_size:
            return True  # DistributedSampler pads with under one row a rank
        dropped = np.flatnonzero(is_dropped[rows])
        if len(dropped) >= min(most, rank_starts[-1] - len(dropped)):
            return False
        # Accelerate fills the last batches, so no kept row follows a repeat within its rank.
        ends = rank_starts[np.searchsorted(rank_starts, dropped, "right")]
        dropped_until_end = np.searchsorted(dropped, ends) - np.arange(len(dropped))
        return bool((dropped_until_end == ends - dropped).all())

    if DRAW not in summaries.bookkeeping:
        return explains(slice(None), evaluation.rank_starts)
    draws = to_numpy(summaries.bookkeeping[DRAW])
    order = np.argsort(draws, kind="stable")
    by_draw = np.split(order, np.flatnonzero(np.diff(draws[order])) + 1)
    return all(explains(rows, np.searchsorted(rows, evaluation.rank_starts)) for rows in by_draw)


def _compare(evaluation: Evaluation, selection: Selection) -> dict[str, Array]:
    types = evaluation.layout.columns
    pairs = np.column_stack([selection.originals, selection.dropped]).reshape(-1)
    found: dict[str, list[Array]] = {name: [] for name in types}
    rows_per_chunk = 2 * rows_within(evaluation, _CHUNK_BYTES)
    for chunk in read_rows_at(evaluation, pairs, list(types), rows_per_chunk):
        for name, values in chunk.items():
            half = column_types.unnest(types[name])[0] in ("bfloat16", "float16")
            rounding = _HALF_PRECISION_ROUNDING if half else _ROUNDING
            tolerance = _TARGET_ROUNDING if is_target(name) else rounding
            first, second = _every_other(values, 0), _every_other(values, 1)
            is_padding = one_value_repeated if is_target(name) else any_output
            found[name].append(differing(first, second, tolerance, is_padding))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _every_other(values: pa.Array, start: int) -> pa.Array:
    return take_rows(values, np.arange(start, len(values), 2))
