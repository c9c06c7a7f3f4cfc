"""A short summary of each evaluation, for the table of runs and the API."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from writer.format.progress import RankProgress
from writer.format.result import Result

_MAX_METRICS = 40
MAX_RANKS = 256


def key_of(result: Result) -> str:
    """Returns the key by which the page asks for an evaluation, in place of its path."""
    return hashlib.sha256(result.path.encode(errors="replace")).hexdigest()[:16]


def summarise(result: Result, ranks: Sequence[RankProgress] = ()) -> dict[str, Any]:
    # A metric's parts, such as a thousand classes, come after every whole metric.
    keys = sorted(result.metrics, key=lambda key: key not in result.recipes and ":" not in key)
    fields = (
        "run",
        "name",
        "step",
        "attempt",
        "state",
        "world_size",
        "samples",
        "error",
        "progress",
    )
    return {
        "key": key_of(result),
        **{name: getattr(result, name) for name in fields},
        "metrics": {key: result.metrics[key] for key in keys[:_MAX_METRICS]},
        "ranks": [dataclasses.asdict(rank) for rank in ranks[:MAX_RANKS]],
    }
