"""The built-in metrics, whose families are imported as they are needed.

A family is a module with `METRICS`, and with `usual(context)`, which names a head's default
metrics. To add one, list it here. No two families may share the name of a metric or of a group.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from aggregator.metrics.definition import Context
from aggregator.metrics.metric import Metric

# Each family, and the tasks that it has defaults for. With none, it may have some for any head.
FAMILIES = {
    "classification": ("classification", "multilabel", "tokens"),
    "regression": ("regression",),
    "text": ("text",),
    "generation": (),
    "tagging": ("tagging",),
    "segmentation": ("segmentation",),
    "coco": ("detection",),
    "nuscenes": ("detection3d",),
    "retrieval": ("retrieval",),
}


def _load(family: str) -> ModuleType:
    return import_module(f"aggregator.metrics.{family}")


def all_metrics() -> list[Metric]:
    return [metric for family in FAMILIES for metric in _load(family).METRICS]


def metrics_named(name: str) -> list[Metric]:
    """Finds the forms of a metric, or the members of a group, in the first family that has any."""
    for family in () if ":" in name else FAMILIES:
        if found := [one for one in _load(family).METRICS if name in (one.name, one.group)]:
            return found
    return []


def usual_metrics(context: Context) -> list[str]:
    """Names what to compute for a head when nobody names a metric."""
    families = (family for family, tasks in FAMILIES.items() if not tasks or context.task in tasks)
    return [name for family in families for name in _load(family).usual(context)]
