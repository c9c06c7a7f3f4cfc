"""Checks before training that other callbacks name the metrics as they will be logged."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from writer.errors import InputError
from writer.format.job_metrics import given_name, name_of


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
