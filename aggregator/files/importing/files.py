"""Reads the files to import, each by its format, as often as the import needs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.files.importing.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk
from aggregator.files.importing.csv_files import read_csv
from aggregator.files.importing.csv_types import CsvTypes
from aggregator.files.importing.json_files import read_json
from aggregator.files.importing.naming import Naming
from aggregator.text_files import open_text
from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.tasks import DeclaredTask

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"\x93NUMPY": "a NumPy file",
    b"ARROW1": "an Arrow file",
    b"\x80": "a pickle",
}


class Files:
    """The records of all the files, in the order given and under the names that they will have."""

    def __init__(self, paths: Sequence[Path], naming: Naming, task: DeclaredTask) -> None:
        self.paths = paths
        self._readers = {path: _reader_of(path) for path in paths}
        self._stamps = {path: _stamp(path) for path in paths}
        self.naming = naming
        tables = (
            one for path, read in self._readers.items() if read is read_csv for one in read(path)
        )
        self._csv_types = CsvTypes(map(naming.require_id, tables), naming.name_of, task)
        self.notes = self._csv_types.notes

    def __iter__(self) -> Iterator[Chunk]:
        return (self.naming.apply(chunk) for path in self.paths for chunk in self.read(path))

    def read(self, path: Path) -> Iterator[Chunk]:
        """One file's records, under the names that they have there."""
        read, is_empty = self._readers[path], True
        try:
            for chunk in read(path):
                is_empty = False
                self._require_unchanged(path)
                yield self._csv_types.apply(chunk) if read is read_csv else chunk
        except ValueError:
            self._require_unchanged(path)  # that would be the cause
            raise
        self._require_unchanged(path)
        if is_empty and (note := f"{path} holds no records.") not in self.notes:
            self.notes.append(note)

    def _require_unchanged(self, path: Path) -> None:
        if _stamp(path) != self._stamps[path]:
            raise InputError(f"{path} changed while it was read. Import it once it is finished.")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _reader_of(path: Path) -> Callable[[Path], Iterator[Chunk]]:
    """Tells the format from the first bytes, and from the name only where those leave it open."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a file. Name the files in a folder, and save a pipe's output first."
            )
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _read_parquet
    for what in (what for mark, what in _OTHER_FORMATS.items() if start.startswith(mark)):
        raise InputError(f"{path} is {what}. Save it as JSONL, CSV or Parquet.")
    with open_text(path) as text:
        first = text.read(4096).lstrip()[:1]
    endings = {suffix.lower() for suffix in path.suffixes[-2:]}
    if endings & {".jsonl", ".ndjson", ".json"} and not endings & {".csv", ".tsv"}:
        return read_json
    return read_json if first == "{" or (first == "[" and ".csv" not in endings) else read_csv


def _read_parquet(path: Path) -> Iterator[Chunk]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            names, done = file.schema_arrow.names, 0
            if len(set(names)) < len(names):
                raise InputError(f"{path} has two columns of one name: {some_of(names, shown=50)}.")
            ranges = _named_ranges(file)
            for batch in file.iter_batches(_rows_per_chunk(file.metadata), use_threads=False):
                start, done = done, done + len(batch)
                columns = {name: pa.array(one[start:done]) for name, one in ranges.items()}
                columns.update(zip(names, batch.columns, strict=True))
                yield Chunk(path, range(start + 1, done + 1), columns, "row")
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None


def _named_ranges(file: pq.ParquetFile) -> dict[str, range]:
    """Finds an index of evenly spaced integers, which pandas saves as a note and not a column."""
    try:
        ranges = {
            str(one["name"]): range(one["start"], one["stop"], one["step"])
            for one in file.schema_arrow.pandas_metadata["index_columns"]
            if isinstance(one, dict) and one["kind"] == "range" and one["name"] is not None
        }
        # The note outlives a filter that Arrow applies, and then describes other rows.
        return {name: one for name, one in ranges.items() if len(one) == file.metadata.num_rows}
    except (TypeError, KeyError, ValueError, OverflowError):
        return {}


def _rows_per_chunk(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    # Repeated values take almost no room in the file, so its sizes alone are no bound.
    return int(max(1, min(CHUNK_BYTES // max(widest, 1), CHUNK_ROWS // 4)))
