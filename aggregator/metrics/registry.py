"""The built-in metrics. To add a family, write a module with `METRICS` and `usual`, and list it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from aggregator.metrics import (
    classification,
    coco,
    generation,
    nuscenes,
    regression,
    retrieval,
    segmentation,
    tagging,
    text,
)
from aggregator.metrics.definition import Context, Metric


class Family(Protocol):
    """A module of related metrics."""

    @property
    def METRICS(self) -> Sequence[Metric]: ...

    def usual(self, context: Context) -> Sequence[str]:
        """What to compute for this head when nobody names a metric."""


FAMILIES: Sequence[Family] = (
    classification,
    regression,
    text,
    generation,
    tagging,
    segmentation,
    coco,
    nuscenes,
    retrieval,
)

METRICS = [metric for family in FAMILIES for metric in family.METRICS]


def usual_metrics(context: Context) -> list[str]:
    return [name for family in FAMILIES for name in family.usual(context)]
