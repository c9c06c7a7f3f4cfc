"""Reads an evaluation's result as the metrics that the Trainer returns, and checks their names."""

from __future__ import annotations

from typing import Any

from writer.errors import EvaluationFailed, InputError
from writer.format.job_metrics import TRAINER_METRIC, given_name
from writer.format.result import Result
from writer.frameworks.writers import Writers, warn_of_nulls
from writer.sidecar.check import check_metrics, why_never_reported
from writer.sidecar.metrics import JobMetrics
from writer.transformers.compute_metrics import returned_values

_TRAINERS_OWN = ("loss", "runtime", "per_second", "_time")


def check_before_training(trainer: Any, writers: Writers, *, computes_own: bool) -> None:
    """Raises `InputError` if `metrics`, `aggregate` or `metric_for_best_model` cannot work."""
    metrics, flags = writers.metrics.texts(), writers.flags
    if flags and not trainer.accelerator.is_main_process:  # its node may lack the files named
        return
    if flags is None and trainer.train_dataset is None:  # the first result says it as early
        return
    check_metrics(metrics, flags, wait=writers.wait)
    best = trainer.args.metric_for_best_model
    if flags is None or computes_own or not best or best.endswith(_TRAINERS_OWN):
        return
    parts = [trainer, *trainer.callback_handler.callbacks]
    if not all(type(part).__module__.startswith("transformers.") for part in parts):
        return  # the user's own code may add it
    reason = why_never_reported(best.removeprefix("eval_"), metrics, flags)
    if reason and best not in map(given_name, metrics):
        raise InputError(f"metric_for_best_model={best!r} {reason}")


def as_trainer_metrics(
    result: Result, prefix: str, best: str | None, asked: JobMetrics
) -> dict[str, Any]:
    """The metrics under the Trainer's names. Raises `EvaluationFailed` if `best` has no value."""

    def as_trainer_would(name: str) -> str:
        return name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"

    given = {*map(given_name, asked.texts())}
    values, metrics, notes = result.metrics, {}, {}
    if TRAINER_METRIC in given:
        values = {k: v for k, v in values.items() if k.partition("/")[0] != TRAINER_METRIC}
    for name, value in values.items():
        if name == "mean:loss" and "loss" in given:
            continue
        key = f"{prefix}_{'loss' if name == 'mean:loss' else name}"
        key = as_trainer_would(name) if name in given else key
        note = result.notes.get(name)
        if value is None and key in (best, f"eval_{best}"):
            raise EvaluationFailed(f"{key} is metric_for_best_model, but has no value. {note}")
        if value is None:
            notes[key] = str(note)
        else:
            metrics[key] = value
    warn_of_nulls(notes)
    for name, value in returned_values(result).items() if TRAINER_METRIC in given else ():
        if name != f"{prefix}_loss" or name not in metrics:  # the Trainer replaces that one
            metrics[as_trainer_would(name)] = value
    return metrics
