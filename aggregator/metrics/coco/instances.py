"""Reads and checks a column of torchvision's dicts: one image's objects or detections a row."""

from __future__ import annotations

from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData
from aggregator.metrics.rows import Rows
from writer.format import arrays
from writer.format.arrays import Array, field_of, flatten, owner_of, sum_by_row

Shapes: TypeAlias = Literal["boxes", "masks"]

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


class Instances:
    """Every instance in the column, end to end. Reading a key notes its NaNs in `has_nan`."""

    def __init__(self, rows: Rows, column: str) -> None:
        self._rows, self._column = rows, column
        self._dicts = rows.arrow(column)
        self.has_nan: Array = arrays.to_numpy(self._dicts.is_null()) & (column != "pred")
        labels, self.counts = self._numbers("labels")
        if labels.dtype.kind == "f":
            self._note_nan(np.isnan(labels))
            labels = np.where(np.isnan(labels), 0, labels)
            whole = (labels == np.round(labels)) & (np.abs(labels) < 2**53)
            self._require(whole, "has a label that is not an integer.")
        self.labels: Array = labels.astype(np.int64)

    def has(self, key: str) -> bool:
        return not pa.types.is_null(field_of(self._dicts, key).type)

    def scores(self) -> Array:
        # Only their order matters, and neither hotcoco nor JSON takes an infinity.
        return np.asarray(np.nan_to_num(self._one_each("scores")))

    def crowd(self) -> Array:
        return np.asarray(self._one_each("iscrowd", np.zeros(len(self.labels))) != 0)

    def area(self, default: Array) -> Array:
        area = self._one_each("area", default)
        # An inverted box has a negative area of its own, and gets a note later.
        self._require(~(area < 0) | (default < 0), "has a negative area.")
        return area

    def boxes(self, box_format: str) -> Array:
        """The boxes as [N, 4]: x, y, width and height. The last two may be negative."""
        values, counts = self._numbers("boxes")
        self._require_counts("boxes", counts, 4 * self.counts, "numbers")
        if (lists := field_of(self._dicts, "boxes")).type.num_fields:
            inner = lists.flatten()
            if inner.type.num_fields and (arrays.lengths_of(inner) != 4).any():
                at = int(np.argmax(arrays.lengths_of(inner) != 4))
                self._refuse(owner_of(at, arrays.lengths_of(lists)), "needs boxes as [N, 4].")
        boxes = values.reshape(-1, 4).astype(np.float64)
        if not np.isfinite(boxes).all():
            self._note_nan(np.isnan(boxes).sum(axis=1) > 0)
            self._require(np.isinf(boxes).sum(axis=1) == 0, "has an infinite box coordinate.")
        return to_xywh(boxes, box_format)

    def masks(self) -> pa.Array:
        """The masks as COCO's compressed run lengths, in dicts of `size` and `counts`."""
        masks, counts = flatten(field_of(self._dicts, "masks"))
        if not self.has("masks"):
            masks, counts = masks[:0], np.zeros_like(counts)
        if len(masks) and not pa.types.is_string(field_of(masks, "counts").type):
            self._refuse(
                owner_of(0, counts), "needs masks as [N, H, W], [N, 1, H, W] or COCO RLE dicts."
            )
        self._require_counts("masks", counts, self.counts, "masks")
        self._note_nan(arrays.to_numpy(field_of(masks, "counts").is_null()))
        return masks

    def refuse(self, instance: int, problem: str) -> NoReturn:
        self._refuse(owner_of(instance, self.counts), problem)

    def _numbers(self, key: str) -> tuple[Array, Array]:
        """A key's numbers, and how many each image has. An image without the key has none."""
        field = field_of(self._dicts, key)
        if field.type.num_fields and not pa.types.is_struct(field.type):
            values, counts = flatten(field)
        else:
            values, counts = field.drop_null(), arrays.to_numpy(field.is_valid()).astype(np.int64)
        if not len(values):
            return np.zeros(0), counts
        if not (pa.types.is_primitive(values.type) or pa.types.is_null(values.type)):
            self._refuse(owner_of(0, counts), f"needs numbers under {key!r}.")
        return arrays.to_numpy(values), counts

    def _one_each(self, key: str, default: Array | None = None) -> Array:
        values, counts = self._numbers(key)
        given = (counts > 0) | (default is None)
        self._require_counts(key, counts, self.counts * given, "numbers")
        found = np.zeros(len(self.labels)) if default is None else default.astype(np.float64)
        found[np.repeat(given, self.counts)] = values
        self._note_nan(np.isnan(found))
        return found

    def _note_nan(self, is_nan: Array) -> None:
        if is_nan.any():
            self.has_nan |= sum_by_row(is_nan, self.counts) > 0

    def _require_counts(self, key: str, counts: Array, wanted: Array, unit: str) -> None:
        if (unequal := np.flatnonzero(counts != wanted)).size:
            row = int(unequal[0])
            self._refuse(
                row,
                f"has {counts[row]} {unit} under {key!r}, but its {self.counts[row]} labels need "
                f"{wanted[row]}. Filter every key of the dict in the same way.",
            )

    def _require(self, fine: Array, problem: str) -> None:
        if not fine.all():
            self.refuse(int(np.argmin(fine)), problem)

    def _refuse(self, row: int, problem: str) -> NoReturn:
        self._rows.refuse(row, self._column, problem)


