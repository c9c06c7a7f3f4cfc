"""Counts the time that this thread spends waiting for an `indexed` loader.

The figure is optional, so a loader or an iterator that cannot be timed runs untimed.
"""

from __future__ import annotations

import inspect
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any


class _WaitingTime(threading.local):
    seconds = 0.0


waited = _WaitingTime()


def time_iterators(loader: Any) -> Any:
    """Makes the iterators of `loader` add to `waited`, if that is possible, and returns it.

    It overrides DataLoader's private `_get_iterator` on the object, so the loader keeps its class.
    """
    if inspect.isfunction(inspect.getattr_static(type(loader), "_get_iterator", None)):
        reference = weakref.ref(loader)  # a cycle would keep its workers alive
        vars(loader).update(
            _get_iterator=partial(_get_timed_iterator, reference),
            __reduce_ex__=partial(_reduce_without_overrides, reference),
        )
    return loader


def _get_timed_iterator(reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    loader, began = reference(), time.perf_counter()
    iterator = type(loader)._get_iterator(loader, *args, **kwargs)
    with suppress(Exception):  # as a generator or another C type does, a class may refuse this
        if not hasattr(iterator, "_adds_to_waited"):  # a loader may return one iterator again
            iterator.__class__ = _timed_subclass(iterator.__class__)
        waited.seconds += time.perf_counter() - began  # starting the workers
    return iterator


def _reduce_without_overrides(reference: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    """Gives a copy of the loader overrides of its own. The original's would iterate over that."""
    loader = reference()
    plain = object.__new__(type(loader))
    vars(plain).update(vars(loader))
    del plain._get_iterator, plain.__reduce_ex__
    return time_iterators, (plain,)


@cache
def _timed_subclass(iterator_class: Any) -> type:
    def timed_next(iterator: Any) -> Any:
        began = time.perf_counter()
        try:
            return iterator_class.__next__(iterator)
        finally:
            waited.seconds += time.perf_counter() - began

    # With no slots of its own, it has the layout of its base, which assigning `__class__` needs.
    members = {"__next__": timed_next, "__slots__": (), "_adds_to_waited": True}
    return type(iterator_class.__name__, (iterator_class,), members)
