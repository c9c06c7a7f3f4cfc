"""Reads a column of 3D boxes into checked arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NoReturn

import numpy as np
import pyarrow as pa

from aggregator.metrics.nuscenes.rules import ATTRIBUTES, CLASSES, MAX_PREDICTIONS
from aggregator.metrics.rows import Rows
from writer.format import arrays
from writer.format.arrays import Array, field_of

_SHAPE_KEYS = ("translation", "size", "rotation", "yaw")
_OBJECT_KEYS = (
    *_SHAPE_KEYS,
    *("velocity", "ego_translation", "detection_name", "attribute_name", "num_pts"),
)
# The keys that are read from each column's boxes. Any other may hold anything.
USED_KEYS = {
    "pred": (*_OBJECT_KEYS, "detection_score"),
    "target": _OBJECT_KEYS,
    "bike_racks": _SHAPE_KEYS,
}


@dataclass(frozen=True)
class Boxes:
    """Every sample's boxes end to end. `row` is each one's sample, and never decreases."""

    row: Array
    translation: Array
    size: Array
    rotation: Array
    velocity: Array
    from_ego: Array  # the box's own `ego_translation`
    label: Array
    attribute: Array
    score: Array
    has_no_points: Array
    yaw: Array  # NaN unless it stood in for the rotation

    def __len__(self) -> int:
        return len(self.row)

    def take(self, which: Array) -> Boxes:
        return Boxes(*(getattr(self, field.name).take(which, axis=0) for field in fields(self)))

    def rows_with_nan(self) -> Array:
        """The samples that have a box with NaN in it.

        NaN is an ordinary value for a velocity, and for nothing else.
        """
        parts = (self.translation, self.size, self.rotation, self.score[:, None])
        return np.concatenate([self.row[np.isnan(part).nonzero()[0]] for part in parts])


def read_predictions(rows: Rows) -> Boxes:
    boxes = read_boxes(rows, "pred")
    counts = np.bincount(boxes.row)
    for row in np.flatnonzero(counts > MAX_PREDICTIONS)[:1]:
        rows.refuse(
            int(row),
            "pred",
            f"has {counts[row]} boxes, and nuScenes allows {MAX_PREDICTIONS}. "
            "Log those with the highest scores.",
        )
    return boxes


def read_boxes(rows: Rows, name: str) -> Boxes:
    """Reads and checks one column of boxes.

    `name` is `pred`, `target` or `bike_racks`. Raises `BadData`, naming the id and the box.
    """
    reader = _Reader.of_lists(rows, name)
    size, (rotation, yaw) = reader.numbers("size", 3), reader.rotation()
    score = reader.numbers("detection_score", required=name == "pred")
    if name == "pred":
        reader.forbid(score < 0, "a negative detection_score. Log probabilities, not logits")
    return Boxes(
        row=reader.row,
        translation=reader.numbers("translation", 3),
        size=size,
        rotation=rotation,
        velocity=reader.numbers("velocity", 2, required=False),
        from_ego=reader.numbers("ego_translation", 3, required=False),
        label=reader.choice("detection_name", CLASSES, required=name != "bike_racks"),
        attribute=reader.choice("attribute_name", ATTRIBUTES, required=False),
        score=score if name == "pred" else np.zeros(len(score)),
        has_no_points=reader.numbers("num_pts", required=False) == 0,
        yaw=yaw,
    )


def read_ego(rows: Rows) -> Array:
    """Each sample's ego position, which is NaN where it is None."""
    name = "ego_translation"
    dicts = pa.StructArray.from_arrays([rows.arrow(name)], [name])
    reader = _Reader(rows, name, dicts, np.arange(len(rows)), in_lists=False)
    return reader.numbers(name, 3, required=False)


def is_given(values: pa.Array) -> Array:
    if values.null_count in (0, len(values)):
        return np.full(len(values), not values.null_count)
    return arrays.to_numpy(values.is_valid())


