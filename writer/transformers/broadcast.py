"""Rank 0 reads the result and tells the others, so that no rank stops or saves alone."""

from __future__ import annotations

import warnings
from typing import Any

from writer.api import Writer
from writer.errors import EvaluationFailed, GatherlessError


def shared_metrics(trainer: Any, writer: Writer, prefix: str, timeout: float | None) -> Any:
    """The metrics under the Trainer's names. Whatever rank 0 raises, every rank raises."""
    from accelerate.utils import broadcast_object_list

    outcome: Any = None
    if trainer.accelerator.is_main_process:
        try:
            outcome = _read(writer, prefix, timeout, trainer.args.metric_for_best_model)
        except GatherlessError as error:
            outcome = error
        except Exception as error:  # it may not pickle, and the others must not be left waiting
            outcome = EvaluationFailed(f"Rank 0 could not read the result: {error!r}")
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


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
