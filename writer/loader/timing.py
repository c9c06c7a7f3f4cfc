"""Counts the time that this thread spends waiting for an `indexed` loader."""

from __future__ import annotations

import threading
import time
import weakref
from functools import cache
from typing import Any


class _Clock(threading.local):
    seconds = 0.0


waited = _Clock()


class TimedIterators:
    """Stands in for a loader's `_get_iterator`, so that the loader keeps its class."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)  # a cycle would keep its workers alive

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return TimedIterators, (self._loader(),)

    def __call__(self) -> Any:
        loader, began = self._loader(), time.perf_counter()
        iterator = type(loader)._get_iterator(loader)  # type: ignore[union-attr]
        iterator.__class__ = _timed(iterator.__class__)
        waited.seconds += time.perf_counter() - began  # starting the workers
        return iterator


@cache
def _timed(iterator_class: Any) -> type:
    def timed_next(iterator: Any) -> Any:
        began = time.perf_counter()
        try:
            return iterator_class.__next__(iterator)
        finally:
            waited.seconds += time.perf_counter() - began

    return type(iterator_class.__name__, (iterator_class,), {"__next__": timed_next})
