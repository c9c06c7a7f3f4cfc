"""Reads an evaluation's result as the metrics that the Trainer returns, and checks their names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from writer import arguments
from writer.api import Writer
from writer.broadcast import from_rank_zero
from writer.early_check import check_metrics, why_never_reported
from writer.errors import EvaluationFailed, InputError

_TRAINERS_OWN = ("loss", "runtime", "per_second", "_time")


def check_before_training(trainer: Any, options: Mapping[str, Any], *, wait: bool) -> None:
    """Raises `InputError` if `metrics`, `aggregate` or `metric_for_best_model` cannot work."""
    metrics = arguments.metric_names(options.get("metrics"))
    flags = arguments.sidecar_flags(options["aggregate"])
    if flags and not trainer.accelerator.is_main_process:  # its node may lack the files named
        return
    if flags is None and trainer.train_dataset is None:  # the first result says it as early
        return
    check_metrics(metrics, flags, wait=wait)
    best = trainer.args.metric_for_best_model
    if flags is None or not best or best.endswith(_TRAINERS_OWN):
        return
    if reason := why_never_reported(best.removeprefix("eval_"), metrics, flags):
        message = f"metric_for_best_model={best!r} {reason}"
        parts = [trainer, *trainer.callback_handler.callbacks]
        if all(type(part).__module__.startswith("transformers.") for part in parts):
            raise InputError(message)
        warnings.warn(f"{message} Ignore this if your own code adds it.", stacklevel=3)


def wait_for_metrics(
    trainer: Any, writer: Writer, prefix: str, timeout: float | None
) -> dict[str, float]:
    """The metrics under the Trainer's names. Every rank gets the same ones, or the same error."""

    def read() -> dict[str, float]:
        if not trainer.accelerator.is_main_process:
            return {}
        return _read(writer, prefix, timeout, trainer.args.metric_for_best_model)

    return from_rank_zero(read, broadcast)


def broadcast(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([value])[0]


def _read(writer: Writer, prefix: str, timeout: float | None, best: str | None) -> dict[str, float]:
    result = writer.result(timeout)
    metrics = {}
    for name, value in result.metrics.items():
        key = f"{prefix}_{'loss' if name == 'mean:loss' else name}"
        note = result.notes.get(name)
        if value is None and key in (best, f"eval_{best}"):
            raise EvaluationFailed(f"{key} is metric_for_best_model, but has no value. {note}")
        if value is None or (note and name == "mean:loss"):
            warnings.warn(f"{key}: {note}", stacklevel=1)
        if value is not None:
            metrics[key] = value
    return metrics
