"""Reads a step's return value as columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from writer.capture.batch_values import Mean
from writer.errors import InputError
from writer.format.columns import TARGET, leaf_of

STEP_NAMES = {"val": "validation_step", "test": "test_step", "predict": "predict_step"}


def columns_of(output: Any, stage: str) -> dict[str, Any]:
    if isinstance(output, Mapping) and output:
        columns = {str(name): values for name, values in output.items()}
    elif stage != "predict" and _is_one_number(output):
        columns = {"loss": output}
    elif stage == "predict" and (isinstance(output, list) or getattr(output, "ndim", 0) > 0):
        columns = {"pred": output}
    else:
        is_nothing = output is None or isinstance(output, Mapping)
        found = "nothing" if is_nothing else f"a {type(output).__name__}"
        raise InputError(
            f"{STEP_NAMES[stage]} returned {found}, so WriterCallback cannot tell what to log. "
            "Return a dict of columns, such as {'logits': logits, 'target': y}."
        )
    if _is_one_number(columns.get("loss")):  # to Lightning too, it is the batch's mean
        columns["loss"] = Mean(columns["loss"])
    return columns


def has_target(columns: Mapping[Any, Any]) -> bool:
    return any(
        leaf_of(str(name)) == TARGET or (isinstance(inner, Mapping) and has_target(inner))
        for name, inner in columns.items()
    )


def _is_one_number(value: Any) -> bool:
    return isinstance(value, float) or getattr(value, "ndim", None) == 0
