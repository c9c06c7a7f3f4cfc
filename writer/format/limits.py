"""Bounds on what a rank may log, to which the writer holds batches and the aggregator markers."""

from __future__ import annotations

from typing import Any

from writer.format.column_types import NUMBERS
from writer.format.columns import INDEX
from writer.format.records import Layout

MAX_COLUMNS = 10_000
MAX_STRUCT_FIELDS = 1000
MAX_NESTING = 64
MAX_CLASSES = 1 << 24
# Arrow and Parquet count in 32 bits, and a batch may share its shard with 8 MiB of others.
MAX_BATCH_VALUES = MAX_SAMPLE_BYTES = (1 << 31) - (1 << 24)
MANY_KEYS = (
    f"dicts with over {MAX_STRUCT_FIELDS:,} different keys. Where the keys are data, such as "
    "tokens, log each dict as {'keys': list(d), 'values': list(d.values())}"
)
_LEAVES = NUMBERS | {"string", "binary", "null"}


def layout_excess(layout: Layout) -> str | None:
    """Says which bound the layout passes, if any."""
    if len(layout.columns) + len(layout.batch_values) > MAX_COLUMNS:
        return f"over {MAX_COLUMNS:,} columns. Stack related ones into one [B, N] column"
    for name, count in layout.classes.items():
        if count > MAX_CLASSES:
            return f"over {MAX_CLASSES:,} classes in {name[:80]!r}. Log top_k(logits, k) instead"
    for name, column_type in {INDEX: layout.index, **layout.columns}.items():
        if excess := _type_excess(column_type, MAX_NESTING):
            return f"in column {name[:80]!r} {excess}"
    return None


def _type_excess(declared: Any, depth: int) -> str | None:
    if isinstance(declared, str) and declared in _LEAVES:
        return None
    if not depth:
        return f"values nested over {MAX_NESTING} deep. Flatten them"
    if isinstance(declared, dict) and len(declared) == 1:
        if "list" in declared:
            return _type_excess(declared["list"], depth - 1)
        if isinstance(fields := declared.get("struct"), dict):
            if len(fields) > MAX_STRUCT_FIELDS:
                return MANY_KEYS
            return next(filter(None, (_type_excess(f, depth - 1) for f in fields.values())), None)
    return "a type that is unknown"
