"""A shard's bytes: one Parquet file, in which tensors of one shape are rows of raw bytes.

Parquet's list encoding is several times slower than raw bytes, and has no bfloat16.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from writer.format import arrays
from writer.format.arrays import Array
from writer.format.records import Layout

_BATCH_ROWS = b"gatherless.batch_rows"
_LAYOUT = b"gatherless.layout"
_DTYPE = b"gatherless.dtype"
_SHAPE = b"gatherless.shape"
MAX_DECODED_BYTES = 16 << 30
_ROW_GROUP_BYTES = 256 << 20  # a Parquet page cannot pass 2 GiB


@dataclass(frozen=True)
class RawColumn:
    """A column of tensors of one shape, to be stored as rows of raw bytes."""

    values: Array
    dtype: str


def encode_shard(
    columns: Mapping[str, pa.Array | RawColumn], batch_rows: Sequence[int], layout: Layout
) -> memoryview:
    fields, values, codecs = [], [], {}
    for name, column in columns.items():
        if isinstance(column, RawColumn):
            field, array = _as_bytes(name, column)
            # Label maps shrink a hundredfold. Scores do not shrink at all.
            codecs[name] = "none" if "float" in column.dtype else "zstd"
        else:
            field, array = pa.field(name, column.type), column
            if pa.types.is_primitive(column.type):
                field = field.with_nullable(column.null_count > 0 or pa.types.is_null(column.type))
            else:
                codecs.update({path: "zstd" for path, _ in leaf_types(name, column.type)})
        fields.append(field)
        values.append(array)
    schema = pa.schema(
        fields, {_BATCH_ROWS: json.dumps(list(batch_rows)), _LAYOUT: msgspec.json.encode(layout)}
    )
    table = pa.Table.from_arrays(values, schema=schema)
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=max(1, len(table) * _ROW_GROUP_BYTES // max(table.nbytes, 1)),
        compression=codecs or "none",
        use_dictionary=False,
        write_statistics=False,
    )
    return memoryview(sink.getvalue()).cast("B")


def decode_shard(data: bytes, names: Collection[str]) -> tuple[dict[str, pa.Array], Array]:
    """The named columns, with tensors as nested lists, and the rows in each logged batch."""
    file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
    _refuse_if_huge(file.metadata)
    table = file.read(columns=list(names), use_threads=False)
    columns = {}
    for name in names:
        array, metadata = arrays.single(table[name]), table.field(name).metadata or {}
        columns[name] = _from_bytes(array, metadata) if _DTYPE in metadata else array
    return columns, np.array(json.loads(file.schema_arrow.metadata[_BATCH_ROWS]), np.int64)


def _refuse_if_huge(metadata: pq.FileMetaData) -> None:
    """Raises `ValueError` for a shard that would decode to too many bytes.

    A few kilobytes of Parquet can stand for terabytes of repeated values.
    """
    # Not from the column chunks' own metadata: pyarrow aborts the process where that is malformed.
    row_bytes = sum(max(8, metadata.schema.column(at).length) for at in range(metadata.num_columns))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    total = sum(max(group.total_byte_size, group.num_rows * row_bytes) for group in groups)
    if total > MAX_DECODED_BYTES:
        raise ValueError(
            f"it would decode to {total:,} bytes, and the limit is {MAX_DECODED_BYTES:,}"
        )


def describe_shard(data: bytes) -> tuple[Layout, int]:
    """What the rank had logged when it wrote this shard, and the shard's rows."""
    file = pq.ParquetFile(pa.BufferReader(data))
    try:
        layout = msgspec.json.decode(file.schema_arrow.metadata[_LAYOUT], type=Layout)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    return layout, file.metadata.num_rows


def _as_bytes(name: str, column: RawColumn) -> tuple[pa.Field, pa.Array]:
    values = np.ascontiguousarray(column.values)
    row_type = pa.binary(values[0].nbytes)
    metadata = {_DTYPE: column.dtype, _SHAPE: json.dumps(values.shape[1:])}
    return (
        pa.field(name, row_type, nullable=False, metadata=metadata),
        pa.Array.from_buffers(row_type, len(values), [None, pa.py_buffer(values)]),
    )


def _from_bytes(array: pa.Array, metadata: Mapping[bytes, bytes]) -> pa.Array:
    dtype, width = metadata[_DTYPE].decode(), array.type.byte_width
    raw = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    values = arrays.widen(raw.view("uint16" if dtype == "bfloat16" else dtype), dtype)
    return arrays.from_numpy(values.reshape(len(array), *json.loads(metadata[_SHAPE])))


def leaf_types(path: str, arrow_type: pa.DataType) -> list[tuple[str, pa.DataType]]:
    """The Parquet columns that a field becomes, by the paths that writer options take."""
    if pa.types.is_list(arrow_type):
        return leaf_types(f"{path}.list.element", arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        return [leaf for f in arrow_type for leaf in leaf_types(f"{path}.{f.name}", f.type)]
    return [(path, arrow_type)]
