"""Looks inside a torchmetrics object for the metrics that take the rows, and copies it."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric, MetricCollection, MinMaxMetric
from torchmetrics.wrappers import MetricInputTransformer

from writer.errors import InputError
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
_LEFT_BEHIND = ("process_group", "dist_sync_fn", "_computed", "_forward_cache", "_cache")


class Kind(NamedTuple):
    """The torchmetrics package and class that define a method. Both are empty for a user's."""

    package: str = ""
    name: str = ""


def kind_of(metric: Any, method: str = "update") -> Kind:
    owner = next(cls for cls in type(metric).__mro__ if method in vars(cls))
    library, _, rest = owner.__module__.partition(".")
    if library != "torchmetrics":
        return Kind()
    return Kind(rest.partition(".")[0], owner.__name__)


@dataclass(frozen=True)
class Receiver:
    """A metric to update, and the head whose columns it takes, relative to the scored one."""

    metric: Any
    head: str = ""

    @property
    def nested(self) -> list[Any]:
        """The metric, and those to which it hands its arguments, outermost first."""
        return [self.metric, *(one for held in _held(self.metric) for one in Receiver(held).nested)]

    @property
    def innermost(self) -> Any:
        """The metric whose `update` names the arguments."""
        return self.nested[-1]

    @property
    def kind(self) -> Kind:
        """The kind of the innermost metric. It is empty if a user's code gets the rows first."""
        return Kind() if any(map(_transforms, self.nested)) else kind_of(self.innermost)


def receivers_in(metric: Any, head: str = "") -> list[Receiver]:
    """Lists the metrics which, once each is updated, leave `metric` ready to compute."""
    name = kind_of(metric).name
    if name == "MultitaskWrapper":
        tasks = metric.task_metrics.items()
        return [r for task, one in tasks for r in receivers_in(one, join_name(head, task))]
    if name == "MetricCollection" or name in _PASSING:
        return [receiver for one in _held(metric) for receiver in receivers_in(one, head)]
    return [Receiver(metric, head)]


def _held(metric: Any) -> list[Any]:
    name = kind_of(metric).name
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


def blank_copy(original: Any) -> Any:
    """Makes a copy on the CPU that has seen no data and never syncs. Raises `InputError`."""
    # `deepcopy` takes these in place of the originals. A process group and a tensor with a graph
    # cannot be copied, and a state may fill a GPU.
    memo: dict[int, Any] = {}
    for metric in (one for one in original.modules() if isinstance(one, Metric)):
        held = (getattr(metric, name) for name in _LEFT_BEHIND)
        memo |= {id(one): None for one in held if not isinstance(one, int | float)}
        memo |= {id(getattr(metric, k)): _blank(v) for k, v in metric._defaults.items()}
    try:
        copied = copy.deepcopy(original, memo)
    except Exception as error:
        raise InputError(
            f"Cannot copy the {type(original).__name__} object: {type(error).__name__}: {error}. "
            "Give one on which `clone()` works."
        ) from None
    # The memo also has the metrics that are kept in plain lists, which `modules` misses.
    for collection in (one for one in memo.values() if isinstance(one, MetricCollection)):
        # It would take members whose states agree after one update to agree for ever.
        collection._enable_compute_groups = collection._groups_checked = False
    metrics = [one for one in memo.values() if isinstance(one, Metric)]
    for metric in metrics:
        _isolate(metric)
    for metric in metrics:
        metric.cpu().eval().reset()
    return copied.cpu().eval()


def working_copy(blank: Any) -> Any:
    """Copies a blank copy, and shares the weights of any network in it."""
    return copy.deepcopy(blank, {id(weights): weights for weights in blank.parameters()})


def _isolate(metric: Metric) -> None:
    metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False
    metric.distributed_available_fn = _never
    # `reset` is not enough: a collection's members share states, and FID may keep some.
    for name, default in metric._defaults.items():
        setattr(metric, name, _blank(default))
    if isinstance(metric, MinMaxMetric):
        metric.min_val, metric.max_val = torch.tensor(math.inf), torch.tensor(-math.inf)


def _blank(default: Any) -> Any:
    return default.detach().to("cpu", copy=True) if isinstance(default, torch.Tensor) else []


def _never() -> bool:
    return False
