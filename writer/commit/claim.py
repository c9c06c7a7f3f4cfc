"""Writes a process's first files: the attempt's place in the order, and its claim on a rank."""

from __future__ import annotations

import secrets
import socket
import time
from contextlib import suppress
from typing import NoReturn

from writer.commit.announcer import Announcer
from writer.errors import SetupError, WriteError
from writer.format import paths
from writer.format.progress import ONE_EVALUATION_A_STEP, read_progress
from writer.format.records import (
    AttemptRecord,
    Record,
    Stamped,
    Start,
    encode_record,
    read_if_valid,
    replace_record,
)
from writer.format.standing import next_sequence, note_sequence, places_in, read_place
from writer.identity.opens import Open
from writer.storage.folder import Folder

TICKET_LOOKS = 50


def claim_rank(
    attempt: Folder,
    opened: Open,
    rank: int,
    world_size: int,
    metrics: list[str],
    draws: int | None,
    *,
    size: int | None,
    id_was_given: bool,
    relies_on_weights: bool,
) -> Start:
    """Write the start record. Raises `SetupError` if another process holds the rank."""
    file = paths.record_file(rank, "start")
    try:
        if id_was_given:
            _refuse_if_finished_by_fewer(attempt, rank)
        start = Start(
            rank=rank,
            world_size=world_size,
            sequence=_agree_on_sequence(attempt, opened.launch or opened.attempt),
            host=socket.gethostname(),
            nonce=secrets.token_hex(6),
            metrics=metrics,
            draws=draws,
            size=size,
            launch=opened.launch,
            relies_on_weights=relies_on_weights,
        )
        is_ours = _create_if_absent(attempt, file, start)
    except OSError as error:
        raise WriteError(
            f"Could not write to {attempt.path}: {error}. Give a root that every rank can write to."
        ) from error
    if is_ours:
        return start
    with suppress(OSError):
        if _may_have_joined(attempt, start):
            _withdraw(attempt, paths.record_file(rank, "conflict"), start)
    holder = read_if_valid(attempt, file, Start)
    fix = "a new attempt=" if id_was_given else "its own torchrun or srun"
    raise SetupError(
        f"Another process{f' on {holder.host}' if holder else ''} has already claimed rank "
        f"{rank} of {attempt.path}. Give each process its own rank, and each rerun {fix}."
    )


def refuse_second_open(earlier: Folder, rank: int | None) -> NoReturn:
    """Raises `SetupError`. A `rank` that wrote to the earlier attempt also withdraws that.

    A peer may have skipped the first evaluation, and have put its second there.
    """
    with suppress(OSError):
        if rank is not None and earlier.list().files:
            _withdraw(earlier, paths.record_file(rank, "reopened"), Stamped())
    raise SetupError(
        f"This job has opened {earlier.parent.path} before, and nothing shows that all its ranks "
        f"are at the same evaluation, so the earlier one is withdrawn. {ONE_EVALUATION_A_STEP} "
        "A model whose parameters are all sharded cannot be compared."
    ) from None


def _may_have_joined(attempt: Folder, refused: Start) -> bool:
    """Tells whether other ranks of the refused process's job may have joined this attempt."""
    progress = read_progress(attempt, attempt.list().files)
    launches = {start.launch_token for start in progress.starts.values()}
    if progress.world_size == 1:
        return False
    return refused.launch is None or len(launches) != 1 or bool(launches & {None, refused.launch})


def _withdraw(attempt: Folder, file: str, record: Record) -> None:
    attempt.create(file, encode_record(record))
    Announcer(attempt).close()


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


def _agree_on_sequence(attempt: Folder, launch: str) -> int:
    """The attempt's sequence number, which the first rank to arrive records."""
    if record := read_if_valid(attempt, paths.ATTEMPT, AttemptRecord):
        return record.sequence
    record = AttemptRecord(sequence=next_sequence(attempt), launch=launch)
    if _create_if_absent(attempt, paths.ATTEMPT, record):
        note_sequence(attempt, record.sequence)
        return record.sequence
    place = read_place(attempt)
    return (place and place.sequence) or record.sequence


def become_newest(attempt: Folder) -> bool:
    """Puts a resumable attempt after its step's others, and tells whether this call did that."""
    places = places_in(attempt.parent)
    ours = place.sequence if (place := places.pop(attempt.name, None)) else None
    if ours is not None and all(ours > (other.sequence or 0) for other in places.values()):
        return False
    record = AttemptRecord(sequence=next_sequence(attempt))
    if place:
        # Workers that start together take a ticket, since a bucket limits the writes to one object.
        newest = max((other.sequence or 0 for other in places.values()), default=0)
        leases, turn = attempt / paths.LEASES, 0
        while not _create_if_absent(leases, f"newest-{newest}.{turn}.json", Stamped()):
            turn += 1  # in case its holder has died
            for _ in range(TICKET_LOOKS):
                if read_place(attempt) != place:
                    return False
                time.sleep(0.1)
        replace_record(attempt, paths.ATTEMPT, record)
    elif not _create_if_absent(attempt, paths.ATTEMPT, record):
        return False
    note_sequence(attempt, record.sequence)
    return True
