"""`--query`: runs SQL over the files, with DuckDB.

DuckDB is handed records that are already read and typed. Its own readers turn text that looks like
a date or a UUID into one, and count records where a message needs lines.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from aggregator.files.importing.chunk import Chunk, Values, as_list
from aggregator.files.importing.files import Files
from aggregator.files.importing.json_files import DECODER
from aggregator.files.importing.naming import Naming
from aggregator.files.importing.survey import piece_of
from writer.errors import InputError
from writer.format.column_types import ColumnType, TypeConflict, unify
from writer.format.messages import some_of
from writer.format.rows.pieces import Unsupported, join

_RESULT = Path("the result of --query")
_BATCH_ROWS = 2048
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,
}


class Query:
    """The rows of a query. It runs once, since another run could give others."""

    def __init__(self, files: Files, sql: str, naming: Naming, scratch: Path) -> None:
        self._naming, self._file = naming, str(scratch / "result.arrow")
        stems = [_stem(path) for path in files.paths]
        _require_distinct(stems, "The files' names")
        try:
            with duckdb.connect(scratch / "files.duckdb", config=_SETTINGS) as database:
                for at, path in enumerate(files.paths):
                    _load(database, files, path, f'"/{at}"').create_view(stems[at])
                self._save(database.sql(sql))
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise InputError(f"--query failed: {error}\nThe tables are {some_of(stems)}.") from None

    def _save(self, rows: duckdb.DuckDBPyRelation | None) -> None:
        if rows is None:
            raise InputError("--query must end with a SELECT.")
        self._names = rows.columns
        _require_distinct(self._names, "The columns of --query")
        # Through JSON, a decimal such as 0.5, or what sum() gives, becomes a plain number.
        self._is_json = [
            any(word in str(kind) for word in ("JSON", "DECIMAL", "HUGEINT")) for kind in rows.types
        ]
        columns = (f"to_json(#{at})" if j else f"#{at}" for at, j in enumerate(self._is_json, 1))
        batches = pa.RecordBatchReader.from_stream(rows.project(", ".join(columns)))
        with pa.ipc.new_stream(self._file, batches.schema) as file:
            for batch in batches:
                file.write_table(pa.Table.from_batches([batch]), _BATCH_ROWS)

    def __iter__(self) -> Iterator[Chunk]:
        done = 0
        with pa.OSFile(self._file) as file:
            for batch in filter(len, pa.ipc.open_stream(file)):
                start, done = done, done + len(batch)
                columns: dict[str, Values] = {
                    name: [one and DECODER.decode(one) for one in as_list(column)] if j else column
                    for name, column, j in zip(self._names, batch, self._is_json, strict=True)
                }
                yield self._naming.apply(Chunk(_RESULT, range(start + 1, done + 1), columns, "row"))


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix in (".gz", ".zst", ".bz2") else path.stem


def _require_distinct(names: Sequence[str], what: str) -> None:
    if len({name.lower() for name in names}) < len(names):
        raise InputError(
            f"{what} must differ by more than case, for SQL, but are {some_of(names, shown=50)}."
        )


def _load(
    database: duckdb.DuckDBPyConnection, files: Files, path: Path, table: str
) -> duckdb.DuckDBPyRelation:
    """Copies a file into a table. A column that has no one type is JSON, or a list of JSON."""
    types: dict[str, ColumnType] = {}
    mixed: set[str] = set()
    not_lists: set[str] = set()
    names: dict[str, None] = {}
    for chunk in files.read(path):
        names.update(dict.fromkeys(chunk.columns))
        for name, values in chunk.columns.items():
            if not all(isinstance(one, list | None) for one in as_list(values)):
                not_lists.add(name)
            try:
                now = piece_of("value", values).type
                types[name] = unify(types.get(name, now), now, in_dict=True)
            except (TypeConflict, Unsupported, InputError):
                mixed.add(name)
    if not names:
        raise InputError(f"There are no records in {path}.")
    _require_distinct([*names], f"The columns of {path}")
    for at, chunk in enumerate(files.read(path)):
        columns = {}
        for name in names:
            values = chunk.columns.get(name, [None] * len(chunk))
            if name in mixed:
                columns[name] = _as_json(as_list(values), lists=name not in not_lists)
            else:
                columns[name] = join([piece_of("value", values)], types[name])
        rows = database.from_arrow(pa.table(columns))
        (rows.insert_into if at else rows.create)(table)
    return database.table(table)


def _as_json(values: list[Any], *, lists: bool) -> pa.Array:
    def text(value: Any) -> str | None:
        return None if value is None else json.dumps(value, default=str)

    if lists:
        texts = pa.array([one and [*map(text, one)] for one in values], pa.list_(pa.string()))
        return texts.cast(pa.list_(pa.json_()))
    return pa.array(map(text, values), pa.string()).cast(pa.json_())
