"""Chooses an attempt's id, from the launch's token and how often it has opened that step."""

from __future__ import annotations

import os
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from writer.format.records import crc32
from writer.identity.attempt_id import job_token, job_token_if_any

_process = secrets.token_hex(6)
_counts: Counter[tuple[str, str]] = Counter()


class Open(NamedTuple):
    """An attempt's id and its launch's token, which is None if these ranks cannot learn it."""

    attempt: str
    launch: str | None
    is_repeat: bool = False  # these ranks have opened the step before


class OpenedAgain(Exception):
    """These ranks have opened the step before, as the attempt `earlier`."""

    def __init__(self, earlier: str) -> None:
        self.earlier = earlier


def next_open(
    step_path: str,
    world_size: int,
    writers: Sequence[int],
    *,
    attempt: str | None,
    rank_was_given: bool,
    may_repeat: bool,
) -> Open:
    """Raises `SetupError`, or `OpenedAgain` for a second open unless it `may_repeat`."""
    if attempt is not None and rank_was_given:  # such ranks may have been started one by one
        return Open(str(attempt), str(attempt))
    if world_size == 1:
        return Open(secrets.token_hex(6) if attempt is None else str(attempt), _process)
    if attempt is not None:
        return Open(str(attempt), job_token_if_any())
    token = job_token()
    # Each set of ranks is counted apart, since the other ranks miss what a subset evaluates.
    who = str(world_size) if len(writers) == world_size else crc32(repr(list(writers)).encode())
    prefix = f"{token}-{who}"
    if (before := _counts[step_path, prefix]) and not may_repeat and len(writers) > 1:
        raise OpenedAgain(f"{prefix}-{before}")
    _counts[step_path, prefix] += 1
    return Open(f"{prefix}-{before + 1}", token, is_repeat=before > 0)


def _reset_after_fork() -> None:
    global _process
    _process = secrets.token_hex(6)
    _counts.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
