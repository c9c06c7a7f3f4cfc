"""Writes shards as one rank's attempt, which appears whole or not at all."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
import pyarrow as pa

from writer.errors import WriteError
from writer.format import paths
from writer.format.columns import INDEX
from writer.format.hiding import say_what_is_hidden
from writer.format.notices import post_notices
from writer.format.records import (
    AttemptRecord,
    Layout,
    Marker,
    Shard,
    Start,
    crc32,
    encode_record,
)
from writer.format.result import identity_of
from writer.format.shards import encode_shard
from writer.format.standing import next_sequence, note_sequence
from writer.storage.folder import Folder


def commit(
    step: Folder, tables: Iterable[Mapping[str, pa.Array]], layout: Layout, size: int | None
) -> Folder:
    """Writes a shard for each table, then commits. Returns the attempt's folder.

    A folder with no record is no attempt. So the marker is the first record, and until it is
    there, nothing shows and nothing is superseded.
    """
    nonce = secrets.token_hex(6)
    attempt, marker_file = step / f"import-{nonce}", paths.record_file(0, "marker")
    shards: list[Shard] = []
    try:
        for columns in tables:
            rows = len(columns[INDEX])
            data, file = (
                encode_shard(columns, [rows], layout),
                paths.shard_file(0, nonce, len(shards)),
            )
            held = sum(column.nbytes for column in columns.values())
            shards.append(Shard(file, rows, len(data), crc32(data), held))
            with attempt.replace(file) as stream:
                stream.write(data)
        sequence = next_sequence(attempt)
        start = Start(
            rank=0,
            world_size=1,
            sequence=sequence,
            host=socket.gethostname(),
            nonce=nonce,
            size=size,
        )
        name, number, _ = identity_of(attempt)
        marker = Marker(
            **msgspec.structs.asdict(start),
            name=name,
            step=number,
            attempt=attempt.name,
            layout=layout,
            shards=shards,
        )
        attempt.create(marker_file, encode_record(marker))
    except BaseException as error:
        with suppress(OSError):
            for file in (marker_file, *(shard.file for shard in shards)):
                attempt.delete(file)
        for folder in (attempt, step, step.parent):
            folder.delete_if_empty()
        if not isinstance(error, OSError):
            raise
        raise WriteError(
            f"Could not write to {attempt.path}: {error}. Check the space and permissions there."
        ) from error
    with suppress(OSError):  # the marker says all that these do
        record = AttemptRecord(sequence=sequence)
        attempt.create(paths.ATTEMPT, encode_record(record))
        attempt.create(paths.record_file(0, "start"), encode_record(start))
    note_sequence(attempt, sequence)
    post_notices(attempt)
    say_what_is_hidden(attempt)
    return attempt
