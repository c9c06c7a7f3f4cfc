"""Turns rows into the dicts that a scorer is given, each with a digest of its content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from aggregator.shards.shard_file import Columns
from aggregator.user_metrics.scorers.calls import Sample
from writer.format.arrays import ids_at
from writer.format.columns import INDEX

# Python's objects take many times the memory of Arrow's.
_CONVERTED_BYTES = 1 << 20


class Row(NamedTuple):
    """One sample, and what its verdict is stored under."""

    digest: str
    sample: Sample


def rows_of(columns: Columns) -> Iterator[Row]:
    count = len(columns[INDEX])
    step = max(1, count * _CONVERTED_BYTES // max(1, sum(one.nbytes for one in columns.values())))
    for start in range(0, count, step):
        values = {name: column.slice(start, step).to_pylist() for name, column in columns.items()}
        values[INDEX] = ids_at(columns[INDEX], np.arange(start, min(start + step, count)))
        for cells in zip(*values.values(), strict=True):
            sample = dict(zip(values, cells, strict=True))
            encoded = msgspec.msgpack.encode(_canonical(sample))
            yield Row(hashlib.sha256(encoded).hexdigest()[:32], sample)


def _canonical(value: Any) -> Any:
    """Leaves out what changes when a shard's types are widened to the evaluation's."""
    if isinstance(value, dict):
        cells = {key: _canonical(value[key]) for key in sorted(value)}
        return {key: cell for key, cell in cells.items() if cell is not None} or None
    if isinstance(value, list):
        return [_canonical(one) for one in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if is_whole else value
