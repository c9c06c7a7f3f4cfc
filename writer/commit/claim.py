"""Writes a process's first files: the attempt's place in the order, and its claim on a rank."""

from __future__ import annotations

import secrets
import socket
from contextlib import suppress

from writer.errors import SetupError, WriteError
from writer.format import paths
from writer.format.progress import read_progress
from writer.format.records import AttemptRecord, Start, encode_record, read_if_valid, read_sequence
from writer.format.storage import Folder


def claim_rank(
    attempt: Folder,
    rank: int,
    world_size: int,
    metrics: list[str],
    draws: int | None,
    *,
    id_was_given: bool,
) -> Start:
    """Write the start record. Raises `SetupError` if another process holds the rank."""
    try:
        return _claim(attempt, rank, world_size, metrics, draws, id_was_given)
    except OSError as error:
        raise WriteError(
            f"Could not write to {attempt.path}: {error}. Give a root that every rank can write to."
        ) from error


def _claim(
    attempt: Folder,
    rank: int,
    world_size: int,
    metrics: list[str],
    draws: int | None,
    id_was_given: bool,
) -> Start:
    start = Start(
        format=1 if draws is None else 2,  # an older aggregator would not check the draws
        rank=rank,
        world_size=world_size,
        sequence=_agree_on_sequence(attempt),
        host=socket.gethostname(),
        nonce=secrets.token_hex(6),
        metrics=metrics,
        draws=draws,
    )
    file = paths.record_file(rank, "start")
    try:
        attempt.create(file, encode_record(start))
    except FileExistsError:
        # This job's other ranks could now complete another job's attempt, so mark a conflict. If
        # the user gave the id, a whole attempt is far likelier to be an earlier run's good result.
        if not id_was_given or not read_progress(attempt, attempt.list().files).all_committed:
            with suppress(OSError):
                attempt.create(paths.record_file(rank, "conflict"), encode_record(start))
        holder = read_if_valid(attempt, file, Start)
        fix = "a new attempt=" if id_was_given else "its own torchrun or srun"
        raise SetupError(
            f"Another process{f' on {holder.host}' if holder else ''} has already claimed rank "
            f"{rank} of {attempt.path}. Give each process its own rank, and each rerun {fix}."
        ) from None
    return start


def _agree_on_sequence(attempt: Folder) -> int:
    """The attempt's sequence number, which the first rank to arrive records.

    It is one above the step's other attempts, as that rank saw them.
    """
    if record := read_if_valid(attempt, paths.ATTEMPT, AttemptRecord):
        return record.sequence
    step = attempt.parent
    others = (read_sequence(step / name) for name in step.list().folders if name != attempt.name)
    sequence = 1 + max((number for number in others if number is not None), default=0)
    try:
        attempt.create(paths.ATTEMPT, encode_record(AttemptRecord(sequence=sequence)))
    except FileExistsError:
        return read_sequence(attempt) or sequence
    return sequence
