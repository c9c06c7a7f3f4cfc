"""The base of what takes the place of a loader, a sampler or an iterator."""

from typing import Any


class StandIn:
    """Has the attributes of `whole`, which frameworks read, as they do to set the epoch."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__"):  # unpickling asks before there is one
            raise AttributeError(name)
        return getattr(self.whole, name)
