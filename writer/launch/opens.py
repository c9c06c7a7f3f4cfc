"""Counts this process's opens of each step, and remembers how they ended.

The count is part of an attempt's id, so it drifts when one rank retries or skips an evaluation.
The `Origin` in a rank's records lets the aggregator see that.
"""

from __future__ import annotations

import os
import secrets
import socket
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from writer.format.meta import differing, identifying
from writer.format.records import Origin, crc32
from writer.launch.attempt_id import job_token, launch_ids
from writer.launch.collectives import count_collectives, count_operations, count_store_keys
from writer.launch.rank import process_group

_process = secrets.token_hex(6)
_opens: dict[tuple[str, str], list[Open]] = {}


class Open:
    """One opening of a Writer by this process, which has the id `attempt`."""

    def __init__(
        self, attempt: str, meta: Any, launch: dict[str, str], earlier: Sequence[Open] | None = None
    ) -> None:
        """`earlier` has the opens that the id counts, and is None if it counts none."""
        self.attempt, self._launch = attempt, launch
        self._earlier, self._number = earlier or (), 0 if earlier is None else len(earlier) + 1
        self._meta = identifying(meta, socket.gethostname()) if self._number else {}
        self._operations = self._operations_at_end = count_operations() if launch else {}
        self._collectives = count_collectives(self._operations) if self._operations else {}
        # The ranks of a process group are one job, whichever programs they run.
        self._program = _program_name() if self._number and not process_group() else ""
        self._finished = False
        self._changed: list[str] = []
        self._keys_at_end: int | None = None
        self._store_grew = False
        if earlier:
            if (keys := earlier[-1]._keys_at_end) is not None:
                self._store_grew = (count_store_keys() or 0) > keys
            self._changed = [key for key, _, _ in differing([earlier[-1]._meta, self._meta])]

    def end(self, *, finished: bool) -> None:
        """Notes whether the program came to the end of this evaluation, or met an exception."""
        self._finished = finished
        if self._number:
            self._operations_at_end = count_operations()
            if not finished and self._operations:  # the ranks may agree through it what comes next
                self._keys_at_end = count_store_keys()

    def origin(self) -> Origin:
        opens = [*self._earlier[: max(0, self._number - 1)], self]
        pairs = list(pairwise(opens))
        now = count_operations() if self._collectives else {}
        return Origin(
            process=_process,
            program=self._program,
            launch=self._launch,
            number=self._number,
            unfinished=[before._number for before, _ in pairs if not before._finished],
            unexplained=[
                before._number
                for before, after in pairs
                if not (before._finished or after._has_met_since(before))
                and (after is self or not after._changed)
            ],
            has_met=bool(pairs) and self._has_met_since(opens[-2]),
            store_grew=self._store_grew,
            changed=self._changed,
            collectives={
                key: (least, most + now[key] - self._operations[key])
                for key, (least, most) in self._collectives.items()
                if now.get(key, -1) >= self._operations[key]
            },
        )

    def _has_met_since(self, before: Open) -> bool:
        then = before._operations_at_end
        return any(count != then.get(key, 0) for key, count in self._operations.items())


def next_open(
    step_path: str,
    world_size: int,
    writers: Sequence[int],
    meta: Any,
    *,
    attempt: str | None,
    rank_was_given: bool,
) -> Open:
    """Chooses the attempt's id, unless one is given. Raises `SetupError`."""
    if attempt is not None:
        # Ranks that are numbered by hand may belong to any number of launches.
        return Open(str(attempt), meta, {} if rank_was_given or world_size == 1 else launch_ids())
    if world_size == 1:
        # Not counted, or a rank that evaluates alone would fall out of step with the others.
        return Open(secrets.token_hex(6), meta, {})
    token = job_token()
    # Each set of ranks is counted apart, since the other ranks miss what a subset evaluates.
    who = str(world_size) if len(writers) == world_size else crc32(repr(list(writers)).encode())
    opens = _opens.setdefault((step_path, f"{token}-{who}"), [])
    opens.append(Open(f"{token}-{who}-{len(opens) + 1}", meta, {"token": token}, opens))
    return opens[-1]


def _program_name() -> str:
    return os.path.basename(sys.argv[0] if sys.argv else "").encode(errors="replace").decode()


def _reset_after_fork() -> None:
    global _process
    _process = secrets.token_hex(6)
    _opens.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