@dataclass(frozen=True)
class _Reader:
    rows: Rows
    name: str
    dicts: pa.Array
    row: Array
    in_lists: bool = True

    @staticmethod
    def of_lists(rows: Rows, name: str) -> _Reader:
        column = rows.arrow(name)
        if not pa.types.is_list(column.type):
            for row in np.flatnonzero(is_given(column))[:1]:
                rows.refuse(int(row), name, "must be a list of boxes, each a dict.")
            return _Reader(rows, name, pa.nulls(0), np.zeros(0, np.int64))
        owners = np.repeat(np.arange(len(rows)), arrays.lengths_of(column))
        return _Reader(rows, name, column.flatten(), owners)

    def refuse(self, at: int, problem: str) -> NoReturn:
        row = int(self.row[at])
        where = f", in box {at - np.searchsorted(self.row, row)}," if self.in_lists else ""
        self.rows.refuse(row, self.name, f"has{where} {problem}.")

    def forbid(self, wrong: Array, problem: str) -> None:
        if wrong.any():
            self.refuse(int(wrong.nonzero()[0][0]), problem)

    def field(self, key: str, required: bool) -> tuple[pa.Array, Array]:
        is_used = not self.in_lists or key in USED_KEYS[self.name]
        values = field_of(self.dicts, key) if is_used else pa.nulls(len(self.dicts))
        given = is_given(values)
        if required:
            self.forbid(~given, f"no {key}")
        return values, given

    def numbers(self, key: str, width: int | None = None, *, required: bool = True) -> Array:
        """Reads a key that holds one number a box, or `width` of them. Those not given are NaN."""
        values, given = self.field(key, required)
        shape = () if width is None else (width,)
        found = np.full((len(values), *shape), np.nan)
        if not given.any():
            return found
        problem = f"a value of {key} that is not {f'{width} numbers' if width else 'a number'}"
        if pa.types.is_list(values.type) != bool(width):
            self.forbid(given, problem)
        if width:
            self.forbid(given & (arrays.lengths_of(values) != width), problem)
        values = values.flatten() if width else values.drop_null()
        kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_null)
        if not any(is_kind(values.type) for is_kind in kinds):
            self.forbid(given, problem)
        found[slice(None) if given.all() else given] = arrays.to_numpy(values).reshape(-1, *shape)
        self.forbid(np.isinf(found), f"an infinite {key}")
        return found

    def rotation(self) -> tuple[Array, Array]:
        """Each box's quaternion, as w, x, y, z, and the `yaw` that stands in where it has none."""
        has_rotation = self.field("rotation", required=False)[1]
        rotation = self.numbers("rotation", 4, required=False)
        yaw = np.full(len(rotation), np.nan)
        if not has_rotation.all():
            self.forbid(~has_rotation & ~self.field("yaw", required=False)[1], "no rotation or yaw")
            yaw[~has_rotation] = self.numbers("yaw", required=False)[~has_rotation]
            half = yaw[~has_rotation] / 2
            zero = np.zeros(len(half))
            rotation[~has_rotation] = np.stack([np.cos(half), zero, zero, np.sin(half)], axis=1)
        return rotation, yaw

    def choice(self, key: str, names: Sequence[str], *, required: bool) -> Array:
        """Each box's position in `names`, or 0 where it gives none."""
        values, given = self.field(key, required)
        positions = np.zeros(len(values), np.int8)
        if not given.any():
            return positions
        if pa.types.is_string(values.type):
            encoded = values.drop_null().dictionary_encode()
            seen = [names.index(n) if n in names else -1 for n in encoded.dictionary.to_pylist()]
            positions[given] = np.array(seen)[arrays.to_numpy(encoded.indices)]
        else:
            positions[given] = -1
        for at in np.flatnonzero(positions < 0)[:1]:
            valid = ", ".join(map(repr, names))
            self.refuse(int(at), f"the {key} {values[int(at)].as_py()!r}. Use one of {valid}")
        return positions
