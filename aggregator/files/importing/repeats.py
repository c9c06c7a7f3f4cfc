"""Decides which records stay, where several have one id and one draw."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import Chunk
from aggregator.files.importing.survey import stored_columns
from aggregator.pipeline.dedup import Selection
from writer.errors import InputError
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import is_target
from writer.format.messages import some_of
from writer.format.records import Layout

Keep: TypeAlias = Literal["first", "last"] | None


def rows_to_store(
    chunks: Iterable[Chunk], layout: Layout, index: pa.Array, selection: Selection, keep: Keep
) -> Array:
    """Marks the rows to store. With no `keep`, that is all, and repeats must be equal.

    Raises `InputError` for repeats that differ, and whatever `keep` is, for two targets.
    """
    stored = np.ones(len(index), bool)
    if not len(selection.dropped):
        return stored
    first_copy = np.full(len(index), -1)
    first_copy[selection.dropped] = first_copy[selection.originals] = selection.originals
    _compare(chunks, layout, index, first_copy, only_targets=keep is not None)
    if keep:
        copies = np.flatnonzero(first_copy >= 0)[:: 1 if keep == "first" else -1]
        stored[copies] = False
        stored[copies[np.unique(first_copy[copies], return_index=True)[1]]] = True
    return stored


def _compare(
    chunks: Iterable[Chunk],
    layout: Layout,
    index: pa.Array,
    first_copy: Array,
    *,
    only_targets: bool,
) -> None:
    targets = [name for name in layout.columns if is_target(name)]
    # By first copy: a digest of its target and one of the whole record. 0 is none yet.
    digests = np.zeros((2, len(index)), np.uint64)
    differing: list[int] = []
    place, start = "", 0
    for chunk in chunks:
        rows = np.flatnonzero(first_copy[start : start + len(chunk)] >= 0)
        columns = stored_columns(chunk, layout) if len(rows) else {}
        records = pa.table({n: take_rows(one, rows) for n, one in columns.items()}).to_pylist()
        for row, record in zip(rows.tolist(), records, strict=True):
            first = first_copy[start + row]
            target = {name: record[name] for name in targets if record[name] is not None}
            if target and _is_new(digests[0], first, target):
                raise chunk.error(
                    row,
                    f"id {ids_at(index, np.array([first]))[0]!r} has another target than in an "
                    "earlier record, so it does not identify a sample, and --repeats cannot "
                    "choose. If it takes several columns to do that, give --id for each.",
                )
            if not only_targets and _is_new(digests[1], first, record):
                place = place or chunk.place(row)
                differing.append(first)
        start += len(chunk)
    if differing:
        firsts = np.array(list(dict.fromkeys(differing)))
        raise InputError(
            f"{place}: this repeats an earlier record's id, with other values (all such ids: "
            f"{some_of(ids_at(index, firsts[:8]), len(firsts))}). To keep one of each, pass "
            "--repeats first or --repeats last. If they are several generations for one id, "
            "number them in a `draw` column."
        )


def _is_new(digests: Array, at: int, record: Mapping[str, Any]) -> bool:
    """Tells whether `record` differs from the first that was seen at this position."""
    found = hashlib.blake2b(repr(record).encode(), digest_size=8).digest()
    digest = np.uint64(int.from_bytes(found, "little") | 1)
    digests[at] = digests[at] or digest
    return bool(digests[at] != digest)
