"""Writes predictions as a submission to the nuScenes detection benchmark."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData, Context
from aggregator.metrics.nuscenes.boxes import Boxes, is_given, read_predictions
from aggregator.metrics.nuscenes.rules import ATTRIBUTES, CLASSES
from aggregator.metrics.rows import Rows
from writer.errors import InputError
from writer.format.columns import INDEX

_META = dict.fromkeys(("use_camera", "use_lidar", "use_radar", "use_map", "use_external"), False)
_SAMPLES_PER_CHUNK = 256


def write(table: pa.Table, stream: BinaryIO, context: Context) -> str | None:
    index = table[INDEX]
    if pa.types.is_struct(index.type) or len(index.unique()) < len(index):
        raise InputError("A nuScenes submission needs one row a sample, with its token as the id.")
    stream.write(f'{{"meta": {json.dumps(_META)}, "results": {{'.encode())
    try:
        for number, (token, boxes) in enumerate(_samples(table)):
            entry = f"{json.dumps(token)}: {json.dumps(boxes)}"
            stream.write(f"{',' if number else ''}\n{entry}".encode())
    except BadData as error:
        raise InputError(f"Cannot write a nuScenes submission: {error}") from None
    stream.write(b"\n}}\n")
    return 'Before submitting, set the inputs that the model uses to true under "meta", on line 1.'


def _samples(table: pa.Table) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for batch in table.to_batches(_SAMPLES_PER_CHUNK):
        rows = Rows({name: batch[name] for name in (INDEX, "pred")})
        boxes = read_predictions(rows)
        for row in (*boxes.rows_with_nan(), *np.flatnonzero(~is_given(batch["pred"]))):
            rows.refuse(int(row), "pred", "has NaN or missing values, which the devkit refuses.")
        tokens = list(map(str, rows.index.to_pylist()))
        by_row: list[list[dict[str, Any]]] = [[] for _ in tokens]
        for row, box in zip(boxes.row.tolist(), _as_dicts(boxes), strict=True):
            by_row[row].append({"sample_token": tokens[row], **box})
        yield from zip(tokens, by_row, strict=True)


def _as_dicts(boxes: Boxes) -> Iterator[dict[str, Any]]:
    fields = {
        "translation": boxes.translation.tolist(),
        "size": boxes.size.tolist(),
        "rotation": boxes.rotation.tolist(),
        "velocity": boxes.velocity.tolist(),
        "detection_name": [CLASSES[label] for label in boxes.label.tolist()],
        "detection_score": boxes.score.tolist(),
        "attribute_name": [ATTRIBUTES[attribute] for attribute in boxes.attribute.tolist()],
    }
    for has_no_points, *values in zip(boxes.has_no_points, *fields.values(), strict=True):
        box = dict(zip(fields, values, strict=True))
        # The devkit drops even a prediction that has no points.
        yield {**box, "num_pts": 0} if has_no_points else box
