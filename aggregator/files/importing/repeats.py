"""Records that share an id and a draw: compares them, and keeps, chooses or joins them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import CHUNK_BYTES, Chunk
from aggregator.files.importing.survey import Survey
from aggregator.pipeline.dedup import Selection
from writer.errors import InputError
from writer.format.arrays import Array, ids_at, take_rows, to_numpy
from writer.format.columns import is_target
from writer.format.messages import some_of
from writer.format.records import Layout

Keep: TypeAlias = Literal["first", "last"] | None
Table: TypeAlias = dict[str, pa.Array]

_PART_BYTES = 8 * CHUNK_BYTES


class Repeats:
    """The repeated records. They wait on disk in parts, with all of an id's in one part."""

    def __init__(self, survey: Survey, selection: Selection, keep: Keep, scratch: Path) -> None:
        self._survey, self._keep, self._scratch = survey, keep, scratch
        self._first = np.full(survey.rows, -1)  # the first record with each one's id and draw
        self._first[selection.dropped] = self._first[selection.originals] = selection.originals
        self._records = np.flatnonzero(self._first >= 0)
        ids, order = np.unique(self._first[self._records], return_inverse=True)
        count = 1 + survey.bytes * len(self._records) // survey.rows // _PART_BYTES
        self._part = order * count // max(len(ids), 1)
        self._is_join = False

    def check(self, chunks: Iterable[Chunk], layout: Layout) -> None:
        """Raises `InputError` for two targets, and with no `keep`, for any values that differ.

        A record has all of its file's columns, so a null that means no answer is never filled in.
        """
        if not len(self._records):
            return
        self._set_aside(chunks, layout)
        differing: dict[int, str] = {}
        for records, table in self._parts():
            for name, column in table.items():
                has = self._survey.has(name, records)
                self._is_join |= bool((has != self._survey.has(name, self._first[records])).any())
                known = has & to_numpy(column.is_valid())
                for record in self._differing(column, records, known & is_target(name))[:1]:
                    raise InputError(
                        f"{self._survey.place(record)}: id {self._ids([record])[0]!r} has another "
                        "target than in an earlier record, so it does not identify a sample. If "
                        "it takes several columns to do that, give --id for each."
                    )
                for record in [] if self._keep else self._differing(column, records, has):
                    differing.setdefault(record, name)
        if differing:
            firsts = list(dict.fromkeys(self._first[sorted(differing)].tolist()))
            raise InputError(
                f"{self._survey.place(min(differing))}: this has another "
                f"{differing[min(differing)]!r} than an earlier record with its id (all such ids: "
                f"{some_of(self._ids(firsts[:8]), len(firsts))}). If another column tells them "
                "apart, give --id for that too. If they are several generations for one id, "
                "number them in a `draw` column, which --query can do."
            )

    def tables(self, chunks: Iterable[Chunk], layout: Layout) -> Iterator[tuple[Array, Table]]:
        """Yields the rows to store, with their records. Equal repeats all stay, to be counted."""
        start = 0
        for chunk in () if len(self._records) == self._survey.rows else chunks:
            rows = np.flatnonzero(self._first[start : start + chunk.rows] < 0)
            if len(rows):
                table = self._survey.stored_columns(chunk, layout)
                if len(rows) < chunk.rows:
                    table = {name: take_rows(one, rows) for name, one in table.items()}
                yield start + rows, table
            start += chunk.rows
        for records, table in self._parts():
            for name, column in table.items():
                rows = np.arange(len(records))[:: -1 if self._keep == "last" else 1]
                if self._keep or self._is_join:
                    if not self._keep:  # a record that has the column comes first
                        rows = np.argsort(~self._survey.has(name, records), kind="stable")
                    rows = rows[np.unique(self._first[records[rows]], return_index=True)[1]]
                table[name] = take_rows(column, rows)
            yield records[rows], table

    def _set_aside(self, chunks: Iterable[Chunk], layout: Layout) -> None:
        start = 0
        for chunk in chunks:
            low, high = np.searchsorted(self._records, [start, start + chunk.rows])
            batch = pa.record_batch(self._survey.stored_columns(chunk, layout))
            self._schema, parts = batch.schema, self._part[low:high]
            for part in np.unique(parts):
                with (self._scratch / f"{part}.part").open("ab") as file:
                    rows = self._records[low:high][parts == part] - start
                    file.write(batch.take(rows).serialize())
            start += chunk.rows

    def _parts(self) -> Iterator[tuple[Array, Table]]:
        for part in np.unique(self._part):
            with pa.OSFile(str(self._scratch / f"{part}.part")) as file:
                messages = pa.ipc.MessageReader.open_stream(file)
                batch = pa.concat_batches(
                    [pa.ipc.read_record_batch(one, self._schema) for one in messages]
                )
            table = dict(zip(self._schema.names, batch, strict=True))
            yield self._records[self._part == part], table

    def _differing(self, column: pa.Array, records: Array, among: Array) -> list[int]:
        """The records whose value is not that of the first with their id."""
        rows = np.flatnonzero(among)
        _, at, group = np.unique(self._first[records[rows]], return_index=True, return_inverse=True)
        firsts = rows[at][group]
        rows, firsts = rows[rows != firsts], firsts[rows != firsts]
        later, earlier = take_rows(column, rows), take_rows(column, firsts)
        if later.equals(earlier):
            return []
        pairs = zip(records[rows].tolist(), later.to_pylist(), earlier.to_pylist(), strict=True)
        return [record for record, one, other in pairs if repr(one) != repr(other)]  # NaN is NaN

    def _ids(self, records: list[int]) -> list[object]:
        return ids_at(self._survey.index(), np.array(records))
