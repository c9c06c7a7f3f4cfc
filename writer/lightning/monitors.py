"""Warns before training of a callback that monitors a metric which will not reach it.

It never raises, because the module may log a value of that name itself.
"""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from writer.early_check import why_never_reported
from writer.format.job_metrics import given_name, name_of


def warn_of_monitors(
    callbacks: Iterable[Any], metrics: Sequence[str], flags: Sequence[str] | None, *, wait: bool
) -> None:
    names = [name_of(text) for text in metrics]
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str):
            continue
        found = re.match(r"val(_[^/]+)?/(.+)", monitor)
        name, reason = found[2] if found else monitor, None
        if not found:
            if name in map(given_name, metrics):
                reason = f"is logged after its evaluation's name, as in 'val/{name}'."
        elif not wait and name in names:
            reason = "WriterCallback logs only with wait=True."
        elif wait and flags is not None and difflib.get_close_matches(name, names, cutoff=0.4):
            reason = None if name == "loss" else why_never_reported(name, metrics, flags)
        if reason:
            warnings.warn(
                f"{type(callback).__name__} monitors {monitor!r}, which {reason} "
                "Ignore this if the module logs that value itself.",
                stacklevel=1,
            )
