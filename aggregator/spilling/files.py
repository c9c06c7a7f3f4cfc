"""Keeps values in a temporary file that has no name, so that not even a kill leaves it behind."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from writer.errors import EvaluationFailed

_ALIGNMENT = 64
# Mapping spares a copy, but holds a descriptor for as long as the value lives.
_MAPPED_BYTES = 2 << 20


class SpillFailed(EvaluationFailed):
    """The temporary folder is full or cannot be used."""


def spill_folder() -> str:
    """Honours a TMPDIR that cannot be used, where `tempfile` would quietly take another."""
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpillFailed(
            f"Cannot spill to the temporary folder {spill_folder()}: {error.strerror or error}. "
            "Free space there, set TMPDIR to another folder, or raise --memory. "
            "The shards are untouched."
        ) from None


class _Descriptor:
    """Closes with its last reference, so no thread can ever write to a number that was reused."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(prefix="gatherless-", dir=spill_folder()) as file:
            self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number)


class SpillFile:
    """A file that several threads append to. Raises `SpillFailed`."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        with _explained():
            self._descriptor: _Descriptor | None = _Descriptor()

    def put(self, value: Any) -> FilePiece:
        arrays: list[pickle.PickleBuffer] = []
        parts = [memoryview(pickle.dumps(value, 5, buffer_callback=arrays.append))]
        parts += [array.raw() for array in arrays]
        sizes = tuple(part.nbytes for part in parts)
        *starts, size = _starts(sizes)
        with self._lock:
            offset, self._size = self._size, self._size + size
        descriptor = self._open()
        with _explained():
            for start, part in zip(starts, parts, strict=True):
                done = 0
                while done < part.nbytes:
                    done += os.pwrite(descriptor.number, part[done:], offset + start + done)
        return FilePiece(self, offset, sizes)

    def read(self, offset: int, size: int) -> memoryview:
        descriptor = self._open()
        with _explained():
            if size < _MAPPED_BYTES:
                return memoryview(os.pread(descriptor.number, size, offset))
            before = offset % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(
                descriptor.number, before + size, access=mmap.ACCESS_READ, offset=offset - before
            )
            return memoryview(mapped)[before:]

    def close(self) -> None:
        self._descriptor = None

    def _open(self) -> _Descriptor:
        if (descriptor := self._descriptor) is None:
            raise ValueError("the spill file has been closed")
        return descriptor


@dataclass(frozen=True, slots=True)
class FilePiece:
    """Where a value's pickle lies, followed by the buffers of its arrays."""

    file: SpillFile
    offset: int
    sizes: tuple[int, ...]

    def load(self) -> Any:
        extents = list(zip(_starts(self.sizes), self.sizes, strict=False))
        data = self.file.read(self.offset, max(start + size for start, size in extents if size))
        pickled, *arrays = (data[start : start + size] for start, size in extents)
        return pickle.loads(pickled, buffers=arrays)


def _starts(sizes: tuple[int, ...]) -> list[int]:
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
