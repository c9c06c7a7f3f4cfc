"""Reads an evaluation's result as the metrics that the Trainer returns."""

from __future__ import annotations

import warnings
from typing import Any

from writer.api import Writer
from writer.broadcast import from_rank_zero
from writer.errors import EvaluationFailed


def wait_for_metrics(
    trainer: Any, writer: Writer, prefix: str, timeout: float | None
) -> dict[str, float]:
    """The metrics under the Trainer's names. Every rank gets the same ones, or the same error."""
    from accelerate.utils import broadcast_object_list

    def read() -> dict[str, float]:
        if not trainer.accelerator.is_main_process:
            return {}
        return _read(writer, prefix, timeout, trainer.args.metric_for_best_model)

    return from_rank_zero(read, lambda outcome: broadcast_object_list([outcome])[0])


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
