"""Writes a table, a batch at a time, as text, JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from writer.format.columns import INDEX

# Everything that `str.splitlines` breaks at, since a reader may use it.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@]")

# Writes the table, and returns what the user should know about how.
Format = Callable[[pa.RecordBatchReader, BinaryIO], str | None]


def _rows(table: pa.RecordBatchReader) -> Iterator[dict[str, Any]]:
    tuple_ids = INDEX in table.schema.names and pa.types.is_struct(table.schema.field(INDEX).type)
    for some in (batch[at : at + 1024] for batch in table for at in range(0, len(batch), 1024)):
        for row in some.to_pylist():
            yield {**row, INDEX: list(row[INDEX].values())} if tuple_ids else row


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str | int | float):
        return "" if value is None else str(value)
    return msgspec.json.encode(value).decode()


def _write_lines(table: pa.RecordBatchReader, stream: BinaryIO) -> str | None:
    changed = 0
    for row in _rows(table):
        line, breaks = _LINE_BREAK.subn(r"\\n", _as_text(*row.values()))
        changed += breaks > 0
        stream.write(f"{line}\n".encode())
    if not changed:
        return None
    return (
        f"{changed:,} held line breaks, written as \\n to keep one line a sample. "
        "A .jsonl file keeps the text unchanged."
    )


def _write_json_lines(table: pa.RecordBatchReader, stream: BinaryIO) -> None:
    for row in _rows(table):
        line = msgspec.json.encode(row).decode()
        stream.write(f"{_LINE_BREAK.sub(_json_escape, line)}\n".encode())


def _json_escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def _write_csv(table: pa.RecordBatchReader, stream: BinaryIO) -> str | None:
    defused = 0

    def cell(value: Any) -> str:
        nonlocal defused
        if isinstance(value, str) and _FORMULA_START.match(value):
            defused += 1
            return f"'{value}"
        return _as_text(value)

    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    sheet = csv.writer(text)
    sheet.writerow(map(cell, table.schema.names))
    sheet.writerows(map(cell, row.values()) for row in _rows(table))
    text.detach()
    return (
        f"{defused:,} cells got a leading ' so that no spreadsheet runs them." if defused else None
    )


def _write_parquet(table: pa.RecordBatchReader, stream: BinaryIO) -> None:
    with pq.ParquetWriter(stream, table.schema) as parquet:
        for batch in table:
            parquet.write_batch(batch)


FORMATS: dict[str, Format] = {
    ".txt": _write_lines,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
}
