"""The unit that an evaluation is made of, whichever kind of record committed it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from writer.format.records import Layout, Marker, Shard


@dataclass(frozen=True, kw_only=True)
class Segment:
    """Shards that one process committed together. A rank's marker commits one segment."""

    rank: int
    host: str
    nonce: str
    shards: Sequence[Shard]
    layout: Layout | None
    seconds: Mapping[str, float]

    @staticmethod
    def of_marker(marker: Marker) -> Segment:
        return Segment(
            rank=marker.rank,
            host=marker.host,
            nonce=marker.nonce,
            shards=marker.shards,
            layout=marker.layout,
            seconds=marker.seconds,
        )

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)
