"""Moves a batch's CUDA tensors to the host together, without making the caller wait for the GPU."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from writer.capture.slabs import Part, PinnedBuffer, Slab
from writer.format.arrays import Array
from writer.format.rows.pieces import Dense

# Below this, a tensor is joined to its neighbours on the device, and they share one copy.
_SMALL_BYTES = 64 << 10


class _Copy:
    """One copy from a device, into parts of slabs."""

    def __init__(self, parts: list[Part], recorded: dict[Slab, int], dtype: np.dtype[Any]) -> None:
        self._parts, self._recorded, self._dtype = parts, recorded, dtype
        self._values: Array | None = None

    def values(self) -> Array:
        if self._values is None:
            for part in self._parts:
                part.slab.wait(self._recorded[part.slab])
            arrived = [part.values.view(self._dtype) for part in self._parts]
            self._values = arrived[0] if len(arrived) == 1 else np.concatenate(arrived)
        return self._values


class _Source:
    """A tensor of the batch, and once its copy is queued, the way to its values."""

    __slots__ = ("copy", "nbytes", "place", "shape", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.place = tensor, slice(0)
        self.shape, self.nbytes = tuple(tensor.shape), tensor.nbytes
        self.copy: _Copy | Array | None = None

    def reshape(self, shape: tuple[int, ...]) -> Array:
        """Waits for the values, and returns them in this shape."""
        if self.copy is None:
            return _copy_now(self.tensor).reshape(shape)
        copied = self.copy.values() if isinstance(self.copy, _Copy) else self.copy
        return copied[self.place].reshape(shape)


class _Collected(threading.local):
    sources: list[_Source] | None = None


_collected = _Collected()


def copy_later(tensor: Any, dtype: str) -> Dense:
    """Copies `tensor` when the `copying_together` block ends, or outside one, when it is read."""
    source = _Source(tensor)
    if _collected.sources is not None:
        _collected.sources.append(source)
    return Dense(source, dtype)


@contextmanager
def copying_together(buffer: PinnedBuffer) -> Iterator[None]:
    """Queues the copies that the block asks for as it ends, and keeps none of their tensors."""
    sources: list[_Source] = []
    _collected.sources = sources
    try:
        yield
    finally:
        _collected.sources = None
    by_device: dict[Any, list[_Source]] = {}
    for source in sources:
        by_device.setdefault(source.tensor.device, []).append(source)
    for device, on_device in by_device.items():
        _queue_copies(device, on_device, buffer)


def _queue_copies(device: Any, sources: list[_Source], buffer: PinnedBuffer) -> None:
    from writer.capture import cuda

    torch = sys.modules["torch"]
    recorded: dict[Slab, int] = {}
    with cuda.copying_from(device) as stream:
        try:
            for group in _group_small_ones(sources):
                flats = [source.tensor.reshape(-1) for source in group]
                flat = flats[0] if len(flats) == 1 else torch.cat(flats)
                copy: _Copy | Array
                if parts := flat.nbytes and buffer.take(flat.nbytes, cuda.allocate_pinned):
                    recorded.update((part.slab, 0) for part in parts)
                    copy = _Copy(parts, recorded, _numpy_dtype(flat))
                    _fill(parts, flat)
                else:
                    copy = _copy_now(flat)
                end = 0
                for source in group:
                    start, end = end, end + source.tensor.numel()
                    source.tensor, source.copy, source.place = None, copy, slice(start, end)
        finally:  # after an error too, or the slab's next user could be overwritten
            for slab in recorded:
                recorded[slab] = slab.record(stream, cuda.StreamEvent)


def _group_small_ones(sources: list[_Source]) -> list[list[_Source]]:
    large, small = [], dict[Any, list[_Source]]()
    for source in sources:
        if source.tensor.nbytes < _SMALL_BYTES:
            small.setdefault(source.tensor.dtype, []).append(source)
        else:
            large.append([source])
    return [*small.values(), *large]


def _fill(parts: list[Part], flat: Any) -> None:
    end = 0
    for slab, offset, values in parts:
        target = slab.memory[offset : offset + len(values)].view(flat.dtype)
        start, end = end, end + target.numel()
        target.copy_(flat if len(parts) == 1 else flat[start:end], non_blocking=True)


def _copy_now(tensor: Any) -> Array:
    """Copies to ordinary memory, which waits for the GPU unless the tensor is empty."""
    values: Array = (
        tensor.cpu().numpy().reshape(-1) if tensor.numel() else np.empty(0, _numpy_dtype(tensor))
    )
    return values


def _numpy_dtype(tensor: Any) -> np.dtype[Any]:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))
