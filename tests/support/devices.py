"""Tensors on a GPU, and a stand-in for one whose copies arrive late."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


BUSY_CYCLES = 200_000_000  # keeps the stream occupied while `log` runs


class Late(torch.Tensor):
    """A tensor on the stand-in. Its copies arrive once waited for, and other reads are counted."""

    is_cpu, is_cuda, device = False, True, torch.device("cuda", 1)
    gpu = None

    def as_subclass(self, cls):
        """A plain tensor is still on the device."""
        return torch.Tensor.as_subclass(self, Late if cls is torch.Tensor else cls)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "copy_" and kwargs == {"non_blocking": True}:
            return cls.gpu.queue(args[0], torch.Tensor.as_subclass(args[1], torch.Tensor).clone())
        if function.__name__ == "cpu" and cls.gpu.allows_blocking_copies:
            cls.gpu.blocking_copies += 1
            return torch.Tensor.as_subclass(args[0], torch.Tensor).clone()
        reads = {"item", "tolist", "numpy", "cpu", "copy_"}
        reads |= {"__array__", "__bool__", "__int__", "__float__"}
        assert function.__name__ not in reads, f"{function.__name__} would wait for the GPU"
        return super().__torch_function__(function, types, args, kwargs)


class _Thread(threading.local):
    device, capture_mode = torch.device("cuda", 0), 0


class _Stream:
    device = Late.device

    def __init__(self):
        self.queued, self.done = [], 0

    def run(self, until):
        for target, values in self.queued[self.done : until]:
            target[:] = values
        self.done = max(self.done, until)


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self, stream):
        self._place = stream, len(stream.queued)
        self._gpu.records += 1

    def synchronize(self):
        stream, until = self._place
        assert self._gpu.thread.device == Late.device, "this would make a context on GPU 0"
        assert self._gpu.thread.capture_mode == 2, "this would invalidate a graph's capture"
        with self._gpu.lock:
            self._gpu.caller_waits += threading.current_thread() is threading.main_thread()
            stream.run(until)


class StandIn:
    """Takes the place of the calls to CUDA, as a second GPU, and counts them."""

    def __init__(self, monkeypatch):
        self.thread, self.lock, self.stream = _Thread(), threading.Lock(), _Stream()
        self.pinned, self.events, self.records, self.caller_waits = [], 0, 0, 0
        self.is_capturing = self.allows_blocking_copies = False
        self.blocking_copies = 0
        monkeypatch.setattr(Late, "gpu", self)
        monkeypatch.setattr("writer.capture.slabs._slabs", [])
        monkeypatch.setattr("writer.capture.cuda._find_mode_exchange", lambda: self._exchange)
        calls = SimpleNamespace(
            Event=self._new_event,
            device=self._select,
            current_stream=lambda: self.stream,
            is_current_stream_capturing=lambda: self.is_capturing,
        )
        in_place_of_torch = SimpleNamespace(
            cuda=calls, empty=self._pin, inference_mode=torch.inference_mode, uint8=torch.uint8
        )
        monkeypatch.setattr("writer.capture.cuda.torch", in_place_of_torch)

    def put(self, values, **options):
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(values, **options)
        return values.as_subclass(Late)

    def use_another_stream(self):
        self.stream = _Stream()

    def queue(self, target, values):
        target.zero_()  # which also fails, as the copy would, on memory that cannot be written
        self.stream.queued.append((target.numpy(), values.numpy()))

    def _pin(self, nbytes, *, pin_memory, **options):
        assert pin_memory
        assert self.thread.device == Late.device
        self.pinned.append(nbytes)
        return torch.empty(nbytes, **options)

    def _new_event(self, *, blocking):
        assert blocking
        self.events += 1
        return _Event(self)

    @contextmanager
    def _select(self, device):
        before, self.thread.device = self.thread.device, device
        try:
            yield
        finally:
            self.thread.device = before

    def _exchange(self, mode):
        mode[0], self.thread.capture_mode = self.thread.capture_mode, mode[0]
        return 0


@contextmanager
def no_synchronisation(tensor):
    """On a GPU, work is pending throughout the block, and waiting for it is an error."""
    if tensor.is_cpu or isinstance(tensor, Late):
        yield
        return
    torch.cuda._sleep(BUSY_CYCLES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