def to_xywh(boxes: Array, box_format: str) -> Array:
    """Converts boxes in place, and returns them."""
    if box_format == "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    elif box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    return boxes


def as_logged(boxes: Array, box_format: str) -> Array:
    """Undoes `to_xywh`, in a copy."""
    corner, size = boxes[:, :2], boxes[:, 2:]
    if box_format == "xyxy":
        return np.hstack([corner, corner + size])
    return np.hstack([corner + size / 2 if box_format == "cxcywh" else corner, size])


def image_ids(rows: Rows, columns: list[str]) -> pa.Array:
    """What a COCO file calls each image: the dicts' `image_id`, or else the index."""
    for column in columns:
        field = field_of(rows.arrow(column), "image_id")
        if not pa.types.is_null(field.type):
            ids, counts = flatten(field)  # torchvision's datasets give a tensor of one
            if (counts == 1).all():
                counts = arrays.to_numpy(ids.is_valid())
            if (lacking := np.flatnonzero(counts != 1)).size:
                rows.refuse(int(lacking[0]), column, "needs one image_id, as other images have.")
            return ids
    return rows.index


def as_dicts(masks: pa.Array) -> list[dict[str, Any]]:
    """Turns masks into dicts of `size` and `counts`, much faster than `to_pylist`.

    A mask that held NaN has no runs.
    """
    if not len(masks):
        return []
    sizes = arrays.to_numpy(field_of(masks, "size").flatten()).reshape(-1, 2).tolist()
    counts = field_of(masks, "counts").to_pylist()
    return [{"size": size, "counts": one or ""} for size, one in zip(sizes, counts, strict=True)]


def check_inverted(
    boxes: Array, counts: Array, ids: list[object], column: str, box_format: str
) -> str | None:
    """Words the boxes of negative width or height. Raises `BadData` if most are so."""
    inverted = np.flatnonzero((boxes[:, 2] < 0) | (boxes[:, 3] < 0))
    if not inverted.size:
        return None
    problem = (
        f"id {ids[owner_of(inverted[0], counts)]!r}: column {column!r} has the box "
        f"{as_logged(boxes[inverted[:1]], box_format)[0].tolist()}, whose width or height is "
        f"negative under box_format={box_format}. That is so for {inverted.size:,} of "
        f"{len(boxes):,} boxes."
    )
    if 2 * inverted.size > len(boxes):
        raise BadData(
            f"{problem} Set that option to the format logged, one of {', '.join(BOX_FORMATS)}, as "
            "in coco(box_format=xywh)."
        )
    return f"At {problem} Such a box matches nothing, as in pycocotools."
