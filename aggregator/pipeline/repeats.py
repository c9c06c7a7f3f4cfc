"""Makes sure that the rows about to be dropped are a sampler's padding, and not real data."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.pipeline.dedup import Selection
from aggregator.pipeline.equality import any_output, differing, one_value_repeated
from aggregator.settings import RepeatPolicy
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.take import read_rows_at, rows_within
from writer.errors import EvaluationFailed
from writer.format import column_types
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import is_target
from writer.format.messages import some_of

_CHUNK_BYTES = 16 << 20
# Kernels sum in an order that depends on the batch, and TF32 keeps 10 bits of mantissa.
_ROUNDING = 2e-3
_HALF_PRECISION_ROUNDING = 3e-2
_TARGET_ROUNDING = 1e-6


def check_repeats(
    evaluation: Evaluation,
    selection: Selection,
    index: pa.Array,
    batch_rows: Array,
    policy: RepeatPolicy,
) -> str | None:
    """Compares each repeat with its kept copy, and returns a warning if some differ.

    Raises `EvaluationFailed` if data would be lost.
    """
    if not len(selection.dropped) or not evaluation.layout.columns:
        return None
    by_column = _compare(evaluation, selection)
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
    if policy == "first" or _is_padding(len(rows), evaluation, selection, batch_rows):
        return f"{found}. The first copy of each was kept."
    raise EvaluationFailed(
        f"{found}, which a sampler's padding does not explain. If the index is a per-rank counter "
        "or a position in a Subset, log the sample's own id. If these are several generations for "
        "one id, number them in a `draw` column. To keep the first copy anyway, pass "
        "--repeats first."
    )


def _is_padding(
    differing_rows: int, evaluation: Evaluation, selection: Selection, batch_rows: Array
) -> bool:
    """Tells whether a sampler's padding explains the differing repeats.

    DistributedSampler pads with under one row a rank, and Accelerate fills the last batches.
    """
    if differing_rows < evaluation.world_size:
        return True
    dropped = np.sort(selection.dropped)
    if len(dropped) >= min(evaluation.world_size * batch_rows.max(), len(selection.kept)):
        return False
    ends = evaluation.rank_starts[evaluation.ranks_of(dropped) + 1]
    dropped_until_end = np.searchsorted(dropped, ends) - np.arange(len(dropped))
    return bool((dropped_until_end == ends - dropped).all())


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
