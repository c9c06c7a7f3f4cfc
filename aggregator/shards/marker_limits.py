"""Bounds on what a marker may declare, far above real use. Others can write to the directory."""

from __future__ import annotations

from typing import Any

from writer.format.column_types import MAX_STRUCT_FIELDS, NUMBERS
from writer.format.columns import INDEX
from writer.format.records import Marker
from writer.format.shards import MAX_DECODED_BYTES

MAX_COLUMNS = 10_000
MAX_NESTING = 64
MAX_CLASSES = 1 << 24
_LEAVES = NUMBERS | {"string", "binary", "null"}


def exceeded_limit(marker: Marker) -> str | None:
    if any(max(shard.bytes, shard.rows) > MAX_DECODED_BYTES for shard in marker.shards):
        return f"a shard of over {MAX_DECODED_BYTES:,} bytes or rows"
    if (layout := marker.layout) is None:
        return None
    if len(layout.columns) + len(layout.batch_values) > MAX_COLUMNS:
        return f"over {MAX_COLUMNS:,} columns"
    if max(layout.classes.values(), default=0) > MAX_CLASSES:
        return f"over {MAX_CLASSES:,} classes"
    for name, column_type in {INDEX: layout.index, **layout.columns}.items():
        if not _is_type(column_type, MAX_NESTING):
            return f"for {name[:80]!r} a type that is unknown, or nested over {MAX_NESTING} deep"
    return None


def _is_type(declared: Any, depth: int) -> bool:
    if isinstance(declared, str):
        return declared in _LEAVES
    if not depth or not isinstance(declared, dict) or len(declared) != 1:
        return False
    if "list" in declared:
        return _is_type(declared["list"], depth - 1)
    fields = declared.get("struct")
    if not isinstance(fields, dict) or len(fields) > MAX_STRUCT_FIELDS:
        return False
    return all(_is_type(field, depth - 1) for field in fields.values())
