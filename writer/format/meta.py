"""Reads from `meta` what says which evaluation it is, and not which process wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_A_PROCESS = re.compile(
    r"(local|global)?rank|host(name)?|node(name)?|machine|pod|ip|addr(ess)?|port|pid|process|worker"
    r"|device|gpu|cuda|cpu|mem(ory)?|shard|replica|seed|slurm|restarts?|resumed?|retr(y|ies)"
    r"|stage|[dtp]p|t|time(stamp)?|ts|date(time)?|clock|now|when|at|start(ed)?|created|elapsed|seconds|duration"
)
# Whole keys only, since `lora_rank` and `time_steps` are settings.
_OF_A_LAUNCH = re.compile(
    r"(host|node|machine|pod|process|worker|device|gpu|job)_?(name|id)?|(master_)?(ip|addr(ess)?|port)"
    r"|pid|slurm.*|(restarts?|resumed?|retr(y|ies))(_count|_from)?|ts|now|when|elapsed"
    r"|((start|launch|wall)_)?(time(stamp)?|date(time)?|clock)|(started|created)(_at)?"
)
_OF_A_SHARE = re.compile(r"batch(es|size)?|bs|samples|examples|rows|items|local|offset")
_NUMBERED = r"(?i)((?:rank|worker|proc|process|shard|gpu|cuda)[-_:= ]?)0*{}(?!\d)"
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d")
_UNIX_SECONDS = (1.5e9, 4e9)
_MONTH = 30 * 86400


def identifying(meta: Any, host: str) -> dict[str, str]:
    """Each value of `meta` as JSON, by its path, less those that describe a process.

    Those are told by their key, such as `local_rank`, or by holding the host's name or a time.

    >>> identifying({"model": {"lr": 0.1}, "local_rank": 1, "where": "node7"}, "node7")
    {'meta.model.lr': '0.1'}
    """
    return dict(_values("meta", meta, _is_of_a_process, host, _UNIX_SECONDS))


def identifying_job(meta: Any, host: str, written_at: float) -> dict[str, str]:
    """As `identifying`, but leaves out only what a restart of the same job would change.

    >>> identifying_job({"seed": 2_000_000_000, "lora_rank": 8, "pid": 7}, "node7", 1.7e9)
    {'meta.seed': '2000000000', 'meta.lora_rank': '8'}
    """
    times = (written_at - _MONTH, written_at + _MONTH)
    return dict(_values("meta", meta, _is_of_a_launch, host, times))


def without_own_ranks(metas: Mapping[int, dict[str, str]]) -> dict[int, dict[str, str]]:
    """Makes values equal that differ only in naming their own rank, as `logs/rank0.txt` does."""
    found = {rank: dict(meta) for rank, meta in metas.items()}
    for key, _, _ in differing(list(metas.values())):
        ranks = [rank for rank, meta in metas.items() if key in meta]
        values = {re.sub(_NUMBERED.format(rank), r"\1N", metas[rank][key]) for rank in ranks}
        if len(values) == 1:
            for rank in ranks:
                found[rank][key] = min(values)
    return found


def counts_a_share(path: str, value: str) -> bool:
    """Tells whether a value counts a rank's part of the work, as `n_batches` does."""
    words = _words(path.rpartition(".")[2])
    return value.isdigit() and any(map(_OF_A_SHARE.fullmatch, words))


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


def _words(key: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(key)]


def _is_of_a_process(key: str) -> bool:
    return any(map(_OF_A_PROCESS.fullmatch, _words(key)))


def _is_of_a_launch(key: str) -> bool:
    return _OF_A_LAUNCH.fullmatch("_".join(_words(key))) is not None


def _values(
    path: str, value: Any, skips: Callable[[str], bool], host: str, times: tuple[float, float]
) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if not skips(key):
                yield from _values(f"{path}.{key}", inner, skips, host, times)
    elif value is not None and not _is_host_or_time(value, host, times):
        yield path, json.dumps(value, sort_keys=True, ensure_ascii=False)


def _is_host_or_time(value: Any, host: str, times: tuple[float, float]) -> bool:
    if isinstance(value, str):
        # A path may well hold a time, and still name a checkpoint.
        is_time = "/" not in value and _TIME_OF_DAY.search(value) is not None
        return is_time or host.partition(".")[0] == re.split("[.:]", value)[0]
    low, high = times
    return isinstance(value, int | float) and any(
        low * unit < value < high * unit for unit in (1, 1e3, 1e9)
    )
