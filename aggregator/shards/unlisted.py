"""Opens a shard that no marker lists yet, for the work that starts before an attempt is whole."""

from __future__ import annotations

from aggregator.shards.files import rank_of_shard
from aggregator.shards.shard_file import ShardFile
from writer.format.records import Layout, Shard, crc32
from writer.format.shards import describe_shard
from writer.storage.folder import Folder

_MAX_BYTES = 256 << 20


def open_unlisted(attempt: Folder, file: str) -> tuple[ShardFile, Layout] | None:
    """Reads a shard into memory, and describes it as its marker would.

    Returns None if it holds slices, since only the markers say which other shards go with it.
    """
    data = attempt.read(file, _MAX_BYTES)
    layout, rows = describe_shard(data)
    if layout.slicing:
        return None
    listed = Shard(file, rows, len(data), crc32(data), len(data))
    return ShardFile(attempt, rank_of_shard(file) or 0, listed, data=data), layout
