"""Runs the Trainer's own evaluation loop with a step that logs, and leaves it nothing to gather."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from writer.api import Writer
from writer.capture.batch_values import Mean
from writer.errors import InputError
from writer.format.job_metrics import TRAINER_COLUMNS
from writer.frameworks.broadcast import from_rank_zero
from writer.frameworks.key import generation_of, key_of_model
from writer.frameworks.replacing import Replaced
from writer.frameworks.writers import LockstepWriter, Writers
from writer.identity.attempt_id import prefetch_job_token
from writer.libraries.versions import warn_of_versions
from writer.loader.fields import named_fields
from writer.sidecar.metrics import JobMetrics
from writer.storage.folder import PathLike
from writer.transformers.alignment import Alignment
from writer.transformers.batches import TrainerLoader
from writer.transformers.columns import usual_columns
from writer.transformers.compute_metrics import as_job_metric, check_function, columns_for_function
from writer.transformers.metrics import as_trainer_metrics, check_before_training
from writer.transformers.models import TRAINER, best_loaded, replicas_of, step_of_model
from writer.transformers.prompts import generate_from_prompts

Columns = Callable[..., Mapping[str, Any]]


def attach_writer(
    trainer: Any,
    root: PathLike,
    *,
    columns: Columns | None = None,
    compute_metrics: bool = False,
    id_column: str = "id",
    model: bool = True,
    wait: bool = True,
    timeout: float | None = 600,
    **options: Any,
) -> Mapping[str, Writer]:
    """Makes `trainer.evaluate` and `trainer.predict` write shards under `root`.

    `columns(batch, outputs)` replaces the usual columns, and gets the ids too if it has a parameter
    `index`. With `compute_metrics`, the job's aggregator calls the Trainer's own function.
    `id_column` names a streaming dataset's ids. With `wait`, every rank gets the same metrics or
    the same error. `options` go to each `Writer`, where `aggregate` defaults to True. With
    `resume=`, an evaluation outside `train` does only what earlier runs have left. Unless
    `model=False`, every rank evaluates with rank 0's buffers, and ranks whose parameters differ
    get no number.

    Returns a mapping that fills with the latest Writer of each name, such as "eval" or "test".
    Raises `InputError` for a set-up that cannot work.
    """
    _check_setup(trainer, wait, options)
    writers = Writers(root, model=model, wait=wait, **{"aggregate": True, **options})
    check_function(trainer, compute_metrics, has_aggregator=writers.flags is not None)
    check_before_training(trainer, writers, computes_own=compute_metrics)
    prefetch_job_token()
    loop = _Loop(trainer, writers, _given_ids(columns), compute_metrics, id_column, timeout)
    trainer.evaluation_loop = loop
    if hasattr(trainer, "prediction_loop"):  # what `use_legacy_prediction_loop` calls in its place
        trainer.prediction_loop = loop
    for name in ("get_eval_dataloader", "get_test_dataloader"):
        setattr(trainer, name, partial(_loader_of_every_sample, trainer, name))
    return writers.latest


def _check_setup(trainer: Any, wait: bool, options: Mapping[str, Any]) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise InputError(
            f"attach_writer takes a transformers.Trainer object, but got {trainer!r}. Build the "
            "trainer first, then call attach_writer(trainer, root)."
        )
    warn_of_versions("torch", "transformers", "accelerate")
    TRAINER.check(trainer, "evaluation_loop", "prediction_step", "args.include_for_metrics")
    allowed = inspect.signature(Writer).parameters.keys() - {"root", "size", "name", "step"}
    if unknown := options.keys() - allowed:
        raise InputError(
            f"attach_writer does not take {', '.join(sorted(unknown))}. The Trainer gives the "
            f"size, name and step, and Writer's other options are {', '.join(sorted(allowed))}."
        )
    if not wait and (best := trainer.args.metric_for_best_model):
        raise InputError(
            f"metric_for_best_model={best!r} needs each result, but wait=False. Remove one of them."
        )


def _loader_of_every_sample(trainer: Any, getter: str, *args: Any, **kwargs: Any) -> Any:
    """Builds the Trainer's loader without `dataloader_drop_last`.

    The Trainer applies it to evaluation too, which would lose samples.
    """
    with Replaced(trainer.args, dataloader_drop_last=False):
        return getattr(type(trainer), getter)(trainer, *args, **kwargs)


@dataclass
class _Loop:
    """Replaces `Trainer.evaluation_loop`, to write one evaluation for each call."""

    trainer: Any
    writers: Writers
    columns: Columns | None
    computes_own: bool
    id_column: str
    timeout: float | None

    def __call__(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **extras: Any,
    ) -> Any:
        evaluation = _Evaluation(self, dataloader, metric_key_prefix)
        with evaluation.replicas.sharing_buffers():
            return evaluation.run(description, ignore_keys=ignore_keys, **extras)


class _Evaluation:
    """One call of the Trainer's loop, in which it replaces `prediction_step` to log each batch."""

    def __init__(self, loop: _Loop, loader: Any, name: str) -> None:
        self._loop, self._name, trainer = loop, name, loop.trainer
        self.replicas = replicas_of(trainer, compares=loop.writers.compares)
        self._batches, self._alignment = TrainerLoader(loader, loop.id_column), Alignment(trainer)
        self._predict = trainer.prediction_step
        self._writer: Writer | None = None
        self._has_logged = False
        # A subclass may put the function aside for one evaluation.
        self._computes_own = loop.computes_own and trainer.compute_metrics is not None
        self._include = list(trainer.args.include_for_metrics)
        self._named = loop.writers.metrics
        self._own = as_job_metric(trainer) if self._computes_own else JobMetrics()

    def run(self, description: str, **extras: Any) -> Any:
        trainer, writers = self._loop.trainer, self._loop.writers
        generates = getattr(trainer.args, "predict_with_generate", False)
        resumes = writers.resumes and not trainer.is_in_train
        samples_left = self._open_resumed(generates) if resumes else None
        methods: dict[str, Any] = {"prediction_step": self._step}
        if count := getattr(trainer, "_get_num_items_in_batch", None):
            methods["_get_num_items_in_batch"] = partial(self._alignment.count, count)
        generating = {}
        if generates:
            generating["generate"] = partial(generate_from_prompts, trainer, trainer.model.generate)
        try:
            with (
                Replaced(trainer, **methods),
                # Each of these settings would have the Trainer gather something at every batch.
                Replaced(trainer.args, average_tokens_across_devices=False, include_for_metrics=[]),
                Replaced(trainer.model, **generating),
            ):
                output = type(trainer).evaluation_loop(
                    trainer,
                    self._batches,
                    description,
                    # `evaluate` asks for the loss alone whenever there is no `compute_metrics`.
                    prediction_loss_only=trainer.args.prediction_loss_only,
                    metric_key_prefix=self._name,
                    **extras,
                )
        except BaseException as error:
            self._opened().abort(error)
            raise
        self._opened().close()
        if samples_left is not None:  # the Trainer divides it by this run's time
            output = output._replace(num_samples=samples_left)
        if writers.wait:
            output.metrics.update(from_rank_zero(self._read_metrics, self.replicas.broadcast))
        return output

    def _step(self, model: Any, batch: Any, *args: Any, **kwargs: Any) -> tuple[None, ...]:
        loop, index = self._loop, self._batches.index
        with self._alignment.watching(model, batch):
            # A custom `compute_loss` often pops the labels.
            loss, outputs, labels = self._predict(model, dict(batch), *args, **kwargs)
        loss = self._alignment.settle(batch, loss)
        if index is not None:
            task, columns = None, {}
            # A chosen and a rejected answer are two rows of one sample, which has only a loss.
            needs_none = self._computes_own or len(batch.get("input_ids", ())) == 2 * len(index)
            if loop.columns:
                columns = _checked(loop.columns(batch, outputs, index))
            elif outputs is not None and (loop.writers.metrics.entries or not needs_none):
                task, columns = usual_columns(loop.trainer, batch, outputs, self._alignment)
                _require_a_row_each(columns, len(index))
                task = task if "target" in columns else "none"
            if self._computes_own:
                gathered = columns_for_function(
                    loop.trainer, self._include, batch, (loss, outputs, labels), len(index)
                )
                columns = _joined(columns, gathered)
                if outputs is None or labels is None:  # the Trainer would not call its function
                    self._own = JobMetrics()
            if loss is not None:
                columns.setdefault("loss", Mean(loss, weight=self._alignment.weight(batch)))
            if isinstance(self._writer, LockstepWriter) and not self._has_logged:
                self._writer.declare(**self._scoring(task))
            self._opened(task).log(index, **columns)
            self._has_logged = True
        return None, None, None

    def _opened(self, task: str | None = None) -> Writer:
        """This evaluation's Writer. It is opened late, because the first batch tells the task."""
        self._writer = self._writer or self._loop.writers.open(
            self._name, self.replicas, **self._options(), **self._scoring(task)
        )
        return self._writer

    def _open_resumed(self, generates: bool) -> int:
        """Opens the Writer, and cuts the batches down to what is left. Returns how many samples."""
        trainer, (loader, sampling) = self._loop.trainer, self._batches.unprepared()
        # It holds the call's arguments, and those of the training arguments that they leave.
        passed = getattr(trainer, "_gen_kwargs", {})
        generation = generation_of(trainer.model, passed) if generates else None
        checkpoint = best_loaded(trainer) or getattr(trainer.model, "name_or_path", None)
        key = key_of_model(self.replicas, checkpoint, generation)
        options = {**self._options(), "metrics": self._metrics}
        self._writer = writer = self._loop.writers.resume(
            self._name, self.replicas, key, loader, sampling, **options
        )
        self._batches.load_only(writer.left)
        trainer.accelerator.wait_for_everyone()  # or rank 0 could take a late rank for gone
        return len(sampling.keys) - len(writer.done)

    def _options(self) -> dict[str, Any]:
        return {"size": self._batches.size, "step": step_of_model(self._loop.trainer)}

    @property
    def _metrics(self) -> JobMetrics:
        """What this evaluation computes. Its first batch may show that some cannot apply."""
        return self._named + self._own

    def _scoring(self, task: str | None) -> dict[str, Any]:
        if task == "none":  # there are no labels, so what was declared cannot apply
            self._named = JobMetrics()
            return {"task": task, "metrics": self._metrics}
        return {"task": self._loop.writers.options.get("task", task), "metrics": self._metrics}

    def _read_metrics(self) -> dict[str, Any]:
        if not self.replicas.is_rank_zero:
            return {}
        result = self._opened().result(self._loop.timeout)
        best = self._loop.trainer.args.metric_for_best_model
        return as_trainer_metrics(result, self._name, best, self._metrics)


