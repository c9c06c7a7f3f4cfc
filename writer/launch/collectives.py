"""Reads how many collectives this process's groups have run. Reading that is no collective.

All of it is private to torch, so whatever cannot be read is left out.
"""

from __future__ import annotations

import json
import sys
import threading
from contextlib import suppress
from typing import Any

from writer.format.records import crc32
from writer.launch.rank import process_group


def count_operations() -> dict[str, int]:
    """Each group's count. It may include `send` and `recv`, which move it on two ranks only."""
    counts = {}
    for key, (group, _) in _groups().items():
        with suppress(Exception):
            counts[key] = int(group._get_sequence_number_for_group())
    return counts


def count_collectives(operations: dict[str, int]) -> dict[str, tuple[int, int]]:
    """The least and the most of each group's `operations` that all its ranks run before this point.

    The two differ when another thread runs collectives, as an asynchronous checkpoint does.
    """
    counts: dict[str, tuple[int, int]] = {}
    recorded = None
    for key, (group, backend) in _groups().items():
        with suppress(Exception):
            total = operations[key]
            # Older releases count NCCL's batched sends as a collective.
            if total == 0 or (backend == "nccl" and sys.modules["torch"].__version__ >= "2.7"):
                counts[key] = total, total
            elif "nccl" not in backend:
                recorded = _recorded_collectives() if recorded is None else recorded
                if recorded[group.group_name][1] <= total:  # or it is of a group that has gone
                    counts[key] = recorded[group.group_name]
    return counts


def count_store_keys() -> int | None:
    """How many keys the process group's store has, or None if it does not say within a second."""
    counts: list[int] = []

    def ask() -> None:
        with suppress(Exception):
            if distributed := process_group():
                counts.append(distributed.distributed_c10d._get_default_store().num_keys())

    with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(1)
    return counts[0] if counts else None


def _groups() -> dict[str, tuple[Any, str]]:
    """This process's groups and their backends, under keys that all their ranks share."""
    with suppress(Exception):
        if distributed := process_group():
            world = distributed.distributed_c10d._world
            return {
                f"{group.group_name}-{crc32(repr(sorted(ranks)).encode())}": (
                    group,
                    str(world.pg_map[group][0]),
                )
                for group, ranks in list(world.pg_group_ranks.items())
                if len(ranks) > 1
            }
    return {}


def _recorded_collectives() -> dict[str, tuple[int, int]]:
    """The numbers of each group's last collective on this thread, and on any.

    For gloo, only the flight recorder tells them from sends.
    """
    last: dict[str, tuple[int, int]] = {}
    with suppress(Exception):
        trace = sys.modules["torch"]._C._distributed_c10d._dump_fr_trace_json(True, False)
        thread = str(threading.get_ident())
        for entry in json.loads(trace)["entries"]:
            if not entry["is_p2p"]:
                name, number = entry["process_group"][0], int(entry["collective_seq_id"])
                ours = number if entry["thread_id"] == thread else last.get(name, (0, 0))[0]
                last[name] = min(ours, number), number
        return last
    return {}
