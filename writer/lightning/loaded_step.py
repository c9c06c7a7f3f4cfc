"""Learns the step of the checkpoint that `validate`, `test` or `predict` loads.

Only `fit` restores the trainer's own step, and in older releases only `fit` calls a callback's
`on_load_checkpoint`.
"""

from __future__ import annotations

from typing import Any


class LoadedStep:
    """Wraps a strategy's `load_checkpoint` until `remove`. `step` is None if nothing was loaded."""

    def __init__(self, strategy: Any) -> None:
        self.step: int | None = None
        self._strategy, self._load = strategy, strategy.load_checkpoint
        self._was_replaced = "load_checkpoint" in vars(strategy)
        strategy.load_checkpoint = self._load_checkpoint

    def remove(self) -> None:
        del self._strategy.load_checkpoint
        if self._was_replaced:
            self._strategy.load_checkpoint = self._load

    def _load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._load(*args, **kwargs)
        self.step = checkpoint.get("global_step")
        return checkpoint