def _require_a_row_each(columns: Mapping[str, Any], samples: int) -> None:
    if (rows := len(next(iter(columns.values())))) != samples:
        raise InputError(
            f"The model gave {rows} rows for {samples} samples, as it does with a collator that "
            "packs samples together, or with num_return_sequences above 1. Evaluate without "
            "those, or pass attach_writer a columns= function that gives one row a sample."
        )


def _given_ids(columns: Columns | None) -> Columns | None:
    """Wraps `columns` to take the ids, which it gets only if it has a parameter `index`."""
    if columns is None:
        return None
    with suppress(TypeError, ValueError):  # it may have no signature
        parameters = list(inspect.signature(columns).parameters)
        if "index" in parameters[2:]:
            return lambda batch, outputs, index: columns(batch, outputs, index=index)
    return lambda batch, outputs, index: columns(batch, outputs)


def _joined(columns: Mapping[str, Any], gathered: Mapping[str, Any]) -> dict[str, Any]:
    for name in (name for name in columns if name.partition("/")[0] in TRAINER_COLUMNS):
        raise InputError(f"With compute_metrics=True, the column {name!r} is taken. Rename it.")
    return {**columns, **gathered}


def _checked(columns: Any) -> dict[str, Any]:
    if (fields := named_fields(columns)) is None:
        raise InputError(
            "columns(batch, outputs) must return a dict, such as {'pred': ..., 'target': ...}, "
            f"but returned a {type(columns).__name__}."
        )
    return {name: values for name, values in fields.items() if values is not None}
