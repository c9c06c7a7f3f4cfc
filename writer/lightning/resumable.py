"""Refuses what `resume=` cannot follow in a Lightning loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from writer.lightning.loaders import LoaderProxy, may_stop_short
from writer.lightning.loops import LoopPatch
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


def require_positions(index: Any, positions: Any, patch: LoopPatch) -> None:
    """Raises `InputError` if the step's own `index` is not the batch's positions."""
    if patch.step_fetches_for_itself:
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
