"""Lets a torchdata `StatefulDataLoader` and its copy share one saved position."""

from __future__ import annotations

import weakref
from typing import Any

from writer.libraries.private import Need

_STATE = Need("torchdata", "Indexing a StatefulDataLoader", "log the samples' own ids")


class StateLink:
    """Resumes the copy from the original's loaded state, and has its `state_dict` follow."""

    def __init__(self, original: Any, copy: Any) -> None:
        _STATE.check(original, "_get_iterator", "_iterator", "_initial_iter_for_state_dict")
        # A cycle would keep the workers alive.
        self._original, self._copy = weakref.ref(original), weakref.ref(copy)
        self._taken: Any = None
        self._get_iterator = copy._get_iterator
        vars(copy)["_get_iterator"] = self._start
        self.take_loaded_state()

    def take_loaded_state(self) -> None:
        original, copy = self._original(), self._copy()
        if original is None or copy is None:
            return
        # Asking for the state before an epoch moves it into an iterator, which waits unused.
        waiting = original._iterator if original._initial_iter_for_state_dict else None
        loaded = original.next_iter_state if waiting is None else waiting
        if loaded is not None and loaded is not self._taken:
            self._taken = loaded
            copy.load_state_dict(loaded if waiting is None else waiting.state_dict())

    def _start(self) -> Any:
        self.take_loaded_state()
        iterator = self._get_iterator()
        self._taken = None
        if (original := self._original()) is not None:
            original.next_iter_state, original._initial_iter_for_state_dict = None, False
            original._iterator = _CopysIterator(iterator)
        return iterator


class _CopysIterator:
    """Stands in for the original's iterator, to give the state of the copy's."""

    def __init__(self, iterator: Any) -> None:
        self.state_dict = iterator.state_dict

    def _reset(self, loader: Any) -> None:
        loader._iterator = loader._get_iterator()  # the original needs workers of its own
