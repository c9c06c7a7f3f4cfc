"""Tensors on a GPU, and a stand-in for one whose copies arrive late."""

import threading
from contextlib import contextmanager

import pytest
import torch

NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


BUSY_CYCLES = 200_000_000  # keeps the stream occupied while `log` runs


class Late(torch.Tensor):
    """Takes the writer's CUDA path, and lets nothing read it in any other way."""

    is_cpu, is_cuda = False, True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        reads = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
        assert function.__name__ not in reads, f"{function.__name__} would wait for the GPU"
        return super().__torch_function__(function, types, args, kwargs)


def start_late_copy(tensor):
    values = tensor.as_subclass(torch.Tensor).clone()
    host = torch.full(values.shape, 99).to(values.dtype)
    caller = threading.current_thread()

    def wait():
        assert threading.current_thread() is not caller, "the caller waited for the copy"
        host.copy_(values)

    return host, wait


@contextmanager
def no_synchronisation(tensor):
    """On a GPU, work is pending throughout the block, and waiting for it is an error."""
    if tensor.device.type != "cuda":
        yield
        return
    torch.cuda._sleep(BUSY_CYCLES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
