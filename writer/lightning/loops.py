"""Learns each batch's index from Lightning's loops. Their private parts are used here.

A loop builds its iterator in `reset()`, after injecting its sampler and before any hook. So
`reset()` is wrapped, and iterates over proxies. The loaders that the user can reach stay as they
were, and nothing is iterated twice, which would restart workers and draw from the global RNG.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from writer.errors import SetupError
from writer.frameworks.replacing import Replaced
from writer.libraries.private import Need
from writer.libraries.versions import warn_of_versions
from writer.lightning.loaders import LoaderProxy
from writer.lightning.outputs import STEP_NAMES
from writer.lightning.resuming import PartialOutputs

_WRAPPED = ("run", "reset", "on_run_start", "on_run_end")


class LoopPatch:
    """Wraps a loop's methods, to learn of its errors, its two ends and each batch's index.

    `proxies` maps each evaluation's name to its loader, in the order of `dataloader_idx`.
    `resume` is given them before the first batch is loaded, to cut each down to what is left.

    `around_steps` is entered after every hook that starts the loop. In it `resume` is called, and
    `after_steps` before any hook that ends the loop. So all see the weights that a callback has
    swapped in, whatever the order of the callbacks.

    `loaded_step` is that of the checkpoint that `validate`, `test` or `predict` has loaded. Only
    `fit` restores the trainer's own step, and in older releases only it calls `on_load_checkpoint`.
    """

    def __init__(
        self,
        loop: Any,
        stage: str,
        on_error: Callable[[BaseException], None],
        around_steps: Callable[[], AbstractContextManager[Any]],
        after_steps: Callable[[], None],
        resume: Callable[[Mapping[str, LoaderProxy]], None] | None,
    ) -> None:
        self._need = _need(loop)
        self._need.check(loop, *_WRAPPED, "_combined_loader", "batch_progress.current.ready")
        if resume:
            self._need.check(loop, "return_predictions" if stage == "predict" else "_results.log")
        self.proxies: dict[str, LoaderProxy] = {}
        self._iterated: list[Any] = []
        self._loop, self._stage, self._on_error = loop, stage, on_error
        self._around_steps, self._after_steps, self._resume = around_steps, after_steps, resume
        self._in_steps, self._has_started = ExitStack(), False
        self.partial: PartialOutputs | None = None
        self.loaded_step: int | None = None
        self._replaced = [Replaced(loop, **{name: getattr(self, f"_{name}") for name in _WRAPPED})]
        if loop.trainer.state.fn != "fit":
            load = partial(self._load_checkpoint, loop.trainer.strategy.load_checkpoint)
            self._replaced.append(Replaced(loop.trainer.strategy, load_checkpoint=load))

    def names(self) -> list[str]:
        """The evaluations that the loop has begun. Raises `SetupError` if it went round `reset`."""
        if not self.proxies:
            raise self._need.missing("a loop that starts its loaders in reset()")
        return list(self.proxies)

    def remove(self) -> None:
        for replaced in self._replaced:
            replaced.undo()

    def _load_checkpoint(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        checkpoint = load(*args, **kwargs)
        self.loaded_step = checkpoint.get("global_step")
        return checkpoint

    def _run(self) -> Any:
        self._has_started = False
        try:
            with self._in_steps:
                outputs = type(self._loop).run(self._loop)
                if not self._has_started:  # this rank's loaders are empty, and others' may not be
                    self._in_steps.enter_context(self._around_steps())
            if self.partial:
                self.partial.report()
            return outputs
        except BaseException as error:
            self._on_error(error)  # under ddp_spawn, `on_exception` reaches only the parent
            raise
        finally:
            if self.partial:
                self.partial.restore()
                self.partial = None

    def _on_run_start(self) -> None:
        type(self._loop).on_run_start(self._loop)
        self._has_started = True
        self._in_steps.enter_context(self._around_steps())
        if self._resume and self.partial:
            self._resume(self.proxies)
            counts = [len(proxy) for proxy in self.proxies.values()]
            self._need.get(self._loop, "max_batches")[:] = counts
            if not any(counts):
                self.partial.skip_epoch_end()
            self._start()

    def _on_run_end(self) -> Any:
        with self._in_steps:
            self._after_steps()
        return type(self._loop).on_run_end(self._loop)

    def _reset(self) -> None:
        combined = self._loop._combined_loader
        self._need.check(combined, "_mode", "flattened", "iterables")
        if combined._mode != "sequential":
            reason = f"a CombinedLoader in {combined._mode} mode joins several datasets in a batch"
            self._iterated = combined.flattened
            self.proxies = {self._stage: LoaderProxy(combined, reason)}
        else:
            self._iterated = [self._proxy_for(loader) for loader in combined.flattened]
            with self._proxies_in_place():
                self.proxies = self._name_proxies(combined.iterables, len(self._iterated))
            counts = self._need.get(self._loop, "max_batches")
            for at, proxy in enumerate(self._iterated):
                with suppress(TypeError):  # it has no len()
                    if not proxy.no_index_because and counts[at] == len(proxy.whole):
                        counts[at] = len(proxy)  # a repeat may have a batch of its own
        if self._resume:  # what is left depends on the weights, which a hook may yet swap
            self.partial = PartialOutputs(self._loop, self._stage)
        else:
            self._start()

    def _start(self) -> None:
        loop = self._loop
        with self._proxies_in_place():
            type(loop).reset(loop)
        # On resuming, Lightning starts the loader afresh but stops short by the batches done.
        if done := loop.batch_progress.current.ready:
            loop._data_fetcher.fetched = self._need.get(loop, "_data_fetcher.fetched") - done

    @contextmanager
    def _proxies_in_place(self) -> Iterator[None]:
        combined = self._loop._combined_loader
        loaders, combined.flattened = combined.flattened, self._iterated
        try:
            yield
        finally:
            combined.flattened = loaders

    def _proxy_for(self, loader: Any) -> LoaderProxy:
        for proxy in self.proxies.values():
            if proxy.whole is loader and getattr(loader, "persistent_workers", False):
                return proxy
        return LoaderProxy(loader)

    def _name_proxies(self, collection: Any, count: int) -> dict[str, LoaderProxy]:
        if count == 1 and isinstance(collection, list | tuple):
            collection = collection[0]
        named = dict(_named(self._stage, collection))
        if len(named) != count:
            raise SetupError(f"Two dataloaders share a name among {list(named)}. Rename a key.")
        return named

    @cached_property
    def step_fetches_for_itself(self) -> bool:
        """Whether the step takes `dataloader_iter`, and so may use any number of batches."""
        step = getattr(self._loop.trainer.lightning_module, STEP_NAMES[self._stage])
        return "dataloader_iter" in inspect.signature(step).parameters


def _need(part: Any) -> Need:
    """Names whichever of Lightning's two packages `part`, or a class it derives from, is of."""
    packages = (kind.__module__.partition(".")[0] for kind in type(part).__mro__)
    package = "pytorch_lightning" if "pytorch_lightning" in packages else "lightning"
    return Need(package, "WriterCallback", "open a Writer yourself and log the samples' own ids")


def loop_of(trainer: Any) -> tuple[Any, str]:
    """The evaluation loop of this call to the trainer, and the name of its stage."""
    need = _need(trainer)
    warn_of_versions("torch", need.library)
    path, stage = {
        "fit": ("fit_loop.epoch_loop.val_loop", "val"),
        "validate": ("validate_loop", "val"),
        "test": ("test_loop", "test"),
        "predict": ("predict_loop", "predict"),
    }[trainer.state.fn.value]
    return need.get(trainer, path), stage


def _named(name: str, collection: Any) -> Iterator[tuple[str, LoaderProxy]]:
    if isinstance(collection, LoaderProxy):
        yield name, collection
        return
    items = collection.items() if isinstance(collection, Mapping) else enumerate(collection)
    for key, inner in items:
        yield from _named(f"{name}_{key}", inner)
