"""Makes an evaluation from JSONL, CSV or Parquet files that something else wrote.

DuckDB reads the files as Arrow batches, once to check the records and again to write the shards.
Only the ids stay in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from aggregator.files.importing.commit import commit
from aggregator.files.importing.files import Files
from aggregator.files.importing.naming import Naming
from aggregator.files.importing.query import Query, input_naming
from aggregator.files.importing.repeats import Keep, Repeats, Table
from aggregator.files.importing.survey import Survey
from aggregator.pipeline.dedup import select_rows
from writer.errors import InputError
from writer.format.arrays import Array, ids_at, to_numpy
from writer.format.columns import INDEX, Role, role_of
from writer.format.messages import some_of
from writer.format.records import Layout
from writer.format.tasks import DeclaredTask
from writer.storage.folder import Folder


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
    files = Files(paths, naming if query is None else input_naming(naming, query), task)
    with TemporaryDirectory(prefix="gatherless-import-") as scratch:
        chunks = files if query is None else Query(files, query, naming, Path(scratch))
        survey = Survey(chunks)
        if not survey.rows:
            where = some_of(list(map(str, paths))) if query is None else "the result of --query"
            raise InputError(f"There are no records in {where}.")
        naming.require_all_used()
        layout, index = survey.layout(task), survey.index()
        survey.require_exact(chunks)
        selection = select_rows(index, survey.draws(), np.array([0, len(index)]))
        repeats = Repeats(survey, selection, keep, Path(scratch))
        repeats.check(chunks, layout)
        if size not in (None, selection.samples):
            raise InputError(_explain_size(index, selection.samples, size or 0))
        gaps: dict[str, str] = {}
        attempt = commit(step, _tables(repeats.tables(chunks, layout), survey, gaps), layout, size)
    notes = [*files.notes, *survey.mixed.values(), *gaps.values()]
    if query is None:
        read = {source.path for source in survey.sources}
        notes += [f"{path} holds no records." for path in paths if path not in read]
    if keep and (left_out := len(selection.dropped)):
        notes.append(f"Kept the {keep} record of each repeated id, and left out {left_out:,}.")
    return Imported(attempt, layout, survey.rows, selection.samples, notes)


def _tables(
    tables: Iterable[tuple[Array, Table]], survey: Survey, gaps: dict[str, str]
) -> Iterator[Table]:
    """Yields the tables, and notes in `gaps` where a column with a role first has no value."""
    for records, table in tables:
        for name, column in table.items():
            if column.null_count and name not in gaps and role_of(name) is not Role.SPARE:
                row = to_numpy(column.is_null()).argmax()
                (one,) = ids_at(table[INDEX], np.array([row]))
                first = f"id {one!r}, at {survey.place(int(records[row]))}"
                gaps[name] = f"Some records have no {name!r}. The first is {first}."
        yield table


def _explain_size(index: pa.Array, samples: int, size: int) -> str:
    found = f"The files have {samples:,} distinct ids, but --size is {size:,}."
    ids = to_numpy(index) if pa.types.is_integer(index.type) else None
    if ids is not None and samples < size and 0 <= ids.min() <= ids.max() < size:
        missing = np.setdiff1d(np.arange(min(size, samples + 8)), ids)[:8].tolist()
        found += f" Counting from 0, the missing ids are {some_of(missing, size - samples)}."
    return f"{found} Check --id and the list of files, or leave --size out to import what there is."
