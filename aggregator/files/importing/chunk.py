"""Consecutive records of one file, as Arrow columns."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from writer.errors import InputError

# A chunk becomes one shard. It is gathered from small batches, since a record may be large.
CHUNK_BYTES = 4 << 20
CHUNK_ROWS = 1 << 16
BATCH_ROWS = 512

# What has no one Arrow type travels as JSON, and only that becomes Python's objects.
JSON, JSON_LIST = pa.json_(), pa.list_(pa.json_())


@dataclass(frozen=True)
class Source:
    """`lines` reads a text file slowly, for a message, and yields each record's first line."""

    path: Path
    lines: Callable[[], Iterator[int]] | None = None
    separator: str = ""  # of a CSV file

    def place(self, record: int) -> str:
        line = next(islice(self.lines(), record, None), None) if self.lines else None
        return f"{self.path}, line {line}" if line else f"{self.path}, row {record + 1}"


@dataclass(frozen=True)
class Chunk:
    """Some consecutive records of one source, as columns."""

    source: Source
    start: int
    rows: int
    columns: dict[str, pa.Array]

    def place(self, row: int) -> str:
        return self.source.place(self.start + row)

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.place(row)}: {message}")


def chunks_of(source: Source, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    start, remaining = 0, filter(len, batches)
    while True:
        held, rows, size = [], 0, 0
        for batch in remaining:
            held.append(batch)
            rows, size = rows + len(batch), size + batch.get_total_buffer_size()
            if rows >= CHUNK_ROWS or size >= CHUNK_BYTES:
                break
        if not held:
            return
        whole = pa.concat_batches(held)
        yield Chunk(source, start, rows, dict(zip(whole.schema.names, whole, strict=True)))
        start += rows


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} is given twice")
    return record


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)


def as_list(values: pa.Array) -> list[Any]:
    try:
        found: list[Any] = values.to_pylist(maps_as_pydicts="strict")
        if values.type == JSON_LIST:
            return [one and [item and DECODER.decode(item) for item in one] for one in found]
        return [one and DECODER.decode(one) for one in found] if values.type == JSON else found
    except json.JSONDecodeError as error:
        raise InputError(f"{error.doc[:60]!r} is not valid JSON. Correct the record.") from None
    except KeyError:
        raise InputError("a key is given twice in one map. Correct the record.") from None


def as_json(values: Iterable[Any]) -> pa.Array:
    texts = (one if one is None else json.dumps(one, default=str) for one in values)
    return pa.array(texts, pa.string()).cast(JSON)
