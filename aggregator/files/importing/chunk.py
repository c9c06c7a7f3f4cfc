"""Consecutive records of one file, by column, with the line that each came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from writer.errors import InputError

# A chunk becomes one shard. As Python's objects it takes some ten times its size in the file.
CHUNK_BYTES = 4 << 20
CHUNK_ROWS = 1 << 16

Values: TypeAlias = list[Any] | pa.Array


@dataclass(frozen=True)
class Chunk:
    """Some records. A Parquet file has no lines, so its `unit` is the row."""

    path: Path
    lines: Sequence[int]
    columns: dict[str, Values]
    unit: str = "line"
    separator: str = ""  # of a CSV file

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.place(row)}: {message}")


def as_list(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    if pa.types.is_map(values.type):
        return [pairs if pairs is None else dict(pairs) for pairs in values.to_pylist()]
    return list(values.to_pylist())
