"""Reads a step's return value as columns."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from writer.capture.batch_values import Mean
from writer.errors import InputError
from writer.format.columns import TARGET, leaf_of
from writer.loader.fields import named_fields

STEP_NAMES = {"val": "validation_step", "test": "test_step", "predict": "predict_step"}


def columns_of(output: Any, stage: str) -> dict[str, Any]:
    fields = named_fields(output)
    if fields and any(values is not None for values in fields.values()):
        columns = {str(name): values for name, values in fields.items() if values is not None}
        if hasattr(output, "to_tuple"):
            columns = _from_model_output(columns, stage)
    elif stage != "predict" and _is_one_number(output):
        columns = {"loss": output}
    elif stage == "predict" and (isinstance(output, list) or getattr(output, "ndim", 0) > 0):
        columns = {"pred": output}
    else:
        is_nothing = output is None or fields is not None
        found = "nothing" if is_nothing else f"a {type(output).__name__}"
        raise InputError(
            f"{STEP_NAMES[stage]} returned {found}, so WriterCallback cannot tell what to log. "
            "Return a dict of columns, such as {'logits': logits, 'target': y}."
        )
    if _is_one_number(columns.get("loss")):  # to Lightning too, it is the batch's mean
        columns["loss"] = Mean(columns["loss"])
    return columns


def _from_model_output(columns: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """Reads a Transformers `ModelOutput`, whose caches and tuples of layers are not by sample."""
    if stage != "predict" and not has_target(columns):
        warnings.warn(
            f"{STEP_NAMES[stage]} returned a model's output, which has no target, so only its loss "
            "is scored. Return {'logits': output.logits, 'target': labels, 'loss': output.loss}.",
            stacklevel=1,
        )
    return {name: values for name, values in columns.items() if hasattr(values, "shape")}


def has_target(columns: Mapping[Any, Any]) -> bool:
    return any(
        leaf_of(str(name)) == TARGET or (isinstance(inner, Mapping) and has_target(inner))
        for name, inner in columns.items()
    )


def _is_one_number(value: Any) -> bool:
    return isinstance(value, float) or getattr(value, "ndim", None) == 0
