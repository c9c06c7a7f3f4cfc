"""Every call that the writer makes to CUDA."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from writer.errors import InputError

_CAPTURE_MODE_RELAXED = 2


def allocate_pinned(nbytes: int) -> torch.Tensor:
    # A tensor that is made in inference mode cannot be written outside it.
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


@contextmanager
def copying_from(device: torch.device) -> Iterator[Any]:
    """Selects `device`, and yields the stream that the block's copies are queued on.

    That is the caller's stream, so they run after the kernels that made the tensors, and before any
    that overwrites or reuses their memory.
    """
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise InputError(
                "log() was called while a CUDA graph was being captured, when tensors have no "
                "values yet. Log the graph's outputs after each replay()."
            )
        yield torch.cuda.current_stream()


class StreamEvent:
    """An event of one stream, that any thread can wait for."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # A blocking event lets the background thread sleep where the default would spin.
        self._event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]

    def record(self) -> None:
        self._event.record(self._stream)

    def wait(self) -> None:
        # Waiting selects no device by itself, so a new thread would make a context on GPU 0.
        with _ignoring_graph_captures(), torch.cuda.device(self._stream.device):
            self._event.synchronize()


@contextmanager
def _ignoring_graph_captures() -> Iterator[None]:
    """Keeps this thread's calls from invalidating a graph that another thread is capturing."""
    exchange, mode = _find_mode_exchange(), ctypes.c_int(_CAPTURE_MODE_RELAXED)
    was_set = exchange is not None and exchange(ctypes.pointer(mode)) == 0
    try:
        yield
    finally:
        if exchange and was_set:
            exchange(ctypes.pointer(mode))


@cache
def _find_mode_exchange() -> Callable[[Any], int] | None:
    """The driver's function that swaps a thread's capture mode, which torch does not expose."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):  # such as on ROCm
        return None
