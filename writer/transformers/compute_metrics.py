"""Logs what the Trainer would gather for its `compute_metrics`, and reads its values back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from writer.errors import EvaluationFailed, InputError
from writer.format.job_metrics import TRAINER_METRIC, TrainerFunction
from writer.format.result import Result
from writer.libraries.private import Need
from writer.sidecar.metrics import JobMetrics

_INPUTS = Need("transformers", "attach_writer", "take 'inputs' out of include_for_metrics")


def check_function(trainer: Any, is_asked: Any, *, has_aggregator: bool) -> None:
    """Raises `InputError` if the function cannot be called, and warns if it will not be."""
    if not isinstance(is_asked, bool):
        raise InputError(
            f"compute_metrics= is True or False, but is {is_asked!r}. Give the function to the "
            "Trainer, and pass compute_metrics=True."
        )
    if not is_asked:
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if getattr(trainer, name) is not None:
                warnings.warn(
                    f"The Trainer's {name} will not be called. Pass compute_metrics=True to "
                    "attach_writer, or remove it.",
                    stacklevel=3,
                )
    elif trainer.compute_metrics is None:
        raise InputError("compute_metrics=True, but the Trainer has no compute_metrics.")
    elif not has_aggregator:
        raise InputError(
            "compute_metrics=True hands the function to the job's own aggregator, so it cannot go "
            "with aggregate=False. For a separate one, write it as a function of a DataFrame, and "
            "name it: `aggregator watch ROOT --metrics module:name`."
        )
    else:
        as_job_metric(trainer)


def as_job_metric(trainer: Any) -> JobMetrics:
    """Pickles the Trainer's function as it is now. Raises `InputError`."""
    from transformers import EvalPrediction

    if trainer.args.batch_eval_metrics or not trainer.args.eval_do_concat_batches:
        raise InputError(
            "compute_metrics=True cannot go with batch_eval_metrics=True or "
            "eval_do_concat_batches=False, because samples are stored without their batches. Have "
            "the function take all the samples at once, and shrink the logits in "
            "preprocess_logits_for_metrics."
        )
    function = TrainerFunction(trainer.compute_metrics, EvalPrediction)
    return JobMetrics.of_object(TRAINER_METRIC, function)


def columns_for_function(
    trainer: Any,
    include: Sequence[str],
    batch: Mapping[str, Any],
    step: tuple[Any, Any, Any],
    rows: int,
) -> dict[str, Any]:
    """One batch's part of the `EvalPrediction`. `step` is what `prediction_step` returned."""
    loss, outputs, labels = step
    if outputs is not None and trainer.preprocess_logits_for_metrics is not None:
        outputs = trainer.preprocess_logits_for_metrics(outputs, labels)
    fields = {"predictions": outputs, "label_ids": labels}
    if "inputs" in include:
        main_input = getattr(trainer.model, "main_input_name", "input_ids")
        fields["inputs"] = _INPUTS.get(trainer, "_prepare_input")(batch[main_input])
    if "loss" in include and loss is not None:
        fields["losses"] = loss.repeat(rows)
    given = (name for name, value in fields.items() if value is not None)
    return dict(column for name in given for column in _tensors_in(name, fields[name], rows))


def _tensors_in(name: str, value: Any, rows: int) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, tuple | list | Mapping) and len(value)
    if is_nested and isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        for at, part in enumerate(value):
            yield from _tensors_in(f"{name}/{kind}:{at}", part, rows)
    elif is_nested and all(isinstance(key, str) and "/" not in key for key in value):
        for key, part in value.items():
            yield from _tensors_in(f"{name}/dict:{key}", part, rows)
    elif tuple(getattr(value, "shape", ()))[:1] == (rows,):
        yield name, value
    else:
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"compute_metrics=True needs tensors with a row for each of the batch's {rows} "
            f"samples, but {name} is a {type(value).__name__}{shape}. Return only such tensors "
            "from preprocess_logits_for_metrics."
        )


def returned_values(result: Result) -> dict[str, Any]:
    """What the function returned, if it was called. Raises `EvaluationFailed` if it failed."""
    if TRAINER_METRIC in result.metrics:
        raise EvaluationFailed(
            f"compute_metrics failed on {result.path}. {result.notes.get(TRAINER_METRIC)}"
        )
    table = result.tables.get(TRAINER_METRIC, {"key": [], "json": []})
    return dict(zip(table["key"], map(json.loads, table["json"]), strict=True))
