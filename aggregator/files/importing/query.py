"""`--query`: runs SQL over the files' records, in a database that can open no file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from aggregator.files.importing import chunk, reading
from aggregator.files.importing.chunk import JSON, Chunk, Source, chunks_of
from aggregator.files.importing.files import Files
from aggregator.files.importing.naming import Naming
from aggregator.files.importing.sql_trees import equal_names, refuse_text_as_numbers
from writer.errors import InputError
from writer.format.messages import some_of

# With one thread, `list()` and `row_number()` follow the order of the records.
_SETTINGS = {**reading.SETTINGS, "enable_external_access": False, "threads": 1}


class Query:
    """The rows of a query. It runs once, since another run could give others."""

    def __init__(self, files: Files, sql: str, naming: Naming, scratch: Path) -> None:
        self._naming, self._file = naming, str(scratch / "result.arrow")
        stems = [Path(one.name.removesuffix(reading.compression(one))).stem for one in files.paths]
        reading.require_distinct(stems, "For --query, the files' names")
        try:
            with duckdb.connect(scratch / "files.duckdb", config=_SETTINGS) as database:
                for at, path in enumerate(files.paths):
                    _load(database, files, path, f'"/{at}"').create_view(stems[at])
                rows = None
                for statement in database.extract_statements(sql):
                    refuse_text_as_numbers(database, statement.query)
                    rows = database.sql(statement.query)
                self._save(rows)
        except reading.FAILURES as error:
            raise InputError(f"--query failed: {error}\nThe tables are {some_of(stems)}.") from None

    def _save(self, rows: duckdb.DuckDBPyRelation | None) -> None:
        if rows is None:
            raise InputError("--query must end with a SELECT.")
        reading.require_distinct(rows.columns, "The columns of --query")
        # Through JSON, a decimal such as 0.5, or what sum() gives, becomes a plain number.
        is_json = [
            any(word in str(kind) for word in ("JSON", "DECIMAL", "HUGEINT", "INTERVAL"))
            for kind in rows.types
        ]
        columns = (f"to_json(#{at})" if j else f"#{at}" for at, j in enumerate(is_json, 1))
        batches = rows.project(", ".join(columns)).to_arrow_reader(chunk.BATCH_ROWS)
        types = (JSON if j else one for one, j in zip(batches.schema.types, is_json, strict=True))
        schema = pa.schema(zip(rows.columns, types, strict=True))
        with pa.ipc.new_stream(self._file, schema) as file:
            for batch in batches:
                file.write_batch(batch.rename_columns(schema.names).cast(schema))

    def __iter__(self) -> Iterator[Chunk]:
        with pa.OSFile(self._file) as file:
            source = Source(Path("the result of --query"))
            yield from map(self._naming.apply, chunks_of(source, pa.ipc.open_stream(file)))


def input_naming(naming: Naming, sql: str) -> Naming:
    """Names the columns of the files that a query reads."""
    with duckdb.connect(config=_SETTINGS) as database:
        return naming.before_query(equal_names(database, sql))


def _load(
    database: duckdb.DuckDBPyConnection, files: Files, path: Path, table: str
) -> duckdb.DuckDBPyRelation:
    rows = None
    for one in files.read(path):
        reading.require_distinct([*one.columns], f"For --query, the columns of {path}")
        rows = database.from_arrow(pa.table(one.columns))
        (rows.insert_into if one.start else rows.create)(table)
    if rows is None:
        raise InputError(f"There are no records in {path}.")
    return database.table(table)
