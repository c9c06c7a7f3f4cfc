"""Turns logged columns back into the tensors, lists and dicts that a metric takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from aggregator.custom.torch_objects.receivers import Receiver
from aggregator.metrics.definition import Undefined
from writer.format import arrays
from writer.format.arrays import Array, regular_array, sum_by_row, unwrap
from writer.format.rows.run_lengths import decode_mask

# Given a string in place of a list of references, BLEU takes each letter for one.
_SEVERAL_REFERENCES = {
    "BLEUScore",
    "SacreBLEUScore",
    "CHRFScore",
    "ExtendedEditDistance",
    "ROUGEScore",
    "TranslationEditRate",
}
_ONE_REFERENCE = {
    "CharErrorRate",
    "EditDistance",
    "MatchErrorRate",
    "WordErrorRate",
    "WordInfoLost",
    "WordInfoPreserved",
}


def to_tensor(values: Array) -> torch.Tensor:
    """Copies an array, since a metric may keep or change what it is given."""
    lacks_operators = values.dtype.kind == "u" and values.itemsize > 1
    return torch.from_numpy(np.array(values, np.int64 if lacks_operators else values.dtype))


def to_batch(column: pa.Array) -> Any:
    """Makes one tensor of rows of one shape, and of anything else a list with an item a row."""
    if (array := regular_array(column)) is not None:
        return to_tensor(array)
    if pa.types.is_list(column.type):
        return [to_batch(row.values) if row.is_valid else None for row in column]
    if _holds_masks(column):
        masks = [decode_mask(**mask) for mask in column.to_pylist()]
        return torch.from_numpy(np.stack(masks) if masks else np.zeros((0, 0, 0), bool))
    if not pa.types.is_struct(column.type):
        return column.to_pylist()
    dicts: list[dict[str, Any]] = [{} for _ in range(len(column))]
    for key, field in zip(column.type.names, column.flatten(), strict=True):
        present = np.flatnonzero(arrays.to_numpy(field.is_valid()))  # keys may come and go
        for row, value in zip(present, to_batch(field.drop_null()), strict=True):
            dicts[row][key] = value
    return dicts


def runs_of_one_shape(columns: Iterable[pa.Array], rows: int) -> list[tuple[int, int]]:
    """Cuts the rows wherever a column of numbers changes shape. Returns starts and lengths."""
    changes = np.zeros(rows - 1, bool)
    for column in filter(_holds_numbers, columns):
        counts = np.ones(rows, np.int64)
        while pa.types.is_list(column.type):
            column, lengths = unwrap(column)
            counts = sum_by_row(lengths, counts)
            changes |= counts[1:] != counts[:-1]
    cuts = [0, *(np.flatnonzero(changes) + 1).tolist(), rows]
    return [(start, end - start) for start, end in pairwise(cuts)]


def count_values(column: pa.Array) -> Array:
    """Counts the numbers that each row becomes."""

    def count(values: pa.Array) -> Array:
        if _holds_masks(values):
            sizes, lengths = unwrap(arrays.field_of(values, "size"))
            if (lengths == 2).all():
                return np.asarray(arrays.to_numpy(sizes).reshape(-1, 2).prod(axis=1))
        return np.ones(len(values), bool)

    return _sum_over_rows(column, count)


def has_missing(column: pa.Array) -> Array:
    """Tells which rows are None, or hold NaN or None. A dict may lack a key, though."""

    def is_nan(values: pa.Array) -> Array:
        if _holds_masks(values):  # the writer stores no runs for a mask that held NaN
            return arrays.to_numpy(arrays.field_of(values, "counts").is_null())
        if pa.types.is_floating(values.type):
            return arrays.to_numpy(values.is_nan().fill_null(False))
        return np.zeros(len(values), bool)

    items, counts = arrays.flatten(column)
    found = _sum_over_rows(column, is_nan) > 0
    if items.null_count or column.null_count:
        found |= sum_by_row(arrays.to_numpy(items.is_null()), counts) > 0
        found |= arrays.to_numpy(column.is_null())
    return found


def _sum_over_rows(column: pa.Array, measure: Callable[[pa.Array], Array]) -> Array:
    items, counts = arrays.flatten(column)
    if pa.types.is_struct(items.type) and not _holds_masks(items):
        return sum_by_row(np.sum([_sum_over_rows(f, measure) for f in items.flatten()], 0), counts)
    return sum_by_row(measure(items), counts)


def _holds_numbers(column: pa.Array) -> bool:
    return bool(pa.types.is_primitive(arrays.flatten(column)[0].type))


def _holds_masks(column: pa.Array) -> bool:
    return bool(
        pa.types.is_struct(column.type)
        and column.type.names == ["size", "counts"]
        and pa.types.is_string(column.type.field("counts").type)
    )


def batches_for(receiver: Receiver, batch: dict[str, Any]) -> list[dict[str, Any]]:
    """Makes the arguments of each call of `update`. Raises `Undefined`."""
    package, name = receiver.kind
    if name in _SEVERAL_REFERENCES:
        return [{**batch, "target": list(map(_references, batch["target"]))}]
    if name in _ONE_REFERENCE:
        return [{**batch, "target": list(map(_only_reference, batch["target"]))}]
    if name == "SQuAD":
        return [_as_squad(batch["preds"], batch["target"])]
    if package == "segmentation":
        return [{key: _as_label_maps(receiver.innermost, maps) for key, maps in batch.items()}]
    if package and "real" in batch:
        return _real_and_generated(batch["imgs"], batch["real"])
    return [{key: _with_empty_detections(values) for key, values in batch.items()}]


def _references(target: Any) -> Any:
    return [target] if isinstance(target, str) else target


def _only_reference(target: Any) -> Any:
    if len(references := _references(target)) != 1:
        raise Undefined(f"It takes one reference a sample, but a `target` has {len(references)}.")
    return references[0]


def _as_squad(preds: list[Any], targets: list[Any]) -> dict[str, Any]:
    """Pairs answers by their row, since a draw or a resample repeats an id."""
    batch: dict[str, Any] = {"preds": [], "target": []}
    for row, (pred, target) in enumerate(zip(preds, targets, strict=True)):
        pred = pred if isinstance(pred, dict) else {"prediction_text": pred}
        target = target if isinstance(target, dict) else {"answers": {"text": _references(target)}}
        if "id" in pred and "id" in target and pred["id"] != target["id"]:
            raise Undefined(f"One row has `pred` for {pred['id']!r} and `target` for another id.")
        batch["preds"].append({**pred, "id": str(row)})
        batch["target"].append({**target, "id": str(row)})
    return batch


def _as_label_maps(metric: Any, maps: Any) -> Any:
    if not isinstance(maps, torch.Tensor) or maps.is_floating_point():
        return maps
    if metric.input_format != "one-hot":
        return maps.long()  # label maps are best logged as uint8, which `one_hot` refuses
    if maps.ndim < 3 or metric.num_classes not in (None, maps.shape[1]) or (maps > 1).any():
        raise Undefined(
            "It takes one-hot masks [B, C, ...], and these are not. For label maps, make it with "
            "input_format='index'."
        )
    return maps


def _real_and_generated(images: torch.Tensor, real: torch.Tensor) -> list[dict[str, Any]]:
    """Splits a batch, as `real` holds for a whole call. It has a flag a row, or the real images."""
    if real.ndim > 1:
        return [{"imgs": real, "real": True}, {"imgs": images, "real": False}]
    if ((real != 0) & (real != 1)).any():
        raise Undefined("Log the real images as `target`, or a column `real` of true and false.")
    return [{"imgs": images[real == flag], "real": bool(flag)} for flag in sorted({*real.tolist()})]


def _with_empty_detections(values: Any) -> Any:
    """Restores the shapes and types of an image with no objects, which Parquet does not keep."""
    for one in values if isinstance(values, list) else ():
        labels = one.get("labels") if isinstance(one, dict) else None
        if isinstance(labels, torch.Tensor) and not labels.numel():
            blank = {
                "labels": torch.zeros(0, dtype=torch.int64),
                "iscrowd": torch.zeros(0, dtype=torch.int64),
                "boxes": torch.zeros(0, 4),
                "masks": torch.zeros(0, 0, 0, dtype=torch.bool),
            }
            one |= {key: blank[key] for key in blank if key in one and not len(one[key])}
    return values
