"""Chooses the ids at which one range ends and the next begins, from a random sample of them."""

from __future__ import annotations

from functools import partial

import numpy as np
import pyarrow as pa

from aggregator.pipeline.dedup import order_codes
from aggregator.pipeline.spilled.sizing import Tasks
from aggregator.pipeline.spilled.tables import taken
from aggregator.pipeline.summarise import join_bookkeeping
from aggregator.shards.evaluation import Evaluation
from writer.format import column_types
from writer.format.arrays import Array, take_rows, to_numpy
from writer.format.columns import INDEX

_SAMPLE_PER_RANGE = 400  # which makes a range's size right to about 5%


def choose_boundaries(tasks: Tasks) -> pa.Array:
    """Returns the first id of each range but the first, in order."""
    evaluation, count = tasks.evaluation, tasks.count_for(tasks.held_bytes)
    if count == 1:
        return pa.nulls(0, column_types.to_arrow(evaluation.layout.index))
    sizes = np.ceil(tasks.shares() * count * _SAMPLE_PER_RANGE).astype(int)
    work, groups = partial(_sample, evaluation, sizes), tasks.shard_groups(tasks.held_bytes)
    ids = pa.concat_arrays(list(tasks.map("Sampling ids", work, groups)))
    codes = order_codes(ids)
    chosen = np.argsort(codes)[np.arange(1, count) * len(ids) // count]
    return take_rows(ids, chosen[np.unique(codes[chosen], return_index=True)[1]])


def _sample(evaluation: Evaluation, sizes: Array, group: range) -> pa.Array:
    parts = []
    for at in group:
        ids = evaluation.shards[at].read(evaluation.layout, [INDEX])[0][INDEX]
        some = taken(ids, np.random.default_rng(at).integers(len(ids), size=sizes[at]))
        parts.append(pa.concat_arrays([some]))
    return pa.concat_arrays(parts)


def comparable(ids: pa.Array, boundaries: pa.Array) -> tuple[Array, Array]:
    """Gives ids and boundaries as integers that are ordered as they are."""
    if not len(boundaries):
        return np.zeros(len(ids), np.int8), np.zeros(0, np.int8)
    if pa.types.is_integer(ids.type):
        return to_numpy(ids), to_numpy(boundaries)
    codes = order_codes(join_bookkeeping([ids, boundaries]))
    return codes[: len(ids)], codes[len(ids) :]
