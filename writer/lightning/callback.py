"""`WriterCallback`: one Writer for each dataloader of each evaluation."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from writer import arguments
from writer.api import Writer
from writer.capture.batch import Batch
from writer.capture.layout import extend_layout
from writer.errors import GatherlessError, InputError, SetupError
from writer.format.result import Result
from writer.frameworks.broadcast import from_rank_zero
from writer.frameworks.key import generation_of, key_of_model
from writer.frameworks.writers import LockstepWriter, Writers
from writer.identity.attempt_id import prefetch_job_token
from writer.lightning.base import Callback
from writer.lightning.loaders import LoaderProxy, dataset_size, may_stop_short
from writer.lightning.loops import LoopPatch, loop_of
from writer.lightning.monitors import check_filenames, log_results, warn_of_monitors
from writer.lightning.outputs import STEP_NAMES, columns_of, has_target
from writer.lightning.replicas import ddp_will_share_buffers, replicas_of
from writer.lightning.resuming import require_positions, require_resumable
from writer.loader.chosen import sampling_of
from writer.resume import sigterm
from writer.sidecar.check import check_metrics
from writer.sidecar.metrics import JobMetrics
from writer.storage.folder import PathLike


class WriterCallback(Callback):
    """Logs what `validation_step`, `test_step` or `predict_step` returns, at `global_step`.

    With `wait=True`, each evaluation ends by waiting up to `timeout` seconds for its results. They
    go in `results`, by name, and are logged as `val/accuracy` and so on, for `ModelCheckpoint` and
    `EarlyStopping` to monitor. `ResultTimeout` or `EvaluationFailed` is then raised on every rank.
    With `resume=`, `validate`, `test` and `predict` do only what earlier runs have left.
    Unless `model=False`, every rank evaluates with rank 0's buffers, and ranks whose parameters
    differ get no number. docs/lightning.md describes each argument.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        task: str | Mapping[str, str] | None = None,
        metrics: Any = None,
        aggregate: bool | Sequence[str] = False,
        sizes: Mapping[str, int | None] | None = None,
        model: bool = True,
        wait: bool = False,
        timeout: float = 600,
        resume: Any = None,
        reuse: Any = None,
        recheck: bool | Sequence[str] = True,
        commit_seconds: float = 30,
    ) -> None:
        self._writers = Writers(
            root,
            model=model,
            wait=wait,
            task=task,
            metrics=metrics,
            aggregate=aggregate,
            resume=resume,
            reuse=reuse,
            recheck=recheck,
            commit_seconds=commit_seconds,
        )
        if not isinstance(wait, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise InputError(
                f"wait= is True or False and timeout= is in seconds, but got {wait=}, {timeout=}."
            )
        self.results: dict[str, Result] = {}
        self._sizes, self._timeout = _checked_sizes(sizes), timeout
        self._resumes = False
        self._stage = ""
        self._patch: LoopPatch | None = None
        self._names: list[str] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, WriterCallback) for callback in trainer.callbacks) > 1:
            raise SetupError("This Trainer has several WriterCallbacks. One serves every stage.")
        prefetch_job_token()
        self._remove_patch()
        loop, self._stage = loop_of(trainer)
        writers, names = self._writers, self._writers.metrics.texts()
        # Flags may name files that only the node of rank 0 has.
        if self._stage != "predict" and (trainer.is_global_zero or not writers.flags):
            check_metrics(names, writers.flags, wait=writers.wait)
        if trainer.state.fn == "fit":
            check_filenames(trainer.callbacks)
            if trainer.is_global_zero:
                warn_of_monitors(trainer.callbacks, names, wait=writers.wait)
        self._resumes = writers.resumes and trainer.state.fn != "fit"
        self._patch = LoopPatch(
            loop,
            self._stage,
            on_error=partial(self._abort, trainer),
            around_steps=partial(self._around_steps, trainer),
            after_steps=partial(self._finish, trainer),
            resume=partial(self._open_resumed, trainer) if self._resumes else None,
        )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove_patch()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_patch()

    def _remove_patch(self) -> None:
        if self._patch is not None:
            self._patch.remove()
            self._patch = None

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._patch is not None
        names = self._patch.names()
        for name in self._sizes:
            if _stage_of(name) == self._stage and name not in names:
                raise InputError(f"sizes= has {name!r}, but the evaluations are named {names}.")
        self._names = names

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        name = self._names[dataloader_idx]
        columns = columns_of(outputs, self._stage)
        index = self._take_index(name, batch_idx, columns)
        if trainer.sanity_checking:  # write nothing, but find a mistake before an epoch is spent
            checked = Batch.check(index, columns)
            if checked.rows:
                extend_layout(None, checked, self._writers.task)
            return
        writer = self._writer_for(trainer, name, columns)
        if isinstance(writer, LockstepWriter) and batch_idx == 0:
            writer.declare(**self._scoring(columns))
        writer.log(index, **columns)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """With `wait`, logs the results. Lightning allows no `log` in `predict`.

        This hook runs for every callback before `on_validation_end`, where the monitors first look.
        """
        if self._writers.wait and not trainer.sanity_checking:
            held = self._patch and self._patch.partial
            with held.letting_through() if held else nullcontext():
                log_results(pl_module, self.results)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    @contextmanager
    def _around_steps(self, trainer: Any) -> Iterator[None]:
        replicas = replicas_of(
            trainer, compares=self._writers.compares and not trainer.sanity_checking
        )
        # Lightning's handler does not stop `predict`, and may wait for ever in a collective.
        with (
            replicas.sharing_buffers(restore=not ddp_will_share_buffers(trainer)),
            sigterm.beside_handler() if self._resumes else nullcontext(),
        ):
            yield

    def _finish(self, trainer: Any) -> None:
        """Commits the evaluations and, with `wait`, gives every rank their results."""
        if trainer.sanity_checking:
            self._names = []
        elif not self._writers.wait:
            self._commit(trainer)
        else:
            self.results = {}
            self.results = from_rank_zero(
                lambda: self._commit_and_read(trainer),
                trainer.strategy.broadcast,
                prefer_own_error=True,
            )

    def _take_index(self, name: str, batch_idx: int, columns: dict[str, Any]) -> Any:
        assert self._patch is not None
        proxy = self._patch.proxies[name]
        positions = proxy.indices.pop(batch_idx, None)
        fetches = self._patch.step_fetches_for_itself
        if self._resumes:
            require_positions(columns.pop("index", None), positions, fetches_for_itself=fetches)
        if "index" in columns:
            return columns.pop("index")
        reason = proxy.no_index_because
        if fetches:
            reason = "the step fetches its own batches from dataloader_iter"
        if reason:
            raise InputError(
                f"WriterCallback cannot number the samples of {name!r}, because {reason}. Have the "
                f"dataset give each sample an id, and return those from {STEP_NAMES[self._stage]}: "
                "{'index': batch['id'], ...}."
            )
        if isinstance(positions, InputError):
            raise positions
        return positions

    def _writer_for(self, trainer: Any, name: str, columns: Mapping[str, Any]) -> Writer:
        return self._writers.latest.get(name) or self._writers.open(
            name,
            replicas_of(trainer, compares=self._writers.compares),
            **self._options(trainer, name),
            **self._scoring(columns),
            rank=trainer.global_rank,
            world_size=trainer.world_size,
        )

    def _open_resumed(self, trainer: Any, proxies: Mapping[str, LoaderProxy]) -> None:
        """Opens each evaluation, and cuts its loader down to this rank's share of what is left."""
        require_resumable(trainer, self._stage, proxies)
        samplings = {name: sampling_of(proxy.whole) for name, proxy in proxies.items()}
        writers, replicas = self._writers, replicas_of(trainer, compares=self._writers.compares)
        key = key_of_model(replicas, trainer.ckpt_path, generation_of(replicas.module, {}))
        # A run that has nothing left gets no batch, but still has objects to hand over.
        scoring = {"task": None, "metrics": writers.metrics if writers.metrics.objects else None}
        for name, proxy in proxies.items():
            options = self._options(trainer, name) | scoring
            writer = writers.resume(name, replicas, key, proxy.whole, samplings[name], **options)
            proxy.load(writer.left)

    def _options(self, trainer: Any, name: str) -> dict[str, Any]:
        assert self._patch is not None
        loader, step = self._patch.proxies[name].whole, self._patch.loaded_step
        size = self._sizes.get(name, dataset_size(loader))
        meta = {"epoch": trainer.current_epoch}
        if trainer.ckpt_path and trainer.state.fn != "fit":
            meta["checkpoint"] = str(trainer.ckpt_path)
        limit_name = f"limit_{self._stage}_batches"
        if may_stop_short(loader, limit := getattr(trainer, limit_name)):
            size, meta[limit_name] = None, limit
        return {"size": size, "step": trainer.global_step if step is None else step, "meta": meta}

    def _scoring(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if self._stage == "predict" and not has_target(columns):
            return {"task": "none", "metrics": JobMetrics()}
        return {"task": self._writers.task, "metrics": self._writers.metrics}

    def _commit(self, trainer: Any) -> dict[str, Writer]:
        for name in self._names:
            self._writer_for(trainer, name, {}).close()  # a rank with no batches commits too
        writers, self._writers.latest, self._names = self._writers.latest, {}, []
        return writers

    def _abort(self, trainer: Any, error: BaseException) -> None:
        # Unopened Writers are opened too, so that every rank's count of attempts stays the same.
        names = list(self._writers.latest) if self._resumes else self._names
        for name in [] if trainer.sanity_checking else names:
            with suppress(GatherlessError):  # `error` is the one to report
                self._writer_for(trainer, name, {}).abort(error)
        self._writers.latest, self._names = {}, []

    def _commit_and_read(self, trainer: Any) -> dict[str, Result]:
        """Commits this rank, and on rank 0 waits for each evaluation's result."""
        results: dict[str, Result] = {}
        try:
            writers = self._commit(trainer)
            deadline = time.monotonic() + self._timeout
            for name, writer in writers.items() if trainer.is_global_zero else ():
                results[name] = writer.result(max(0, round(deadline - time.monotonic(), 1)))
        except Exception as error:
            self._abort(trainer, error)
            raise
        return results


def _stage_of(name: Any) -> str:
    return str(name).partition("_")[0]


def _checked_sizes(sizes: Any) -> dict[str, int | None]:
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping) or any(_stage_of(name) not in STEP_NAMES for name in sizes):
        raise InputError(
            "sizes= maps an evaluation's name to its number of samples, as in "
            f"{{'val': 5000, 'test_0': 900}}, but is {sizes!r}."
        )
    return {name: arguments.optional_integer("sizes", size, 0) for name, size in sizes.items()}
