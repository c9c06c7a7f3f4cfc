"""Keeps back what Lightning would report from a resumed loop, which sees only some samples.

It does so on the first run too, so that what is reported never depends on an interruption.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_EPOCH_END = {
    "val": "on_validation_epoch_end",
    "test": "on_test_epoch_end",
    "predict": "on_predict_epoch_end",
}


class PartialOutputs:
    """Drops what `self.log` is given, and what `predict` would return, until `restore`."""

    def __init__(self, loop: Any, stage: str) -> None:
        self._loop, self._hook = loop, _EPOCH_END[stage]
        self._module = loop.trainer.lightning_module
        self._dropped: dict[str, Any] = {}
        self._lets_through = self._skips_hook = False
        self._results = None if stage == "predict" else loop._results
        if self._results is not None:
            self._results.log = self._log
        elif loop.return_predictions:
            loop.return_predictions = False
            self._warn(
                "predict returns None, since this run may do only some of the samples. Read them "
                "all with `aggregator export`, or with wait=True from the callback's results. "
                "Pass return_predictions=False to silence this."
            )

    def skip_epoch_end(self) -> None:
        """Spares the module's hook an epoch with no batches, which it may not expect."""
        self._skips_hook = True
        setattr(self._module, self._hook, lambda: None)

    @contextmanager
    def letting_through(self) -> Iterator[None]:
        self._lets_through = True
        try:
            yield
        finally:
            self._lets_through = False

    def report(self) -> None:
        if self._dropped:
            self._warn(
                f"self.log leaves out {', '.join(sorted(self._dropped))}, since this run may do "
                "only some of the samples. Return such values from the step as columns. With "
                "wait=True, the whole evaluation's metrics are logged."
            )

    def restore(self) -> None:
        if self._results is not None:
            del self._results.log
        if self._skips_hook:
            delattr(self._module, self._hook)
        for value in self._dropped.values():
            if hasattr(value, "reset"):  # Lightning resets a torchmetrics object that it logs
                value.reset()

    def _log(self, hook: str, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if self._lets_through:
            results: Any = self._results
            type(results).log(results, hook, name, value, *args, **kwargs)
        else:
            self._dropped[name] = value

    def _warn(self, message: str) -> None:
        if self._loop.trainer.is_global_zero:
            warnings.warn(f"With resume=, {message}", stacklevel=1)
