"""Runs a torchmetrics object as a metric. Nothing here imports torch until one is named."""

from __future__ import annotations

import sys
from typing import Any

from aggregator.metrics.metric import Metric
from writer.errors import InputError


def is_torchmetric(definition: Any) -> bool:
    """Tells whether it is a torchmetrics object, or the class of one."""
    library = sys.modules.get("torchmetrics")
    cls = definition if isinstance(definition, type) else type(definition)
    return bool(library and issubclass(cls, library.Metric | library.MetricCollection))


def from_torchmetric(original: Any) -> Metric:
    """Defines a metric that updates a copy of the object with the rows, in index order."""
    from aggregator.custom.torch_objects.scoring import define

    if isinstance(original, type):
        name = original.__name__
        raise InputError(f"{name} is a class. Give an object of it, as in {name}(...).")
    return define(original)
