"""A committed evaluation: its segments, and the shards that they list.

Rows are numbered through all shards, by rank and then in the order logged.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from aggregator.shards.segment import Segment
from aggregator.shards.shard_file import ShardFile
from aggregator.shards.tensor_parts import find_teams
from aggregator.shards.verdicts import Scored, read_table, tasks_completed
from writer.format.arrays import Array
from writer.format.records import Layout, read_if_valid
from writer.format.result import Published, identity_of
from writer.format.resumable.records import Resumable
from writer.storage.folder import Folder


class _Signed(Resumable, frozen=True, kw_only=True):
    """What a marker and a seal have in common."""

    nonce: str


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The segments that count, in order of rank, and what they agree on.

    `digest` identifies them. There are fewer than `world_size` only for a partial result.
    """

    folder: Folder
    segments: Sequence[Segment]
    world_size: int
    size: int | None
    draws: int | None
    layout: Layout
    digest: str
    nonces: list[str]  # what a job looks for in a result, to know that it is its own
    signed_file: str  # the marker or seal with the first of those
    named_metrics: list[str]  # those that the writers asked for
    meta: Any
    launch: str | None = None
    weights: str | None = None
    # These are None unless it is resumable. Its `rank`s then number its workers.
    resume: Any = None
    workers: int | None = None
    redone: int | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    # The scorers whose columns `layout` and `shards` have, beside the logged ones.
    scored: Sequence[Scored] = ()
    # The heads that have a task only through those columns.
    scored_heads: Collection[str] = ()

    @property
    def name(self) -> str:
        return identity_of(self.folder)[0]

    def is_source_of(self, published: Published) -> bool:
        """Tells whether a result's numbers were computed from these very segments."""
        return published.state == "complete" and published.markers_digest == self.digest

    def is_still_stored(self) -> bool:
        """Tells whether the folder still holds this evaluation, and not nothing or a rerun."""
        found = read_if_valid(self.folder, self.signed_file, _Signed)
        return found is not None and found.nonce == self.nonces[0]

    @property
    def has_ranks(self) -> bool:
        return self.workers is None

    def with_scored(self, scored: Sequence[Scored]) -> Evaluation:
        """Returns the evaluation with these scorers' columns, in place of any that it has."""
        scored = sorted(scored, key=lambda one: one.scorer)
        logged = {n: kind for n, kind in self.layout.columns.items() if not self.scored_in([n])}
        added = {name: kind for one in scored for name, kind in one.columns.items()}
        tasks = {h: task for h, task in self.layout.tasks.items() if h not in self.scored_heads}
        implied = {h: task for h, task in tasks_completed(logged, added).items() if h not in tasks}
        layout = structs.replace(self.layout, columns=logged | added, tasks=tasks | implied)
        return replace(self, layout=layout, scored=scored, scored_heads=tuple(implied))

    def scored_in(self, columns: Collection[str]) -> list[Scored]:
        """Finds the scorers that gave any of these columns."""
        return [one for one in self.scored if not one.columns.keys().isdisjoint(columns)]

    def explain_missing_verdicts(self, columns: Collection[str]) -> str:
        """Names the samples that a scorer has left without these columns, if there are any."""
        return " ".join(one.failure for one in self.scored_in(columns) if one.failure)

    @property
    def rows(self) -> int:
        return sum(shard.listed.rows for shard in self._logged_shards)

    @cached_property
    def shards(self) -> list[ShardFile]:
        """The shards with rows of their own. The others only add parts of tensors to these."""
        if not self.scored:
            return self._logged_shards
        tables = [read_table(self.folder, one, self.rows) for one in self.scored]
        shards, start = [], 0
        for shard in self._logged_shards:
            # Copies, since a slice that is sent to Ray would take the whole column with it.
            verdicts = {
                name: pa.concat_arrays([column.slice(start, shard.listed.rows)])
                for table in tables
                for name, column in table.items()
            }
            shards.append(replace(shard, verdicts=verdicts))
            start += shard.listed.rows
        return shards

    @cached_property
    def _logged_shards(self) -> list[ShardFile]:
        return [
            shard
            for first, *others in find_teams(self.segments)
            for shard in self._files(first, [self._files(other) for other in others])
        ]

    def _files(
        self, segment: Segment, partners: Sequence[Sequence[ShardFile]] = ()
    ) -> list[ShardFile]:
        starts = accumulate((shard.rows for shard in segment.shards), initial=0)
        pairs = zip(segment.shards, starts, strict=False)
        return [ShardFile(self.folder, segment.rank, one, start, partners) for one, start in pairs]

    @cached_property
    def shard_starts(self) -> Array:
        """Each shard's first row, then the number of rows."""
        return np.cumsum([0, *(shard.listed.rows for shard in self.shards)])

    @cached_property
    def rank_starts(self) -> Array:
        """Each rank's first row, then the number of rows."""
        ranks = [shard.rank for shard in self.shards]
        return self.shard_starts[np.searchsorted(ranks, np.arange(self.world_size + 1))]

    def ranks_of(self, rows: Array) -> Array:
        return np.searchsorted(self.rank_starts, rows, "right") - 1
