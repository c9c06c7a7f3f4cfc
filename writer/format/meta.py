"""Reads from `meta` what says which evaluation it is, and not which process wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_A_PROCESS = re.compile(
    r"(local|global)?rank|host(name)?|node(name)?|machine|pod|ip|addr(ess)?|port|pid|process|worker"
    r"|device|gpu|cuda|cpu|mem(ory)?|shard|replica|seed|slurm|restarts?|resumed?|retr(y|ies)"
    r"|stage|[dtp]p|t|time(stamp)?|ts|date(time)?|clock|now|when|at|start(ed)?|created|elapsed|seconds|duration"
)
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d")
_UNIX_SECONDS = (1.5e9, 4e9)


def identifying(meta: Any, host: str) -> dict[str, str]:
    """Each value of `meta` as JSON, by its path, less those that describe a process.

    Those are told by their key, such as `local_rank`, or by holding the host's name or a time.

    >>> identifying({"model": {"lr": 0.1}, "local_rank": 1, "where": "node7"}, "node7")
    {'meta.model.lr': '0.1'}
    """
    return dict(_values("meta", meta, host))


def differing(described: Sequence[Mapping[str, str]]) -> Iterator[tuple[str, int, int]]:
    """Yields each key that has two values, and the positions of two mappings that show it."""
    first_with: dict[str, int] = {}
    said: set[str] = set()
    for position, values in enumerate(described):
        for key, value in values.items():
            first = first_with.setdefault(key, position)
            if described[first][key] != value and key not in said:
                said.add(key)
                yield key, first, position


def _values(path: str, value: Any, host: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if not any(_OF_A_PROCESS.fullmatch(word.lower()) for word in _WORD.findall(key)):
                yield from _values(f"{path}.{key}", inner, host)
    elif value is not None and not _is_host_or_time(value, host):
        yield path, json.dumps(value, sort_keys=True, ensure_ascii=False)


def _is_host_or_time(value: Any, host: str) -> bool:
    if isinstance(value, str):
        # A path may well hold a time, and still name a checkpoint.
        is_time = "/" not in value and _TIME_OF_DAY.search(value) is not None
        return is_time or host.partition(".")[0] == re.split("[.:]", value)[0]
    low, high = _UNIX_SECONDS
    return isinstance(value, int | float) and any(
        low * unit < value < high * unit for unit in (1, 1e3, 1e9)
    )
