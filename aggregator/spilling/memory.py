"""How much memory the aggregator may use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from writer.errors import InputError

MIB = 1 << 20
# The interpreter, its libraries, and what the allocators have not yet given back.
_PROCESS_BYTES = 200 * MIB
# This much is never refused, however low the limit. An AUROC too small for ranges fits in it.
_TRIFLE_BYTES = 200 * MIB
_UNKNOWN_MACHINE_BYTES = 8 << 30
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


class TooLarge(InputError):
    """Some work needs all its rows in memory, and they do not fit."""


@dataclass(frozen=True)
class Memory:
    """A limit on the process's bytes. With None, it follows the machine or the container."""

    limit: int | None = None

    @staticmethod
    def parse(size: object, name: str = "memory=") -> Memory:
        """Reads a number of bytes, or a text such as `2GiB`. Raises `InputError`."""
        if size is None:
            return Memory()
        limit = 0.0
        if isinstance(size, int | float) and not isinstance(size, bool):
            limit = size
        elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
            number, prefix, binary, byte = match.groups()
            # A lone letter is a power of 1024, as for Slurm and Docker.
            base = 1000 if byte and not binary else 1024
            limit = float(number) * base ** " kmgt".index((prefix or " ").lower())
        if not 1024 <= limit < 2**63:
            raise InputError(f"{name} must be a size such as 2GiB or 500MB, but is {size!r}.")
        return Memory(int(limit))

    @property
    def budget(self) -> int:
        """The bytes of data that work by ranges may hold. With no limit, the job needs some too."""
        return _for_data(self.limit or available_bytes() // 2)

    @property
    def spills_past(self) -> int:
        """The estimate past which work that can spill does. It leaves room for that to be wrong."""
        return _for_data((self.limit or available_bytes()) // 2)

    def has_room(self, nbytes: float) -> bool:
        """Tells whether work that cannot spill may take this much."""
        return nbytes <= max(_TRIFLE_BYTES, _for_data(self._most))

    def require_room(self, nbytes: float, why: str) -> None:
        """Raises `TooLarge`, whose message begins with `why`, unless `has_room`."""
        if not self.has_room(nbytes):
            limit = "--memory is" if self.limit else "this machine or container can spare"
            raise TooLarge(
                f"{why} That needs about {in_units(nbytes + _PROCESS_BYTES)}, and {limit} "
                f"{in_units(self._most)}. Run it again with a larger --memory."
            )

    @property
    def _most(self) -> int:
        return self.limit or available_bytes() * 9 // 10


def _for_data(limit: int) -> int:
    return max(limit - _PROCESS_BYTES, limit // 4)


def in_units(nbytes: float) -> str:
    power = min(4, max(1, (int(nbytes).bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:,.4g} {' KMGT'[power]}iB"


@cache
def available_bytes() -> int:
    """The machine's memory, or the lowest limit of a control group that this process is in."""
    machine = _UNKNOWN_MACHINE_BYTES
    with suppress(AttributeError, ValueError, OSError):
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *group_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def group_limits(membership: Path, mount: Path) -> Iterator[int]:
    """Yields the limits of our control groups and of those above them, in versions 1 and 2."""
    lines: list[str] = []
    with suppress(OSError, ValueError):
        lines = membership.read_text().splitlines()
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        top, names = mount, ["memory.max", "memory.high"]
        if controllers:
            if "memory" not in controllers.split(","):
                continue
            top, names = mount / "memory", ["memory.limit_in_bytes"]
        # A container may see its own group at the top, under a path that is the host's.
        own = Path(group.lstrip("/"))
        for file in (top / folder / name for folder in (own, *own.parents) for name in names):
            with suppress(OSError, ValueError):  # it is absent, or says "max"
                yield int(file.read_text())
