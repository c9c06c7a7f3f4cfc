"""Writes a process's first files: the attempt's place in the order, and its claim on a rank."""

from __future__ import annotations

import secrets
import socket
from typing import Any

from writer.commit.announcer import Announcer
from writer.commit.second_claim import record_second_claim
from writer.errors import SetupError, WriteError
from writer.format import paths
from writer.format.records import (
    AttemptRecord,
    Origin,
    Record,
    Start,
    encode_record,
    next_sequence,
    read_if_valid,
    read_sequence,
    replace_record,
)
from writer.format.storage import Folder


def claim_rank(
    attempt: Folder,
    rank: int,
    world_size: int,
    metrics: list[str],
    draws: int | None,
    *,
    size: int | None,
    origin: Origin,
    meta: Any,
    id_was_given: bool,
) -> Start:
    """Write the start record. Raises `SetupError` if another process holds the rank."""
    file = paths.record_file(rank, "start")
    try:
        if id_was_given:
            _refuse_if_finished_by_fewer(attempt, rank)
        start = Start(
            format=1 if draws is None else 2,  # an older aggregator would not check the draws
            rank=rank,
            world_size=world_size,
            sequence=_agree_on_sequence(attempt),
            host=socket.gethostname(),
            nonce=secrets.token_hex(6),
            metrics=metrics,
            draws=draws,
            origin=origin,
            size=size,
        )
        is_ours = _create_if_absent(attempt, file, start)
    except OSError as error:
        raise WriteError(
            f"Could not write to {attempt.path}: {error}. Give a root that every rank can write to."
        ) from error
    if is_ours:
        return start
    record_second_claim(attempt, start, meta, id_was_given=id_was_given)
    Announcer(attempt).close()  # that may have withdrawn a result
    holder = read_if_valid(attempt, file, Start)
    fix = "a new attempt=" if id_was_given else "its own torchrun or srun"
    raise SetupError(
        f"Another process{f' on {holder.host}' if holder else ''} has already claimed rank "
        f"{rank} of {attempt.path}. Give each process its own rank, and each rerun {fix}."
    )


def _refuse_if_finished_by_fewer(attempt: Folder, rank: int) -> None:
    """Keeps a rerun's extra ranks, whose claims would succeed, from spoiling a finished attempt."""
    first = read_if_valid(attempt, paths.record_file(0, "marker"), Start)
    if first and first.world_size <= rank:
        committed = paths.ranks_with("marker", attempt.list().files)
        if len(committed) >= first.world_size:
            raise SetupError(
                f"{attempt.path} has been finished by a job of world size {first.world_size}. "
                "Give each rerun a new attempt=."
            )


def _create_if_absent(attempt: Folder, file: str, record: Record) -> bool:
    try:
        attempt.create(file, encode_record(record))
    except FileExistsError:
        return False
    return True


def _agree_on_sequence(attempt: Folder) -> int:
    """The attempt's sequence number, which the first rank to arrive records.

    It is one above the step's other attempts, as that rank saw them.
    """
    if record := read_if_valid(attempt, paths.ATTEMPT, AttemptRecord):
        return record.sequence
    sequence = next_sequence(attempt)
    if _create_if_absent(attempt, paths.ATTEMPT, AttemptRecord(sequence=sequence)):
        return sequence
    return read_sequence(attempt) or sequence


def become_newest(attempt: Folder) -> None:
    """Puts a resumable attempt after its step's others, since the one opened last is the newest."""
    record, sequence = (
        read_if_valid(attempt, paths.ATTEMPT, AttemptRecord),
        next_sequence(attempt),
    )
    if record is None or record.sequence < sequence:
        replace_record(attempt, paths.ATTEMPT, AttemptRecord(sequence=sequence))
