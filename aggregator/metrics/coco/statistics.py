"""What is kept of each image: its checked detections and, without a COCO file, its objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.coco.instances import Instances, Shapes, as_dicts, image_ids
from aggregator.metrics.coco.matching import Objects, own_area
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import NO_ANSWER
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays, column_types
from writer.format.arrays import Array

_MASK = pa.struct([("size", pa.list_(pa.int64())), ("counts", pa.string())])


def sides(context: Context) -> list[str]:
    """The columns to score. A COCO file comes before logged targets."""
    return (
        ["pred", "target"] if "target" in context.columns and not context.ground_truth else ["pred"]
    )


def lacking(context: Context, shapes: Shapes) -> list[str]:
    """The columns to score in which no dict has this key."""
    keys = {side: column_types.fields_of(context.columns[side]) for side in sides(context)}
    return [side for side in keys if keys[side].get(shapes, "null") == "null"]


def of_boxes(rows: Rows, context: Context) -> Statistics:
    return _statistics(rows, context, "boxes")


def of_masks(rows: Rows, context: Context) -> Statistics:
    return _statistics(rows, context, "masks")


def _statistics(rows: Rows, context: Context, shapes: Shapes) -> Statistics:
    if "target" not in context.columns and not context.ground_truth:
        raise Undefined("It needs a column target, or a COCO file as the config's ground_truth.")
    if without := lacking(context, shapes):
        raise Undefined(f"It needs {shapes!r} in the dicts of {' and '.join(without)}.")
    statistics: dict[str, Any] = {HAS_NAN: np.zeros(len(rows), bool)}
    statistics[NO_ANSWER] = arrays.to_numpy(rows.arrow("pred").is_null())
    for side in sides(context):
        instances = Instances(rows, side)
        if shapes == "boxes":
            boxes = instances.boxes(context.options["box_format"])
            kept, area = arrays.from_numpy(boxes), own_area(boxes, None)
        else:
            kept = arrays.conform(instances.masks(), _MASK)
            area = _mask_area(instances, as_dicts(kept))
        numbers = {"labels": instances.labels}
        if side == "pred":
            numbers.update(area=area, scores=instances.scores())
        else:
            numbers.update(area=instances.area(area), crowd=instances.crowd())
        fields = {shapes: kept, **{key: arrays.from_numpy(one) for key, one in numbers.items()}}
        structs = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        statistics[side] = arrays.lists_of(structs, instances.counts)
        statistics[HAS_NAN] |= instances.has_nan
    if context.ground_truth:
        statistics["image"] = image_ids(
            rows, [n for n in ("pred", "target") if n in context.columns]
        )
    return statistics


def _mask_area(instances: Instances, masks: list[Any]) -> Array:
    try:
        return own_area(None, masks)
    except (ValueError, OverflowError):
        for at, mask in enumerate(masks):
            try:
                own_area(None, [mask])
            except (ValueError, OverflowError) as error:
                instances.refuse(at, f"has a mask that is not valid COCO RLE: {error}.")
        raise


def objects_in(samples: Samples | Statistics, side: str) -> Objects:
    lists = samples[side]
    structs = lists.flatten()
    fields = dict(zip(structs.type.names, structs.flatten(), strict=True))
    boxes, masks = fields.pop("boxes", None), fields.pop("masks", None)
    return Objects(
        counts=arrays.lengths_of(lists),
        boxes=None if boxes is None else arrays.to_numpy(boxes.flatten()).reshape(-1, 4),
        masks=None if masks is None else as_dicts(masks),
        **{key: arrays.to_numpy(values) for key, values in fields.items()},
    )
