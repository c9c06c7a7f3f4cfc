"""Logs the results for Lightning's monitors, and checks before training that they are named so."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from writer.errors import InputError
from writer.format.job_metrics import given_name, name_of
from writer.format.result import Result
from writer.frameworks.writers import warn_of_nulls
from writer.libraries.private import Need

_LOGGED = Need("lightning", "WriterCallback", "pass wait=False")
_OWN_HOOK = "WriterCallback"
# The two flags say that a value needs no reduction, and ask for none.
_WHOLE = {"batch_size": 1, "sync_dist": True, "rank_zero_only": True}


def log_results(pl_module: Any, results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        notes = {}
        for metric, value in result.metrics.items():
            # Left out, a null would leave the last evaluation's value for the monitors to read.
            number = math.nan if value is None else value
            # Default metrics that do not suit the data are quiet. One that raised has no recipe.
            is_worth_telling = ":" in metric or result.recipes.get(metric, True) is None
            if value is None and is_worth_telling and pl_module.trainer.is_global_zero:
                notes[f"{name}/{metric}"] = str(result.notes.get(metric))
            pl_module.log(f"{name}/{metric}", number, **_WHOLE)
            if metric == "mean:loss" and "loss" not in result.metrics:
                _log_unless_module_does(pl_module, f"{name}/loss", number)
        warn_of_nulls(notes)


def _log_unless_module_does(pl_module: Any, name: str, number: float) -> None:
    """Logs under a hook name of our own, since the module's epoch-end hook is yet to run.

    Lightning refuses a name that one hook logs in two ways. Of two hooks' values, the later wins.
    """
    logged = _LOGGED.get(pl_module.trainer, "_results")
    if not any(key.endswith(f".{name}") and key != f"{_OWN_HOOK}.{name}" for key in logged):
        logged.log(_OWN_HOOK, name, torch.tensor(float(number), device=pl_module.device), **_WHOLE)


def check_filenames(callbacks: Iterable[Any]) -> None:
    """Raises `InputError` for a name with a colon, which Lightning takes for a number's format."""
    for callback in callbacks:
        filename = str(getattr(callback, "filename", ""))
        if found := re.search(r"\{(val(?:_[^/{}]+)?)/(\w+:[A-Za-z_][\w/]+)", filename):
            raise InputError(
                f"Lightning cannot put {found[2]!r} in the filename {filename!r}, because of its "
                f"colon. The scalar loss is also '{found[1]}/loss'. Give any other metric a name, "
                "as in metrics={'box': 'mean:box'}."
            )


def warn_of_monitors(callbacks: Iterable[Any], metrics: Sequence[str], *, wait: bool) -> None:
    """It never raises, because the module may log a value of that name itself."""
    for callback in callbacks:
        if not isinstance(monitor := getattr(callback, "monitor", None), str):
            continue
        found = re.match(r"val(_[^/]+)?/(.+)", monitor)
        if not found and monitor in map(given_name, metrics):
            reason = f"after its evaluation's name, as in 'val/{monitor}'"
        elif found and not wait and found[2] in map(name_of, metrics):
            reason = "only with wait=True"
        else:
            continue
        warnings.warn(
            f"{type(callback).__name__} monitors {monitor!r}, which WriterCallback logs {reason}.",
            stacklevel=1,
        )
