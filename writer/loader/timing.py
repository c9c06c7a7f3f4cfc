"""Counts the time that this thread spends waiting for an `indexed` loader.

The figure is optional, so a loader without DataLoader's private `_get_iterator` runs untimed.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from writer.loader.stand_in import StandIn


class _WaitingTime(threading.local):
    seconds = 0.0


waited = _WaitingTime()


def time_iterators(loader: Any) -> Any:
    """Makes the iterators of `loader` add to `waited`, and returns it. It keeps its class."""
    if hasattr(type(loader), "_get_iterator"):
        reference = weakref.ref(loader)  # a cycle would keep its workers alive
        vars(loader).update(
            _get_iterator=partial(_TimedIterator, reference),
            __reduce_ex__=partial(_reduce_without_overrides, reference),
        )
    return loader


class _TimedIterator(StandIn):
    def __init__(self, reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> None:
        super().__init__(_timed(type(reference())._get_iterator, reference(), *args, **kwargs))

    def __iter__(self) -> _TimedIterator:
        return self

    def __next__(self) -> Any:
        return _timed(next, self.whole)

    def __len__(self) -> int:
        return len(self.whole)


def _timed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    began = time.perf_counter()
    try:
        return call(*args, **kwargs)
    finally:
        waited.seconds += time.perf_counter() - began


def _reduce_without_overrides(reference: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    """Gives a copy of the loader overrides of its own. The original's would iterate over that."""
    plain = object.__new__(type(reference()))
    vars(plain).update(vars(reference()))
    del plain._get_iterator, plain.__reduce_ex__
    return time_iterators, (plain,)
