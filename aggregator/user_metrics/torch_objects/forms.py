"""Gives a batch the form that one of torchmetrics' own metrics takes, where they differ."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import torch

from aggregator.metrics.definition import Undefined
from aggregator.user_metrics.torch_objects.receivers import Receiver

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


def batches_for(receiver: Receiver, batch: dict[str, Any]) -> list[dict[str, Any]]:
    """Makes the arguments of each call of `update`. Raises `Undefined`."""
    package, name = receiver.origin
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


def keeps_python_values(receiver: Receiver, column: pa.Array) -> bool:
    """Tells whether the column's dicts are to hold lists and not tensors."""
    return receiver.origin.package == "text" and pa.types.is_struct(column.type)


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
