"""Looks through wrappers and collections for the metrics that take the rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricInputTransformer

from writer.format.columns import join_name

# The attributes that hold a wrapper's metrics. These wrappers hand their arguments on unchanged,
_PASSING = {
    "ClasswiseWrapper": ("metric",),
    "MinMaxMetric": ("_base_metric",),
    "CompositionalMetric": ("metric_a", "metric_b"),
}
# and these hand on a part of them, or something made from them.
_CHANGING = {
    "BootStrapper": "metrics",
    "MultioutputWrapper": "metrics",
    "MetricInputTransformer": "wrapped_metric",
    "Running": "base_metric",
}


class Origin(NamedTuple):
    """The package of torchmetrics and the class that define a method. A user's has neither."""

    package: str = ""
    name: str = ""


def origin_of(metric: Any, method: str = "update") -> Origin:
    owner = next(cls for cls in type(metric).__mro__ if method in vars(cls))
    library, _, rest = owner.__module__.partition(".")
    if library != "torchmetrics":
        return Origin()
    return Origin(rest.partition(".")[0], owner.__name__)


@dataclass(frozen=True)
class Receiver:
    """A metric to update, and the head whose columns it takes, relative to the scored one."""

    metric: Any
    head: str = ""

    @property
    def nested(self) -> list[Any]:
        """The metric, and those to which it hands its arguments, outermost first."""
        return list(_nested(self.metric))

    @property
    def innermost(self) -> Any:
        """The metric whose `update` names the arguments."""
        return self.nested[-1]

    @property
    def origin(self) -> Origin:
        """That of the `update` whose needs the columns must meet, or none if a user's code is."""
        return Origin() if any(map(_transforms, self.nested)) else origin_of(self.innermost)


def receivers_in(metric: Any, head: str = "") -> list[Receiver]:
    """Lists the metrics which, once each is updated, leave `metric` ready to compute."""
    name = origin_of(metric).name
    if name == "MultitaskWrapper":
        tasks = metric.task_metrics.items()
        return [r for task, one in tasks for r in receivers_in(one, join_name(head, task))]
    if name == "MetricCollection" or name in _PASSING:
        return [receiver for one in _held(metric) for receiver in receivers_in(one, head)]
    return [Receiver(metric, head)]


def _nested(metric: Any) -> Iterator[Any]:
    yield metric
    for one in _held(metric):
        yield from _nested(one)


def _held(metric: Any) -> list[Any]:
    name = origin_of(metric).name
    if name == "MetricCollection":
        return list(metric.values(copy_state=False))
    if name in _CHANGING:
        held = getattr(metric, _CHANGING[name])
        return [held] if isinstance(held, Metric | MetricCollection) else list(held)
    found = (getattr(metric, attribute) for attribute in _PASSING.get(name, ()))
    return [one for one in found if isinstance(one, Metric | MetricCollection)]


def _transforms(metric: Any) -> bool:
    """Tells whether it runs a user's function on the predictions."""
    if not isinstance(metric, MetricInputTransformer):
        return False
    function = getattr(metric.transform_pred, "__func__", None)
    return function is not MetricInputTransformer.transform_pred
