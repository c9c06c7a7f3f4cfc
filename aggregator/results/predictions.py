"""Writes the merged, index-ordered `predictions.parquet`, with ordinary lists for tensors."""

from __future__ import annotations

import io
import zlib
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.pipeline.kept_rows import KeptRows
from aggregator.settings import OnProgress
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.take import rows_within
from writer.format import column_types, paths
from writer.format.columns import INDEX
from writer.format.result import PredictionsFile
from writer.format.shards import leaf_types

_ROW_GROUP_BYTES = 32 << 20
# Parquet spends 8 bytes or more on each pixel of a row group while it encodes.
_ROW_GROUP_BYTES_WITH_MAPS = 4 << 20


class _Checksummed(io.RawIOBase):
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.size = self.crc32 = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._stream.write(data)
        self.size += len(data)
        self.crc32 = zlib.crc32(data, self.crc32)
        return len(data)


def write_predictions(
    evaluation: Evaluation, kept: KeptRows, report: OnProgress
) -> PredictionsFile:
    with evaluation.folder.replace(paths.PREDICTIONS) as stream:
        return write_merged(evaluation, kept, stream, report)


def write_merged(
    evaluation: Evaluation, kept: KeptRows, stream: BinaryIO, report: OnProgress
) -> PredictionsFile:
    """Writes the `kept` rows as one Parquet file."""
    types = {INDEX: evaluation.layout.index, **evaluation.layout.columns}
    schema = pa.schema([(name, column_types.to_arrow(kind)) for name, kind in types.items()])
    leaves = {path: leaf for field in schema for path, leaf in leaf_types(field.name, field.type)}
    # Compressing floats takes most of the time and saves little.
    codecs = {
        path: "none" if pa.types.is_floating(leaf) else "zstd" for path, leaf in leaves.items()
    }
    maps = [
        path
        for path, leaf in leaves.items()
        if path.endswith(2 * ".list.element") and pa.types.is_integer(leaf)
    ]
    # zstd alone is slow and poor on runs of 8-byte values.
    by_dictionary = [path for path in maps if leaves[path].byte_width == 8]
    group_bytes = _ROW_GROUP_BYTES_WITH_MAPS if maps else _ROW_GROUP_BYTES
    rows_per_chunk, done = rows_within(evaluation, group_bytes), 0
    sink = _Checksummed(stream)
    with pq.ParquetWriter(
        sink, schema, compression=codecs, use_dictionary=by_dictionary, write_statistics=[INDEX]
    ) as parquet:
        for chunk in kept.read("kept", list(types), rows_per_chunk, lambda _, columns: columns):
            parquet.write_table(pa.Table.from_arrays(list(chunk.values()), schema=schema))
            done += len(chunk[INDEX])
            report("Writing predictions", done, kept.counts.kept)
    return PredictionsFile(sink.size, f"{sink.crc32:08x}")
