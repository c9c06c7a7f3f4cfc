"""Copies a torchmetrics object without its state, its device or its process group."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection, MinMaxMetric

from writer.errors import InputError

_LEFT_BEHIND = ("process_group", "dist_sync_fn", "_computed", "_forward_cache", "_cache")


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
