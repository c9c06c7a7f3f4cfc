"""Copies a CUDA tensor to the host without making the caller wait for the GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch


def start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
    """Starts copying `tensor` to pinned host memory.

    Returns the host tensor, and a function that blocks until it holds the values.

    The copy is queued on the caller's stream, so it runs after the kernel that made `tensor` and
    before any that overwrites or reuses its memory. No reference to `tensor` is kept.
    """
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    # A blocking event lets the background thread sleep where the default would spin.
    copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    copied.record(torch.cuda.current_stream(tensor.device))
    return host, copied.synchronize
