"""Replaces attributes of a framework's objects for a while."""

from __future__ import annotations

from typing import Any


class Replaced:
    """Sets attributes of `owner` until `undo`, or the end of a `with` block.

    It can be pickled, as it is when a loader's workers are given something that holds the trainer.
    """

    def __init__(self, owner: Any, **values: Any) -> None:
        self._owner, self._names = owner, list(values)
        self._before = {name: vars(owner)[name] for name in values if name in vars(owner)}
        vars(owner).update(values)

    def undo(self, *_: object) -> None:
        for name in self._names:
            del vars(self._owner)[name]
        vars(self._owner).update(self._before)

    def __enter__(self) -> None:
        pass

    __exit__ = undo
