"""Makes an evaluation from JSONL, CSV or Parquet files that something else wrote.

The files are read once to check them and find the types, and again to write the shards. Only the
ids stay in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import Chunk
from aggregator.files.importing.commit import commit
from aggregator.files.importing.files import Files
from aggregator.files.importing.merging import Table, merged
from aggregator.files.importing.naming import Naming
from aggregator.files.importing.repeats import Keep, check_repeats, first_copies, rows_to_store
from aggregator.files.importing.survey import Survey
from aggregator.pipeline.dedup import select_rows
from writer.errors import InputError
from writer.format.arrays import Array, ids_at, take_rows, to_numpy
from writer.format.columns import INDEX, Role, role_of
from writer.format.messages import some_of
from writer.format.records import Layout
from writer.format.tasks import DeclaredTask
from writer.storage.folder import Folder

_GAP = "Some records have no {!r}. The first is {}."


@dataclass(frozen=True)
class Imported:
    """What an import made, and `notes` on what the user should check."""

    attempt: Folder
    layout: Layout
    records: int
    samples: int
    notes: list[str]


def import_files(
    paths: Sequence[Path],
    step: Folder,
    naming: Naming,
    *,
    size: int | None,
    task: DeclaredTask,
    keep: Keep,
    query: str | None = None,
) -> Imported:
    """Commits the records as a new attempt at `step`. Raises `InputError` or `WriteError`."""
    files = Files(paths, naming if query is None else Naming([], []), task)
    with TemporaryDirectory(prefix="gatherless-import-") as scratch:
        chunks: Iterable[Chunk] = files
        if query is not None:
            from aggregator.files.importing.query import Query

            chunks = Query(files, query, naming, Path(scratch))
        survey = Survey(chunks)
        if not survey.rows:
            where = some_of(list(map(str, paths))) if query is None else "the result of --query"
            raise InputError(f"There are no records in {where}.")
        naming.require_all_used()
        layout, index = survey.layout(task), survey.index()
        selection = select_rows(index, survey.draws(), np.array([0, len(index)]))
        first_copy = first_copies(selection, len(index))
        is_spread = len(selection.dropped) and check_repeats(
            chunks, survey, layout, first_copy, keep
        )
        if size not in (None, selection.samples):
            raise InputError(_explain_size(index, selection.samples, size or 0))
        stored = rows_to_store(first_copy, keep)
        gaps: dict[str, str] = {}
        if is_spread and not keep:
            tables = _noting_gaps(merged(chunks, survey, layout, first_copy, Path(scratch)), gaps)
        else:
            tables = _tables(chunks, survey, layout, stored, gaps)
        attempt = commit(step, tables, layout, size)
    notes = [*files.notes, *survey.mixed.values(), *gaps.values()]
    if left_out := np.count_nonzero(~stored):
        notes.append(f"Kept the {keep} record of each repeated id, and left out {left_out:,}.")
    return Imported(attempt, layout, survey.rows, selection.samples, notes)


def _tables(
    chunks: Iterable[Chunk], survey: Survey, layout: Layout, stored: Array, gaps: dict[str, str]
) -> Iterator[Table]:
    """Yields the rows to store, and notes in `gaps` where a column with a role first has none."""
    start = 0
    for chunk in chunks:
        rows = np.flatnonzero(stored[start : (start := start + len(chunk))])
        if not len(rows):
            continue
        columns = survey.stored_columns(chunk, layout)
        table = {name: take_rows(one, rows) for name, one in columns.items()}
        for name, row in _first_gaps(table):
            gaps.setdefault(name, _GAP.format(name, chunk.place(rows[row])))
        yield table


def _noting_gaps(tables: Iterable[Table], gaps: dict[str, str]) -> Iterator[Table]:
    """Notes gaps by id, since a merged row has no one line."""
    for table in tables:
        for name, row in _first_gaps(table):
            first = ids_at(table[INDEX], np.array([row]))[0]
            gaps.setdefault(name, _GAP.format(name, f"id {first!r}"))
        yield table


def _first_gaps(table: Table) -> Iterator[tuple[str, int]]:
    for name, column in table.items():
        if column.null_count and role_of(name) is not Role.SPARE:
            yield name, int(to_numpy(column.is_null()).argmax())


def _explain_size(index: pa.Array, samples: int, size: int) -> str:
    found = f"The files have {samples:,} distinct ids, but --size is {size:,}."
    ids = to_numpy(index) if pa.types.is_integer(index.type) else None
    if ids is not None and samples < size and 0 <= ids.min() <= ids.max() < size:
        missing = np.setdiff1d(np.arange(min(size, samples + 8)), ids)[:8].tolist()
        found += f" Counting from 0, the missing ids are {some_of(missing, size - samples)}."
    return f"{found} Check --id and the list of files, or leave --size out to import what there is."
