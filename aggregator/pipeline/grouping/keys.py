"""Reads the columns that divide the rows, such as `patient`, as small numbers."""

from __future__ import annotations

import threading

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadGrouping
from aggregator.metrics.groups import Keys
from aggregator.metrics.rows import Rows
from aggregator.parallel import map_in_threads
from aggregator.pipeline.dedup import order_codes
from aggregator.planning.grouping import typed_paths
from aggregator.shards.evaluation import Evaluation
from writer.format import arrays
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import INDEX
from writer.format.messages import some_of


class KeyColumns:
    """Reads each column once. `kept` are the rows that count, and `index` is every row's id."""

    def __init__(self, evaluation: Evaluation, index: pa.Array, kept: Array) -> None:
        self._evaluation, self._index, self._kept = evaluation, index, kept
        self._read: dict[str, Keys] = {}
        self._lock = threading.Lock()

    def __getitem__(self, path: str) -> Keys:
        """Returns the keys of the kept rows. Raises `BadGrouping` if one has none."""
        with self._lock:
            if path not in self._read:
                self._read[path] = self._numbered(path, take_rows(self._logged(path), self._kept))
        return self._read[path]

    def name_ids(self, positions: Array) -> str:
        """Words the ids of some kept rows. An id with several draws is named once."""
        ids = keys_of(self.ids(positions)).values
        assert ids is not None
        return some_of(ids_at(ids, np.arange(min(8, len(ids)))), len(ids))

    def ids(self, positions: Array) -> pa.Array:
        return take_rows(self._index, self._kept[positions])

    def _logged(self, path: str) -> pa.Array:
        layout = self._evaluation.layout
        if (holder := typed_paths(layout)[path][0]) == INDEX:
            return Rows({INDEX: self._index}).arrow(path)
        parts = map_in_threads(
            lambda shard: Rows(shard.read(layout, [holder])[0]).arrow(path), self._evaluation.shards
        )
        return pa.concat_arrays(list(parts))

    def _numbered(self, path: str, values: pa.Array) -> Keys:
        if pa.types.is_floating(values.type):
            missing = ~np.isfinite(arrays.to_numpy(values))
        else:
            missing = arrays.to_numpy(values.is_null()) if values.null_count else np.zeros(0, bool)
        if missing.any():
            raise BadGrouping(
                f"Column {path!r} is None, NaN or infinite at ids "
                f"{self.name_ids(np.flatnonzero(missing))}. Give every row a value."
            )
        return keys_of(values)


def keys_of(values: pa.Array) -> Keys:
    """Numbers some values, of which none is null."""
    if values.type in (pa.string(), pa.large_string()):  # ranking only the distinct is quicker
        encoded = values.dictionary_encode()
        codes = order_codes(encoded.dictionary).take(arrays.to_numpy(encoded.indices))
    elif pa.types.is_struct(values.type) or pa.types.is_signed_integer(values.type):
        codes = order_codes(values)
    else:
        codes = np.unique(arrays.to_numpy(values), return_inverse=True)[1]
    a_row = np.full(int(codes.max()) + 1, -1)
    a_row[codes] = np.arange(len(codes))
    occurs = a_row >= 0
    distinct = take_rows(values, a_row[occurs])
    return Keys((np.cumsum(occurs) - 1).take(codes), len(distinct), distinct)
