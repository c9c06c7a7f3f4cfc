"""Bounds on what a marker may declare, far above real use. Others can write to the directory."""

from __future__ import annotations

from collections.abc import Iterable

from writer.format.limits import layout_excess
from writer.format.records import Layout, Shard
from writer.format.shards import MAX_DECODED_BYTES


def exceeded_limit(shards: Iterable[Shard], layout: Layout | None) -> str | None:
    if any(max(shard.bytes, shard.rows) > MAX_DECODED_BYTES for shard in shards):
        return f"a shard of over {MAX_DECODED_BYTES:,} bytes or rows"
    return layout_excess(layout) if layout else None
