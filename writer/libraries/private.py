"""Reads the parts of a library that it may move in any release.

A part that the answer depends on is read through `Need`, at the point that needs it. One that only
adds a note or a timing is left out where it is missing.
"""

from __future__ import annotations

from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

from writer.errors import SetupError
from writer.libraries.versions import SUPPORTED, is_outside_range, version_of


class Need(NamedTuple):
    """A `feature` that depends on private parts of `library`, and what to do `instead` of it."""

    library: str
    feature: str
    instead: str

    def get(self, owner: Any, path: str) -> Any:
        """The attribute of `owner` at a dotted `path`. Raises `SetupError` if it has moved."""
        try:
            return attrgetter(path)(owner)
        except AttributeError as error:
            name = getattr(owner, "__name__", type(owner).__name__)
            raise self.missing(f"{name}.{path}") from error

    def check(self, owner: Any, *paths: str) -> None:
        for path in paths:
            self.get(owner, path)

    def load(self, module: str, name: str) -> Any:
        """`from module import name`. Raises `SetupError` if either has moved."""
        try:
            return self.get(import_module(module), name)
        except ImportError as error:
            raise self.missing(module) from error

    def missing(self, part: str) -> SetupError:
        library = self.library
        if library in SUPPORTED and is_outside_range(library):
            release = f"{library}{SUPPORTED[library]}"
        else:
            release = f"an earlier release of {library}"
        installed = f"{library} {version_of(library)}".strip()
        return SetupError(
            f"{self.feature} needs {part}, which {installed} does not have. "
            f"Use {release}, or {self.instead}."
        )
