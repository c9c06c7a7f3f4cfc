"""The columns that scorers have added to an evaluation. They are data, and need no code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import pyarrow as pa
from msgspec import Meta

from aggregator.shards.files import is_scorer_file, scorer_file, verdict_table
from aggregator.shards.shard_file import Columns
from writer.errors import EvaluationFailed, InputError
from writer.format import arrays, column_types, paths
from writer.format.columns import OUTPUTS, TARGET, split_name
from writer.format.records import Count, Record, crc32, read_if_valid
from writer.format.shards import decode_shard
from writer.format.tasks import resolve_tasks
from writer.storage.buckets.limits import StoreUnavailable
from writer.storage.folder import Folder

CellType = Literal["bool", "int", "float", "string"]


class Scored(Record, frozen=True, kw_only=True):
    """One scorer's columns, and the table that has a value of each for every row of the shards.

    `failure` names the samples that have no verdict, and says why. Only a record whose `version`
    says nothing of the scorer's code, and so is yet to be adopted, has an `origin`.
    """

    scorer: str
    version: str
    markers_digest: str
    columns: dict[str, CellType]
    table_bytes: Count
    table_crc32: Annotated[str, Meta(pattern=r"^[0-9a-f]{8}\Z")]
    failure: str | None = None
    origin: str | None = None

    @property
    def table_file(self) -> str:
        return verdict_table(self.scorer, self.table_crc32)

    @property
    def stamp(self) -> str:
        """The version, and a checksum that changes with any verdict."""
        return f"{self.version}+{crc32(f'{self.table_crc32} {self.failure}'.encode())}"


def read_scored(
    folder: Folder, files: Sequence[str], digest: str, taken: Iterable[str]
) -> list[Scored]:
    """Reads the valid records of these segments, less any that has a column that is `taken`."""
    found, names = [], set(taken)
    for file in filter(is_scorer_file, files):
        one = read_if_valid(folder, file, Scored)
        is_ours = one and one.markers_digest == digest and scorer_file(one.scorer) == file
        if one and is_ours and names.isdisjoint(one.columns):
            found.append(one)
            names.update(one.columns)
    return found


def tasks_completed(logged: Mapping[str, Any], added: Mapping[str, CellType]) -> dict[str, str]:
    """Finds the task of each head to which a scorer has given its `pred` or its `target`."""
    tasks: dict[str, str] = {}
    for head in {head for head, leaf in map(split_name, added) if leaf in (*OUTPUTS, TARGET)}:
        columns = {n: kind for n, kind in {**logged, **added}.items() if split_name(n)[0] == head}
        with suppress(InputError):  # they could mean two things, so they are only stored
            tasks |= resolve_tasks(columns, None)
    return dict(sorted(tasks.items()))


def read_table(folder: Folder, scored: Scored, rows: int) -> Columns:
    """Reads and verifies a scorer's columns. Raises `EvaluationFailed`."""
    try:
        data = (folder / paths.VERDICTS).read(scored.table_file, scored.table_bytes)
        if crc32(data) != scored.table_crc32:
            raise ValueError("its checksum does not match")
        columns, _ = decode_shard(data, scored.columns)
        if any(len(column) != rows for column in columns.values()):
            raise ValueError(f"it should have {rows:,} rows")
        return {
            name: arrays.conform(columns[name], column_types.to_arrow(kind))
            for name, kind in scored.columns.items()
        }
    except StoreUnavailable:
        raise
    except (OSError, pa.ArrowException, ValueError, TypeError, KeyError) as error:
        raise EvaluationFailed(
            f"The table of the scorer {scored.scorer!r} cannot be read ({error}). "
            "Run `aggregator run` to make it again."
        ) from None
