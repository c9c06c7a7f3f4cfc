"""Streams a text file through DuckDB, and reads its lines where a message needs one."""

from __future__ import annotations

import glob
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from aggregator.files.importing import chunk
from writer.errors import InputError
from writer.format.messages import some_of

SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
    "python_enable_replacements": False,
}
# An error in the middle of a stream comes through Arrow.
FAILURES = (duckdb.Error, pa.ArrowException, OSError, UnicodeError)
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")


def scan(sql: str, path: Path, **values: object) -> Iterator[pa.RecordBatch]:
    """Runs a query in which `$path` is the file. Each thread holds buffers, so there are two."""
    with (
        TemporaryDirectory(prefix="gatherless-import-") as folder,
        duckdb.connect(config={**SETTINGS, "threads": 2, "temp_directory": ""}) as database,
    ):
        # DuckDB takes a name for a pattern or a URL, and has no escape for a backslash or `?`.
        link = Path(folder, f"file{compression(path)}")
        link.symlink_to(path.absolute())
        database.execute("set enable_progress_bar = false")
        values["path"] = glob.escape(str(link))
        yield from database.sql(sql, params=values).to_arrow_reader(chunk.BATCH_ROWS)


def compression(path: Path) -> str:
    return path.suffix if path.suffix in (".gz", ".zst") else ""


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, "detect" if compression(path) else None)


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig", errors="surrogateescape", newline="")


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if _NOT_UTF_8.search(line) or (number == 1 and "\0" in line):  # as UTF-16 has
                raise InputError(
                    f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8, which "
                    'Excel calls "CSV UTF-8". A workbook or any other binary format must be saved '
                    "as JSONL, CSV or Parquet. Text may be compressed with gzip or zstd, if its "
                    "name ends in .gz or .zst."
                )
            yield line


def reason(error: Exception) -> str:
    """DuckDB's own words, without its advice on options that the command does not have."""
    words = re.sub(r' in file ".*?"', "", str(error))  # that is the link
    return re.split(r"\n(?:Possible|\n)| Try ", words)[0].replace("\n", " ")[:300]


def require_distinct(names: Sequence[str], what: str) -> None:
    if len({name.lower() for name in names} - {""}) < len(names):
        raise InputError(
            f"{what} must differ by more than case, and not be empty, but are "
            f"{some_of(names, shown=50)}. Rename one."
        )
