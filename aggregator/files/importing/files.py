"""Reads the files to import, each by its format, as often as the import needs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.files.importing import chunk, reading
from aggregator.files.importing.chunk import Chunk, Source, chunks_of
from aggregator.files.importing.csv_files import CsvFile
from aggregator.files.importing.csv_types import CsvTypes
from aggregator.files.importing.json_files import JsonFile
from aggregator.files.importing.naming import Naming
from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.tasks import DeclaredTask


class Files:
    """The records of all the files, in the order given and under the names that they will have."""

    def __init__(self, paths: Sequence[Path], naming: Naming, task: DeclaredTask) -> None:
        self.paths, self._naming = paths, naming
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._files: dict[Path, Iterable[Chunk]] = {}
        for path in paths:
            with self._reading(path):
                self._files[path] = _open(path, naming)
        tables = [path for path, file in self._files.items() if isinstance(file, CsvFile)]
        others = [path for path in paths if tables and path not in tables]
        self._csv_types = CsvTypes(
            (naming.require_id(one) for path in tables for one in self._read(path)),
            (naming.texts(one) for path in others for one in islice(self._read(path), 1)),
            naming.name_of,
            task,
        )
        self.notes = self._csv_types.notes

    def __iter__(self) -> Iterator[Chunk]:
        return (self._naming.apply(one) for path in self.paths for one in self.read(path))

    def read(self, path: Path) -> Iterator[Chunk]:
        """One file's records, under the names that they have there."""
        chunks = self._read(path)
        is_csv = isinstance(self._files[path], CsvFile)
        return map(self._csv_types.apply, chunks) if is_csv else chunks

    def _read(self, path: Path) -> Iterator[Chunk]:
        with self._reading(path):
            for one in self._files[path]:
                self._require_unchanged(path)
                yield one

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            self._require_unchanged(path)
            try:
                yield
            except InputError:
                self._require_unchanged(path)  # that would be the cause
                raise
            self._require_unchanged(path)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot read {path}: {reason}.") from None

    def _require_unchanged(self, path: Path) -> None:
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise InputError(f"{path} changed while it was read. Import it once it is finished.")


def _open(path: Path, naming: Naming) -> Iterable[Chunk]:
    """Tells the format from the first bytes, and from the name only where those leave it open."""
    if not path.is_file():
        raise InputError(
            f"{path} is not a file. Name the files in a folder, and save a pipe's output first."
        )
    with reading.open_bytes(path) as data:
        if data.read(4) == b"PAR1" or path.suffix.lower() == ".parquet":
            return _ParquetFile(path)
    with reading.open_text(path) as text:
        first = text.read(4096).lstrip()[:1]
    # DuckDB takes an array that is cut after a comma for a whole one. Arrow reports a cut stream.
    last = _last_byte(path) if first == "[" or reading.compression(path) else b""
    endings = {suffix.lower() for suffix in path.suffixes[-2:]}
    is_json = endings & {".jsonl", ".ndjson", ".json"} and not endings & {".csv", ".tsv"}
    if is_json or first == "{" or (first == "[" and ".csv" not in endings):
        if first == "[" and last == b",":
            raise InputError(f"{path}: the array is never closed, so the file was cut short.")
        return JsonFile(path, naming.is_id, is_array=first == "[")
    return CsvFile(path)


def _last_byte(path: Path) -> bytes:
    last = b""
    with reading.open_bytes(path) as data:
        while block := data.read(1 << 20):
            last = block.rstrip()[-1:] or last
    return last


class _ParquetFile:
    """Arrow reads Parquet, since DuckDB has no float16 and does not see pandas' notes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[Chunk]:
        try:
            with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 20) as file:
                if len(set(names := file.schema_arrow.names)) < len(names):
                    found = some_of(names, shown=50)
                    raise InputError(f"{self._path} has two columns of one name: {found}.")
                ranges = _named_ranges(file)
                batches = file.iter_batches(chunk.BATCH_ROWS, use_threads=False)
                for one in chunks_of(Source(self._path), batches):
                    for name, numbers in ranges.items():
                        part = numbers[one.start : one.start + one.rows]
                        one.columns[name] = pa.array(np.arange(part.start, part.stop, part.step))
                    yield one
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self._path} is not a whole Parquet file: {error}") from None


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
