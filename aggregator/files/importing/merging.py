"""Makes one row of the records that several files have for one id, as with an answer key."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import Chunk
from aggregator.files.importing.survey import Survey
from writer.format.arrays import Array, take_rows
from writer.format.records import Layout

Table = Mapping[str, pa.Array]


def merged(
    chunks: Iterable[Chunk], survey: Survey, layout: Layout, first_copy: Array, scratch: Path
) -> Iterator[Table]:
    """Yields each id once, with each column from a file that has it. The rows wait on disk."""
    own = np.arange(len(first_copy))
    first = np.where(first_copy < 0, own, first_copy)
    sources: dict[str, Array] = defaultdict(own.copy)
    starts = [0]
    for at, chunk in enumerate(chunks):
        rows = own[starts[-1] : starts[-1] + len(chunk)]
        starts.append(starts[-1] + len(chunk))
        for name in survey.columns_of[chunk.path]:
            sources[name][first[rows]] = rows
        batch = pa.record_batch(survey.stored_columns(chunk, layout))
        with pa.ipc.new_file(str(scratch / f"{at}.arrow"), batch.schema) as file:
            file.write_batch(batch)
    batches = []
    for at in range(len(starts) - 1):
        with pa.memory_map(str(scratch / f"{at}.arrow")) as mapped:
            batches.append(pa.ipc.open_file(mapped).get_batch(0))

    def gather(name: str, rows: Array) -> pa.Array:
        held_by = np.searchsorted(starts, rows, "right") - 1
        parts = [
            take_rows(batches[at][name], rows[held_by == at] - starts[at])
            for at in np.unique(held_by)
        ]
        return take_rows(pa.concat_arrays(parts), np.argsort(np.argsort(held_by, kind="stable")))

    kept = np.flatnonzero(first == own)
    for rows in filter(len, np.split(kept, np.searchsorted(kept, starts[1:]))):
        yield {name: gather(name, sources[name][rows]) for name in batches[0].schema.names}
