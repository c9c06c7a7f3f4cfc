"""The releases of each training library that work, and a warning for the others.

Versions are read from modules that are loaded already, so nothing here imports a library.
"""

from __future__ import annotations

import re
import sys
import warnings
from typing import NamedTuple


class Supported(NamedTuple):
    """The releases from `oldest` up to, and not including, the major release `below`."""

    oldest: tuple[int, int]
    below: int

    def __str__(self) -> str:
        return f">={self.oldest[0]}.{self.oldest[1]},<{self.below}"


_LIGHTNING = Supported((2, 2), 3)
SUPPORTED = {
    "torch": Supported((2, 4), 3),
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": Supported((4, 57), 6),
    "accelerate": Supported((1, 3), 2),
}

_warned: set[str] = set()


def version_of(library: str) -> str:
    """A loaded library's version, or "" if it is not loaded or does not say."""
    return str(getattr(sys.modules.get(library), "__version__", ""))


def is_outside_range(library: str) -> bool:
    """Whether a loaded library is known to be too old or too new.

    Only the first two numbers count, since vendors add to them: `2.6.0a0+df5bbc0.nv24.12`.
    """
    found = re.match(r"v?(\d+)\.(\d+)", version_of(library))
    oldest, below = SUPPORTED[library]
    return found is not None and not oldest <= (int(found[1]), int(found[2])) < (below, 0)


def warn_of_versions(*libraries: str) -> None:
    """Warns, once in a process, of each library that is loaded and outside its range."""
    for library in libraries:
        if library in SUPPORTED and library not in _warned and is_outside_range(library):
            _warned.add(library)
            warnings.warn(
                f"Gatherless supports {library}{SUPPORTED[library]}, but this is "
                f"{version_of(library)}. It carries on, untested. Check a result against a plain "
                "run, or use a supported release.",
                stacklevel=3,
            )
