"""Logs a `DTensor` from its local part, with no collective.

Replicated, or sharded by rows, it is an ordinary column. Sharded along another dimension, such as
the classes, each rank logs its part and the aggregator joins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from writer.capture.batch_values import Mean, Sum
from writer.errors import InputError
from writer.format.records import Slicing


@dataclass(frozen=True)
class TensorParts:
    """Which part this rank holds of each column that is cut along a dimension other than rows.

    `widths` has the whole last dimension of each column that is cut along it.
    """

    slicing: Slicing
    widths: dict[str, int]


@dataclass(frozen=True)
class _Placement:
    rows: range
    all_rows: int
    axis: int | None
    team: tuple[int, int, int]  # its lowest rank, this rank's place in it, and its size


def is_dtensor(value: object) -> bool:
    """Tells by the class's name, since its module differs between releases of torch."""
    kind: type = type(value)
    return _is_dtensor_class(kind)


@lru_cache(maxsize=256)
def _is_dtensor_class(kind: type) -> bool:
    return any(
        one.__name__ == "DTensor" and one.__module__.startswith("torch.") for one in kind.__mro__
    )


def localise(
    index: Any, columns: Mapping[str, Any]
) -> tuple[Any, Mapping[str, Any], TensorParts | None]:
    """The same batch with each DTensor replaced by what this rank holds of it."""
    found = dict(_find("", {"index": index, **columns}))
    if not found:
        return index, columns, None
    placed = {name: _placement_of(name, tensor) for name, tensor in found.items()}
    by_rows = {(one.rows, one.all_rows) for one in placed.values() if len(one.rows) < one.all_rows}
    if len(by_rows) > 1:
        raise InputError("The DTensors are sharded by rows in different ways. Place them alike.")
    rows, all_rows = by_rows.pop() if by_rows else (None, None)

    def local(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: local(inner) for key, inner in value.items()}
        if isinstance(value, Mean | Sum):
            if rows is not None:
                raise InputError(
                    "With a DTensor that is sharded by rows, a Mean or Sum could be over this "
                    "rank's rows or over all of them. Log one value for each sample."
                )
            return type(value)(*map(local, vars(value).values()))
        if is_dtensor(value):
            value = value.to_local()
        # A column for the whole global batch, such as the index, is cut to this rank's rows.
        whole = (
            getattr(value, "ndim", isinstance(value, list | tuple | range))
            and len(value) == all_rows
        )
        return value[rows.start : rows.stop] if rows is not None and whole else value

    return local(index), local(columns), _tensor_parts(found, placed)


def _find(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_dtensor(value):
        yield name, value
    elif type(value) in (Mean, Sum):
        for part, inner in vars(value).items():
            yield from _find(name if part == "value" else f"{name} ({part})", inner)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _find(f"{name}/{key}" if name else key, inner)


def _placement_of(name: str, tensor: Any) -> _Placement:
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if coordinate is None:
        raise InputError(
            f"Column {name!r} is a DTensor on a mesh without this rank. Name the ranks that hold "
            "the outputs in Writer(ranks=...)."
        )
    all_rows = tensor.shape[0] if tensor.ndim else 1
    rows, axes, part, parts = range(all_rows), set(), 0, 1
    first_in_team = list(coordinate)
    for dimension, placement in enumerate(tensor.placements):
        size, at = mesh.size(dimension), coordinate[dimension]
        if size == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            raise InputError(
                f"Column {name!r} is a partial sum, so no rank holds its values. Reduce it first, "
                "with .redistribute(placements=...) to Replicate() or Shard(0)."
            )
        if type(placement).__name__ != "Shard":
            raise InputError(f"Column {name!r} is placed as {placement}. Redistribute it to Shard.")
        if axis := placement.dim % tensor.ndim:
            axes.add(axis)
            part, parts, first_in_team[dimension] = part * size + at, parts * size, 0
        else:
            chunk = -(-len(rows) // size)  # as torch.chunk cuts
            rows = rows[at * chunk : (at + 1) * chunk]
    if len(axes) > 1:
        raise InputError(
            f"Column {name!r} is sharded along {len(axes)} dimensions beside its rows. "
            "Redistribute it so that it is sharded along one."
        )
    team = int(mesh.mesh[tuple(first_in_team)]) if axes else 0
    return _Placement(rows, all_rows, axes.pop() if axes else None, (team, part, parts))


def _tensor_parts(found: Mapping[str, Any], placed: Mapping[str, _Placement]) -> TensorParts | None:
    axes = {name: one.axis for name, one in placed.items() if one.axis}
    teams = {placed[name].team for name in axes}
    if not teams:
        return None
    if len(teams) > 1 or "index" in axes:
        raise InputError(
            f"Columns {', '.join(axes)} are sliced over different ranks. Place them alike, and "
            "replicate the index or shard it by rows."
        )
    widths = {n: found[n].shape[-1] for n, axis in axes.items() if axis == found[n].ndim - 1}
    return TensorParts(Slicing(axes, *teams.pop()), widths)
