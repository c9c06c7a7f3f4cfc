"""A COCO results file: one JSON object a detection, as pycocotools' `loadRes` reads it."""

from __future__ import annotations

from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from aggregator.metrics.coco.annotations import read_annotations
from aggregator.metrics.coco.instances import Instances, as_dicts, check_inverted, image_ids
from aggregator.metrics.definition import BadData, Context
from aggregator.metrics.rows import Rows
from writer.errors import InputError
from writer.format import arrays
from writer.format.arrays import ids_at
from writer.format.messages import some_of

_IMAGES_AT_A_TIME = 500


def write(table: pa.Table, stream: BinaryIO, context: Context) -> str | None:
    """Writes the detections to `stream`, and returns a remark on them for the user.

    `table` has `index` and `pred`. It may have `target`, for the sake of its `image_id`.
    """
    box_format = str(context.options.get("box_format", "xyxy"))
    keys: set[str] = set()
    written = 0
    try:
        ids, remarks = _image_ids(table, context)
        whole = _rows(table)
        if (found := Instances(whole, "pred")).has("boxes"):
            boxes, index = found.boxes(box_format), ids_at(whole.index, np.arange(len(whole)))
            remarks += filter(
                None, [check_inverted(boxes, found.counts, index, "pred", box_format)]
            )
        stream.write(b"[")
        for start in range(0, len(table), _IMAGES_AT_A_TIME):
            rows = _rows(table.slice(start, _IMAGES_AT_A_TIME))
            results = _results(rows, ids[start : start + len(rows)], box_format)
            if results:
                stream.write(b",\n" if written else b"")
                stream.write(b",\n".join(map(msgspec.json.encode, results)))
                keys, written = set(results[0]), written + len(results)
        stream.write(b"]\n")
    except BadData as error:
        raise InputError(f"Cannot write COCO results: {error}") from None
    if "bbox" in keys:
        remarks.append(f"Boxes were read as {box_format}.")
    if {"bbox", "segmentation"} <= keys:
        remarks.append(
            "pycocotools sizes a mask by its bbox if it has one, so drop that key to get the "
            "same AP of small, medium and large masks."
        )
    return " ".join([f"They hold {written:,} detections.", *remarks])


def _rows(table: pa.Table) -> Rows:
    return Rows({name: arrays.single(table[name]) for name in table.column_names})


def _image_ids(table: pa.Table, context: Context) -> tuple[list[Any], list[str]]:
    rows = _rows(table)
    images = image_ids(rows, [name for name in ("pred", "target") if name in table.column_names])
    if pa.types.is_struct(images.type):
        raise BadData("an image id cannot be a tuple. Log an image_id in each dict of pred.")
    ids = images.to_pylist()
    if context.ground_truth:
        file = read_annotations(context.ground_truth)
        file.require_images(ids)
        ids = file.own_ids(ids)
    return ids, ["Each image_id is the index."] if images is rows.index else []


def _results(rows: Rows, ids: list[Any], box_format: str) -> list[dict[str, Any]]:
    found = Instances(rows, "pred")
    columns: dict[str, list[Any]] = {
        "image_id": [one for one, n in zip(ids, found.counts, strict=True) for _ in range(n)],
        "category_id": found.labels.tolist(),
        "score": found.scores().tolist(),
    }
    if found.has("boxes"):
        columns["bbox"] = found.boxes(box_format).tolist()
    if found.has("masks"):
        columns["segmentation"] = as_dicts(found.masks())
    if found.has_nan.any():
        bad = some_of(ids_at(rows.index, np.flatnonzero(found.has_nan)))
        raise BadData(f"there are NaN or missing values at ids {bad}.")
    return [dict(zip(columns, one, strict=True)) for one in zip(*columns.values(), strict=True)]
