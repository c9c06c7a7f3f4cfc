"""Runs the Trainer's own evaluation loop with a step that logs, and leaves it nothing to gather."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from writer import arguments
from writer.api import FrameworkWriter, Writer
from writer.capture.batch_values import Mean
from writer.errors import InputError
from writer.format.job_metrics import TRAINER_COLUMNS
from writer.format.storage import PathLike
from writer.format.tasks import check_declared
from writer.frameworks.broadcast import Replicas, check_model_flag
from writer.frameworks.key import check_options, generation_of, key_of_model
from writer.frameworks.lockstep_writer import LockstepWriter
from writer.launch.attempt_id import prefetch_job_token
from writer.libraries.private import Need
from writer.libraries.versions import warn_of_versions
from writer.loader.fields import named_fields
from writer.sidecar.metrics import JobMetrics
from writer.transformers.alignment import Alignment
from writer.transformers.batches import Batches
from writer.transformers.columns import usual_columns
from writer.transformers.compute_metrics import as_job_metric, check_function, columns_for_function
from writer.transformers.metrics import broadcast, check_before_training, wait_for_metrics
from writer.transformers.prompts import generate_from_prompts

Columns = Callable[..., Mapping[str, Any]]

_OWN_LOOP = "open a Writer in a loop of your own"
_TRAINER = Need("transformers", "attach_writer", _OWN_LOOP)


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
    options = {"aggregate": True, **options}
    check_model_flag(model)
    _check_setup(trainer, wait, options)
    has_aggregator = arguments.sidecar_flags(options["aggregate"]) is not None
    options["metrics"] = JobMetrics.of(options.get("metrics"), has_aggregator=has_aggregator)
    check_function(trainer, compute_metrics, has_aggregator=has_aggregator)
    check_before_training(trainer, options, wait=wait, computes_own=compute_metrics)
    prefetch_job_token()
    columns = _given_ids(columns)
    loop = _Loop(trainer, root, columns, compute_metrics, id_column, model, wait, timeout, options)
    trainer.evaluation_loop = loop
    if hasattr(trainer, "prediction_loop"):  # what `use_legacy_prediction_loop` calls in its place
        trainer.prediction_loop = loop
    for name in ("get_eval_dataloader", "get_test_dataloader"):
        setattr(trainer, name, partial(_loader_of_every_sample, trainer, name))
    return loop.writers


def _check_setup(trainer: Any, wait: bool, options: Mapping[str, Any]) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise InputError(
            f"attach_writer takes a transformers.Trainer object, but got {trainer!r}. Build the "
            "trainer first, then call attach_writer(trainer, root)."
        )
    _check_libraries(trainer)
    allowed = inspect.signature(Writer).parameters.keys() - {"root", "size", "name", "step"}
    if unknown := options.keys() - allowed:
        raise InputError(
            f"attach_writer does not take {', '.join(sorted(unknown))}. The Trainer gives the "
            f"size, name and step, and Writer's other options are {', '.join(sorted(allowed))}."
        )
    check_declared(options.get("task"))
    arguments.json_copy(options.get("meta"))
    check_options(
        recheck=options.get("recheck", True),
        commit_seconds=options.get("commit_seconds", 0),
        **{name: options.get(name) for name in ("resume", "reuse", "attempt", "ranks")},
    )
    if not wait and (best := trainer.args.metric_for_best_model):
        raise InputError(
            f"metric_for_best_model={best!r} needs each result, but wait=False. Remove one of them."
        )


def _check_libraries(trainer: Any) -> None:
    warn_of_versions("torch", "transformers", "accelerate")
    _TRAINER.check(trainer, "evaluation_loop", "prediction_step", "args.include_for_metrics")


def _loader_of_every_sample(trainer: Any, getter: str, *args: Any, **kwargs: Any) -> Any:
    """Builds the Trainer's loader without `dataloader_drop_last`.

    The Trainer applies it to evaluation too, which would lose samples.
    """
    with _replaced(trainer.args, dataloader_drop_last=False):
        return getattr(type(trainer), getter)(trainer, *args, **kwargs)


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    state = vars(owner)
    before = {name: state[name] for name in values if name in state}
    state.update(values)
    try:
        yield
    finally:
        for name in values:
            del state[name]
        state.update(before)


@dataclass
class _Loop:
    """Replaces `Trainer.evaluation_loop`, to write one evaluation for each call."""

    trainer: Any
    root: PathLike
    columns: Columns | None
    computes_own: bool
    id_column: str
    compares: bool
    wait: bool
    timeout: float | None
    options: Mapping[str, Any]
    writers: dict[str, Writer] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        put_back = self.replicas().share_buffers()
        try:
            return self._evaluate(*args, **kwargs)
        finally:
            put_back()  # so that training goes on as it would have

    def replicas(self) -> Replicas:
        trainer, accelerator = self.trainer, self.trainer.accelerator
        layout = getattr(accelerator, "parallelism_config", None)
        is_split = (
            accelerator.distributed_type in ("XLA", "MEGATRON_LM")
            or max(_TRAINER.get(trainer, "get_tp_size")(), getattr(layout, "tp_size", 1)) > 1
        )
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        return Replicas.of(
            trainer.model,
            accelerator.num_processes,
            is_data_parallel=self.compares and not is_split,
            is_sharded=trainer.is_fsdp_enabled or getattr(deepspeed, "zero_stage", 0) == 3,
        )

    def _evaluate(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **extras: Any,
    ) -> Any:
        trainer, name = self.trainer, metric_key_prefix
        step = _Step(self, Batches(dataloader, self.id_column), name)
        resumes = self.options.get("resume") is not None and not trainer.is_in_train
        samples_left = step.open_resumed() if resumes else None
        # Each of these settings would have the Trainer gather something at every batch.
        local = {"average_tokens_across_devices": False, "include_for_metrics": []}
        methods: dict[str, Any] = {"prediction_step": step}
        if count := getattr(trainer, "_get_num_items_in_batch", None):
            methods["_get_num_items_in_batch"] = partial(step.alignment.count, count)
        generating = {}
        if getattr(trainer.args, "predict_with_generate", False):
            generating["generate"] = partial(generate_from_prompts, trainer, trainer.model.generate)
        try:
            with (
                _replaced(trainer, **methods),
                _replaced(trainer.args, **local),
                _replaced(trainer.model, **generating),
            ):
                output = type(trainer).evaluation_loop(
                    trainer,
                    step.batches,
                    description,
                    # `evaluate` asks for the loss alone whenever there is no `compute_metrics`.
                    prediction_loss_only=trainer.args.prediction_loss_only,
                    ignore_keys=ignore_keys,
                    metric_key_prefix=name,
                    **extras,
                )
        except BaseException as error:
            step.writer().abort(error)
            raise
        step.writer().close()
        if samples_left is not None:  # the Trainer divides it by this run's time
            output = output._replace(num_samples=samples_left)
        if self.wait:
            output.metrics.update(
                wait_for_metrics(trainer, step.writer(), name, self.timeout, step.metrics)
            )
        return output


class _Step:
    """Replaces `Trainer.prediction_step` during one evaluation, to log each batch."""

    def __init__(self, loop: _Loop, batches: Batches, name: str) -> None:
        self.batches, self._loop, self._name = batches, loop, name
        self._predict = loop.trainer.prediction_step
        self._writer: Writer | None = None
        self._has_logged = False
        trainer = loop.trainer
        self.alignment = Alignment(trainer)
        # A subclass may put the function aside for one evaluation.
        self._computes_own = loop.computes_own and trainer.compute_metrics is not None
        self._include = list(trainer.args.include_for_metrics)
        self._named: JobMetrics = loop.options["metrics"]
        self._own = as_job_metric(trainer) if self._computes_own else JobMetrics()

    @property
    def metrics(self) -> JobMetrics:
        """What this evaluation computes. Its first batch may show that some cannot apply."""
        return self._named + self._own

    def __call__(self, model: Any, batch: Any, *args: Any, **kwargs: Any) -> tuple[None, ...]:
        loop, index = self._loop, self.batches.index
        with self.alignment.watching(model, batch):
            # A custom `compute_loss` often pops the labels.
            loss, outputs, labels = self._predict(model, dict(batch), *args, **kwargs)
        loss = self.alignment.settle(batch, loss)
        if index is not None:
            task, columns = None, {}
            # A chosen and a rejected answer are two rows of one sample, which has only a loss.
            needs_none = self._computes_own or len(batch.get("input_ids", ())) == 2 * len(index)
            if loop.columns:
                columns = _checked(loop.columns(batch, outputs, index))
            elif outputs is not None and (loop.options["metrics"].entries or not needs_none):
                task, columns = usual_columns(loop.trainer, batch, outputs, self.alignment)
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
                columns.setdefault("loss", Mean(loss, weight=self.alignment.weight(batch)))
            if isinstance(self._writer, LockstepWriter) and not self._has_logged:
                self._writer.declare(**self._scoring(task))
            self.writer(task).log(index, **columns)
            self._has_logged = True
        return None, None, None

    def writer(self, task: str | None = None) -> Writer:
        """This evaluation's Writer. It is opened late, because the first batch tells the task."""
        if self._writer is None:
            options = self._options(resume=None, reuse=None, **self._scoring(task))
            self._writer = FrameworkWriter(self._loop.root, **options)
            self._loop.writers[self._name] = self._writer
        return self._writer

    def open_resumed(self) -> int:
        """Opens the Writer, and cuts the batches down to what is left. Returns how many samples."""
        loop, trainer = self._loop, self._loop.trainer
        loader, sampling = self.batches.unprepared()
        is_first = trainer.accelerator.is_main_process
        replicas, generation = loop.replicas(), None
        if getattr(trainer.args, "predict_with_generate", False):
            # It holds the call's arguments, and those of the training arguments that they leave.
            generation = generation_of(trainer.model, getattr(trainer, "_gen_kwargs", {}))
        checkpoint = _best_loaded(trainer) or getattr(trainer.model, "name_or_path", None)
        key = key_of_model(replicas, checkpoint, generation, broadcast)
        # Unless rank 0 waits, only the last rank to finish can start the aggregator.
        aggregate = (is_first or not loop.wait) and loop.options["aggregate"]
        options = self._options(aggregate=aggregate, metrics=self.metrics)
        writer = LockstepWriter(loop.root, loader, sampling, replicas, key, **options)
        self._writer = loop.writers[self._name] = writer
        self.batches.load_only(writer.left)
        trainer.accelerator.wait_for_everyone()  # or rank 0 could take a late rank for gone
        return len(sampling.keys) - len(writer.done)

    def _options(self, **changes: Any) -> dict[str, Any]:
        step = _step_of_model(self._loop.trainer)
        fixed = {"size": self.batches.size, "name": self._name, "step": step}
        return {**fixed, "model": self._loop.replicas().compared, **self._loop.options, **changes}

    def _scoring(self, task: str | None) -> dict[str, Any]:
        if task == "none":  # there are no labels, so what was declared cannot apply
            self._named = JobMetrics()
            return {"task": task, "metrics": self.metrics}
        return {"task": self._loop.options.get("task", task), "metrics": self.metrics}


def _best_loaded(trainer: Any) -> str | None:
    """The checkpoint that `load_best_model_at_end` has gone back to, if any."""
    went_back = trainer.args.load_best_model_at_end and not trainer.is_in_train
    return trainer.state.best_model_checkpoint if went_back else None


def _step_of_model(trainer: Any) -> int:
    """The training step that the model's weights come from.

    After `load_best_model_at_end`, the weights are older than `global_step` says.
    """
    best = re.search(r"-(\d+)$", str(_best_loaded(trainer)))
    return int(best[1] if best else trainer.state.global_step)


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
