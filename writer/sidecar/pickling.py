"""Pickles a user's metric for a process that has neither the job's `__main__` nor its device."""

from __future__ import annotations

import copy
import io
import sys
from typing import Any

import cloudpickle


def pickle_metric(metric: Any) -> bytes:
    """Pickles a copy on the CPU. A torchmetrics object's copy is reset first."""
    library = sys.modules.get("torchmetrics")
    if library and isinstance(metric, library.Metric):
        metric = _reset_copy(metric)
    _Pickler(buffer := io.BytesIO()).dump(metric)
    return buffer.getvalue()


def _reset_copy(metric: Any) -> Any:
    """Copies a metric, though `deepcopy` refuses a process group and a tensor with a history."""
    replacements: dict[int, Any] = {}
    for module in metric.modules():
        for name, value in vars(module).items():
            if name in ("process_group", "_computed", "_forward_cache"):
                replacements[id(value)] = None
            for one in value if isinstance(value, list) else [value]:
                if getattr(one, "grad_fn", None) is not None:
                    replacements[id(one)] = one.detach().clone()
    clone = copy.deepcopy(metric, replacements)
    clone.reset()
    return clone


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes tensors by value, on the CPU.

    torch's own form holds their addresses, so that equal metrics would differ at every epoch.
    """

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.device:
            return torch.device, ("cpu",)
        if torch and type(value) is torch.Tensor:
            plain = value.detach().cpu()
            try:
                return torch.from_numpy, (plain.numpy(force=True),)
            except (TypeError, RuntimeError):  # such as bfloat16, or a sparse one
                return plain.__reduce_ex__(self.proto)
        return super().reducer_override(value)
