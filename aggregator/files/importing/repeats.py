"""Decides which records stay, where several have one id and one draw."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import Chunk
from aggregator.files.importing.survey import Survey
from aggregator.pipeline.dedup import Selection
from writer.errors import InputError
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import is_target
from writer.format.messages import some_of
from writer.format.records import Layout

Keep: TypeAlias = Literal["first", "last"] | None


def first_copies(selection: Selection, rows: int) -> Array:
    """For each record, the first one with its id and draw, or -1 if it is the only one."""
    first_copy = np.full(rows, -1)
    first_copy[selection.dropped] = first_copy[selection.originals] = selection.originals
    return first_copy


def rows_to_store(first_copy: Array, keep: Keep) -> Array:
    """Marks the rows to store. With no `keep`, that is all."""
    stored = np.ones(len(first_copy), bool)
    if keep:
        copies = np.flatnonzero(first_copy >= 0)[:: 1 if keep == "first" else -1]
        stored[copies] = False
        stored[copies[np.unique(first_copy[copies], return_index=True)[1]]] = True
    return stored


def check_repeats(
    chunks: Iterable[Chunk], survey: Survey, layout: Layout, first_copy: Array, keep: Keep
) -> bool:
    """Tells whether some id has records in files with different columns.

    Raises `InputError` for two targets, and with no `keep`, for any column that repeats differ in.
    A record has all of its file's columns, so a null that stands for no answer is never filled in.
    """
    index = survey.index()
    # By column and first copy, a digest of the first value. 0 is none yet.
    digests: defaultdict[str | None, Array] = defaultdict(lambda: np.zeros(len(index), np.uint64))
    targets = digests.copy()
    differing: list[int] = []
    place, start, is_spread = "", 0, False
    for chunk in chunks:
        rows = np.flatnonzero(first_copy[start : start + len(chunk)] >= 0)
        columns = survey.stored_columns(chunk, layout) if len(rows) else {}
        names = sorted(survey.columns_of[chunk.path] & columns.keys())
        records = pa.table({name: take_rows(columns[name], rows) for name in names}).to_pylist()
        for row, record in zip(rows.tolist(), records, strict=True):
            first = first_copy[start + row]
            is_spread |= _is_new(digests[None], first, names)
            for name, value in record.items():
                is_known_target = is_target(name) and value is not None
                if is_known_target and _is_new(targets[name], first, value):
                    raise chunk.error(
                        row,
                        f"id {ids_at(index, np.array([first]))[0]!r} has another target than in "
                        "an earlier record, so it does not identify a sample. If it takes "
                        "several columns to do that, give --id for each.",
                    )
                if not keep and _is_new(digests[name], first, value):
                    place = place or f"{chunk.place(row)}: this has another {name!r}"
                    differing.append(first)
        start += len(chunk)
    if differing:
        firsts = np.array(list(dict.fromkeys(differing)))
        raise InputError(
            f"{place} than an earlier record with its id (all such ids: "
            f"{some_of(ids_at(index, firsts[:8]), len(firsts))}). If another column tells them "
            "apart, give --id for that too. If they are several generations for one id, number "
            "them in a `draw` column, which --query can do."
        )
    return is_spread


def _is_new(digests: Array, at: int, value: Any) -> bool:
    """Tells whether `value` differs from the first that was seen at this position."""
    found = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    digest = np.uint64(int.from_bytes(found, "little") | 1)
    digests[at] = digests[at] or digest
    return bool(digests[at] != digest)
