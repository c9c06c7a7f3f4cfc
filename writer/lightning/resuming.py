"""With `resume=`, refuses a loop that cannot be resumed, and hides the outputs of a partial one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from writer.frameworks.replacing import Replaced
from writer.lightning.loaders import LoaderProxy, may_stop_short
from writer.loader.chosen import cannot_resume

_OWN_LOOP = "Use a plain DataLoader over a map-style dataset, or a Writer in a loop of your own."


def require_resumable(trainer: Any, stage: str, proxies: Mapping[str, LoaderProxy]) -> None:
    limit = f"limit_{stage}_batches"
    for proxy in proxies.values():
        if proxy.no_index_because:
            raise cannot_resume(proxy.no_index_because, _OWN_LOOP)
        if may_stop_short(proxy.whole, getattr(trainer, limit)):
            raise cannot_resume(
                f"{limit} or fast_dev_run may end it early", "Use a Subset of the dataset instead."
            )
    for callback in trainer.callbacks if stage == "predict" else ():
        if hasattr(callback, "write_on_epoch_end"):
            raise cannot_resume(
                f"{type(callback).__name__} would get only the samples that this run does",
                "Remove it, and read the predictions with `aggregator export`.",
            )


def require_positions(index: Any, positions: Any, *, fetches_for_itself: bool) -> None:
    """Raises `InputError` if the step's own `index` is not the batch's positions."""
    if fetches_for_itself:
        raise cannot_resume("the step fetches its own batches from dataloader_iter", _OWN_LOOP)
    if isinstance(positions, Exception):
        raise cannot_resume("the collate function's rows cannot be traced", str(positions))
    if index is not None and _listed(index) != _listed(positions):
        raise cannot_resume(
            "the step returns an 'index' other than the samples' positions in the dataset",
            "Return those ids under another name, such as 'id'.",
        )


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


class PartialOutputs:
    """Drops what `self.log` is given, and what `predict` would return, until `restore`.

    A resumed loop sees only some samples. It drops them on the first run too, so that what is
    reported never depends on an interruption.
    """

    def __init__(self, loop: Any, stage: str) -> None:
        self._loop, self._stage = loop, stage
        self._dropped: dict[str, Any] = {}
        self._replaced: list[Replaced] = []
        if stage != "predict":
            self._log = loop._results.log
            self._replaced.append(Replaced(loop._results, log=self._drop))
        elif loop.return_predictions:
            loop.return_predictions = False
            self._warn(
                "predict returns None, since this run may do only some of the samples. Read them "
                "all with `aggregator export`, or with wait=True from the callback's results. "
                "Pass return_predictions=False to silence this."
            )

    def skip_epoch_end(self) -> None:
        """Skips the module's epoch-end hook, which may not expect an epoch with no batches."""
        hook = f"on_{'validation' if self._stage == 'val' else self._stage}_epoch_end"
        self._replaced.append(Replaced(self._loop.trainer.lightning_module, **{hook: lambda: None}))

    def letting_through(self) -> Replaced:
        return Replaced(self._loop._results, log=self._log)

    def report(self) -> None:
        if self._dropped:
            self._warn(
                f"self.log leaves out {', '.join(sorted(self._dropped))}, since this run may do "
                "only some of the samples. Return such values from the step as columns. With "
                "wait=True, the whole evaluation's metrics are logged."
            )

    def restore(self) -> None:
        for replaced in self._replaced:
            replaced.undo()
        for value in self._dropped.values():
            if hasattr(value, "reset"):  # Lightning resets a torchmetrics object that it logs
                value.reset()

    def _drop(self, hook: str, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._dropped[name] = value

    def _warn(self, message: str) -> None:
        if self._loop.trainer.is_global_zero:
            warnings.warn(f"With resume=, {message}", stacklevel=1)
