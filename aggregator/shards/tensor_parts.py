"""Puts back together a column that each of several ranks logged one slice of."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from aggregator.shards.segment import Segment
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import regular_array
from writer.format.messages import some_of
from writer.format.records import Slicing


def find_teams(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Groups the segments that hold parts of the same rows, in order. Most stand alone.

    Raises `EvaluationFailed` unless every team has all its parts, of the same rows.
    """
    sliced: dict[int, list[tuple[Slicing, Segment]]] = {}
    teams = []
    for segment in segments:
        if slicing := segment.layout and segment.layout.slicing:
            sliced.setdefault(slicing.team, []).append((slicing, segment))
        else:
            teams.append([segment])
    for team in sliced.values():
        team.sort(key=lambda member: member[0].part)
        slicing, ranks = team[0][0], [segment.rank for _, segment in team]
        parts = [member.part for member, _ in team]
        if len(parts) != slicing.parts or parts != list(range(len(parts))):
            raise EvaluationFailed(
                f"Column {some_of(list(slicing.axes))} has {slicing.parts} slices, but ranks "
                f"{some_of(ranks)} logged slices {some_of(parts)}. Every rank that holds a slice "
                "must log it, and be among the Writer's ranks=."
            )
        if len({segment.rows for _, segment in team}) > 1:
            raise misaligned(ranks)
        teams.append([segment for _, segment in team])
    return sorted(teams, key=lambda team: team[0].rank)


def misaligned(ranks: Sequence[int]) -> EvaluationFailed:
    return EvaluationFailed(
        f"Ranks {some_of(ranks)} hold slices of one tensor, but logged different ids. "
        "They must log the same batches in the same order."
    )


def join_parts(parts: Sequence[pa.Array], axis: int) -> pa.Array:
    """Joins each row's parts end to end along `axis`, where axis 0 is the rows."""
    regular = [array for array in map(regular_array, parts) if array is not None]
    if len(regular) == len(parts) and all(array.size for array in regular):
        return arrays.from_numpy(np.concatenate(regular, axis))
    lengths = np.array([arrays.lengths_of(one) for one in parts])
    items = [one.flatten() for one in parts]
    if axis > 1:
        if (lengths != lengths[0]).any():
            raise ValueError("the slices differ in a dimension that is not the sliced one")
        return arrays.lists_of(join_parts(items, axis - 1), lengths[0])
    owners = np.repeat(np.tile(np.arange(lengths.shape[1]), len(parts)), lengths.reshape(-1))
    in_order = pa.concat_arrays(items).take(arrays.from_numpy(np.argsort(owners, kind="stable")))
    return arrays.lists_of(in_order, lengths.sum(axis=0))
