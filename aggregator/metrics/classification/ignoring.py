"""Leaves out the samples that have no target. Their statistics are computed from a stand-in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import Fact
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array
from writer.format.messages import some_of

# It is kept in Arrow, where it takes one bit a sample.
IGNORED = Fact("A sample whose target is -100, or wholly unknown, is left out.")
ALL_IGNORED = "There is nothing to score: every target is ignored."
UNMEASURED = "The label has no known target."

Value = TypeVar("Value")


def note_unmeasured(labels: list[int]) -> str | None:
    """Says which labels a mean over labels leaves out, if any."""
    return f"Leaves out each label with no known target: {some_of(labels)}." if labels else None


def ignored_among(samples: Samples) -> Array | None:
    """Flags the samples that have no target, or gives None if all have one."""
    if samples.may_have(IGNORED):
        return samples.flags(IGNORED)
    return None


def with_targets(samples: Samples) -> Samples:
    """The samples that have a target. Raises `Undefined` if none has."""

    def select() -> Samples | None:
        return samples.without(IGNORED) if samples.may_have(IGNORED) else None

    kept = samples.shared(with_targets, select)
    if kept is None:
        return samples
    if not kept.total_weight:
        raise Undefined(ALL_IGNORED)
    return kept


def ignoring(reduce: Callable[[Samples, Context], Value]) -> Callable[[Samples, Context], Value]:
    """Makes `reduce` see only the samples that have a target."""
    return partial(_reduce_with_targets, reduce)


def _reduce_with_targets(
    reduce: Callable[[Samples, Context], Value], samples: Samples, context: Context
) -> Value:
    return reduce(with_targets(samples), context)
