"""Hands the results to Lightning, for its monitors and loggers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from writer.format.result import Result
from writer.format.result_text import group_notes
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
        for names, note in group_notes(notes).items():
            warnings.warn(f"{names}: {note}", stacklevel=1)


def _log_unless_module_does(pl_module: Any, name: str, number: float) -> None:
    """Logs under a hook name of our own, since the module's epoch-end hook is yet to run.

    Lightning refuses a name that one hook logs in two ways. Of two hooks' values, the later wins.
    """
    logged = _LOGGED.get(pl_module.trainer, "_results")
    if not any(key.endswith(f".{name}") and key != f"{_OWN_HOOK}.{name}" for key in logged):
        logged.log(_OWN_HOOK, name, torch.tensor(float(number), device=pl_module.device), **_WHOLE)
