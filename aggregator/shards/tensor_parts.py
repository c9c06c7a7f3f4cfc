"""Puts back together a column that each of several ranks logged one slice of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import regular_array
from writer.format.messages import some_of
from writer.format.records import Marker, Slicing


def find_teams(markers: Sequence[Marker]) -> Mapping[int, Sequence[Marker]]:
    """For each rank whose rows count, the ranks that hold their further slices, in order.

    Raises `EvaluationFailed` unless every team has all its slices, of the same rows.
    """
    teams: dict[int, list[tuple[Slicing, Marker]]] = {}
    partners: dict[int, Sequence[Marker]] = {}
    for marker in markers:
        if marker.layout and marker.layout.slicing:
            teams.setdefault(marker.layout.slicing.team, []).append((marker.layout.slicing, marker))
        else:
            partners[marker.rank] = []
    for team in teams.values():
        team.sort(key=lambda member: member[0].part)
        (slicing, leader), ranks = team[0], [marker.rank for _, marker in team]
        parts = [member.part for member, _ in team]
        if len(parts) != slicing.parts or parts != list(range(len(parts))):
            raise EvaluationFailed(
                f"Column {some_of(list(slicing.axes))} has {slicing.parts} slices, but ranks "
                f"{some_of(ranks)} logged slices {some_of(parts)}. Every rank that holds a slice "
                "must log it, and be among the Writer's ranks=."
            )
        if len({sum(shard.rows for shard in marker.shards) for _, marker in team}) > 1:
            raise misaligned(ranks)
        partners[leader.rank] = [marker for _, marker in team[1:]]
    return partners


def misaligned(ranks: Sequence[int]) -> EvaluationFailed:
    return EvaluationFailed(
        f"Ranks {some_of(ranks)} hold slices of one tensor, but logged different ids. "
        "They must log the same batches in the same order."
    )


def join_slices(slices: Sequence[pa.Array], axis: int) -> pa.Array:
    """Row by row, the slices end to end along `axis`, where axis 0 is the rows."""
    regular = [array for array in map(regular_array, slices) if array is not None]
    if len(regular) == len(slices) and all(array.size for array in regular):
        return arrays.from_numpy(np.concatenate(regular, axis))
    lengths = np.array([arrays.lengths_of(one) for one in slices])
    items = [one.flatten() for one in slices]
    if axis > 1:
        if (lengths != lengths[0]).any():
            raise ValueError("the slices differ in a dimension that is not the sliced one")
        return arrays.lists_of(join_slices(items, axis - 1), lengths[0])
    owners = np.repeat(np.tile(np.arange(lengths.shape[1]), len(slices)), lengths.reshape(-1))
    in_order = pa.concat_arrays(items).take(arrays.from_numpy(np.argsort(owners, kind="stable")))
    return arrays.lists_of(in_order, lengths.sum(axis=0))
