"""What earlier format versions stored, and this one does not. It is only ever read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

# The task under which version 2 stored classification whose rows of scores differ in length.
RENAMED_TASKS = {"multiple_choice": "classification"}

# Version 2 kept a worker's files in the attempt's own folder.
WorkerFileKind = Literal["shard", "commit", "void"]
_ENDINGS: dict[WorkerFileKind, str] = {
    "shard": "parquet",
    "commit": "commit.json",
    "void": "void.json",
}
WORKER_FILE = re.compile(r"worker-([0-9a-f]{12})\.(\d{6,9})\.(parquet|commit\.json|void\.json)")


def version_2_file(worker: str, number: int, kind: WorkerFileKind) -> str:
    return f"worker-{worker}.{number:06d}.{_ENDINGS[kind]}"


def version_2_files(files: Iterable[str]) -> dict[WorkerFileKind, set[tuple[str, int]]]:
    """Finds the worker and the number of each file that version 2 kept in the attempt's folder."""
    found: dict[str, set[tuple[str, int]]] = {ending: set() for ending in _ENDINGS.values()}
    for match in filter(None, map(WORKER_FILE.fullmatch, files)):
        found[match[3]].add((match[1], int(match[2])))
    return {kind: found[ending] for kind, ending in _ENDINGS.items()}


class LaunchHistory(Struct, frozen=True, kw_only=True):
    """What version 2 stored of a rank's launch and retries, as `origin` in its start record."""

    process: str
    launch: dict[str, str] = {}
    number: int = 0
    unfinished: list[int] = []
    unexplained: list[int] = []
    store_grew: bool = False
    changed: list[str] = []

    @property
    def token(self) -> str:
        return self.launch.get("token", self.process)


def rank_that_retried_alone(histories: Mapping[int, LaunchHistory]) -> int | None:
    """Finds a rank that opened the step again, though another had finished the earlier try."""
    for rank, history in histories.items():
        last = history.number - 1
        is_retry = last in history.unexplained and not (history.changed or history.store_grew)
        if is_retry and any(last not in other.unfinished for other in histories.values()):
            return rank
    return None
