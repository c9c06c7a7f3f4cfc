"""Makes an evaluation from JSONL, CSV or Parquet files that something else wrote.

The files are read once to check them and find the types, and again to write the shards. Only the
ids stay in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from aggregator.files.importing.commit import commit
from aggregator.files.importing.files import Files
from aggregator.files.importing.naming import Naming
from aggregator.files.importing.repeats import Keep, rows_to_store
from aggregator.files.importing.survey import Survey, stored_columns
from aggregator.pipeline.dedup import select_rows
from writer.errors import InputError
from writer.format.arrays import Array, take_rows, to_numpy
from writer.format.columns import Role, role_of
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
) -> Imported:
    """Commits the records as a new attempt at `step`. Raises `InputError` or `WriteError`."""
    files = Files(paths, naming, task)
    survey = Survey(files)
    if not survey.rows:
        raise InputError(f"There are no records in {some_of(list(map(str, paths)))}.")
    naming.require_all_used()
    layout, index = survey.layout(task), survey.index()
    selection = select_rows(index, survey.draws(), np.array([0, len(index)]))
    stored = rows_to_store(files, layout, index, selection, keep)
    if size not in (None, selection.samples):
        raise InputError(_explain_size(index, selection.samples, size or 0))
    gaps: dict[str, str] = {}
    attempt = commit(step, _tables(files, layout, stored, gaps), layout, size)
    notes = [*files.notes, *gaps.values()]
    if left_out := np.count_nonzero(~stored):
        notes.append(f"Kept the {keep} record of each repeated id, and left out {left_out:,}.")
    return Imported(attempt, layout, survey.rows, selection.samples, notes)


def _tables(
    files: Files, layout: Layout, stored: Array, gaps: dict[str, str]
) -> Iterator[dict[str, pa.Array]]:
    """Yields the rows to store, and notes in `gaps` where a column with a role first has none."""
    start = 0
    for chunk in files:
        rows = np.flatnonzero(stored[start : (start := start + len(chunk))])
        if not len(rows):
            continue
        table = {name: take_rows(one, rows) for name, one in stored_columns(chunk, layout).items()}
        for name, column in table.items():
            if column.null_count and role_of(name) is not Role.SPARE and name not in gaps:
                place = chunk.place(rows[to_numpy(column.is_null()).argmax()])
                gaps[name] = f"Some records have no {name!r}. The first is {place}."
        yield table


def _explain_size(index: pa.Array, samples: int, size: int) -> str:
    found = f"The files have {samples:,} distinct ids, but --size is {size:,}."
    ids = to_numpy(index) if pa.types.is_integer(index.type) else None
    if ids is not None and samples < size and 0 <= ids.min() <= ids.max() < size:
        missing = np.setdiff1d(np.arange(min(size, samples + 8)), ids)[:8].tolist()
        found += f" Counting from 0, the missing ids are {some_of(missing, size - samples)}."
    return f"{found} Check --id and the list of files, or leave --size out to import what there is."
