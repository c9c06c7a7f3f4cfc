"""What each view is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.format.arrays import Array

# What a module of static/samples/ draws. `kind` names the module, `rule` says how errors are marked
# in every sample, and `note` is about this one.
View: TypeAlias = dict[str, Any]

MATCHED, MISSED, FALSE, IGNORED = "matched", "missed", "false", "ignored"
NAN_REASON = "It has NaN or missing values."
NO_ANSWER_REASON = "It has no answer, which counts as a wrong one."


@dataclass
class Sample:
    """One head of one sample, with the context that its metrics were computed in.

    `rows` is one row, or all of a query's. `image` is the pixels of the first image that was
    logged, and `words` are the spare columns that hold a list of strings. A view that shows either
    adds its column to `used`.
    """

    rows: Rows
    context: Context
    image: tuple[str, Array] | None = None
    words: dict[str, list[str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)


def require_numbers(statistics: Statistics) -> None:
    """Raises `Undefined` where a metric found NaN, since it then judges nothing right or wrong."""
    if HAS_NAN in statistics and statistics[HAS_NAN].any():
        raise Undefined(NAN_REASON)
