"""An evaluation's rows without their repeats, with their statistics, in ranges of ids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import joined
from aggregator.pipeline.dedup import Selection
from aggregator.pipeline.rereading import Wanted, reread
from aggregator.pipeline.tables import taken
from aggregator.pipeline.tasks import Tasks
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import read_rows_at
from aggregator.spilling.workspace import Piece
from writer.format.arrays import Array, ids_at
from writer.format.columns import INDEX
from writer.format.messages import some_of

Output = TypeVar("Output")
# The kept rows, or else each dropped row after its kept copy. Both are in the order of the ids.
Which: TypeAlias = Literal["kept", "repeats"]

SHOWN = 8


class Counts(NamedTuple):
    """How many distinct ids there are, and how many rows are kept and dropped."""

    samples: int
    kept: int
    dropped: int


class SomeIds(NamedTuple):
    """How many rows or ids something was found at, and the first few ids."""

    total: int
    ids: list[Any]

    @staticmethod
    def at(index: pa.Array, rows: Array) -> SomeIds:
        return SomeIds(len(rows), ids_at(index, rows[:SHOWN]) if len(rows) else [])

    @staticmethod
    def joined(parts: Iterable[SomeIds]) -> SomeIds:
        total, ids = 0, list[Any]()
        for part in parts:
            total, ids = total + part.total, [*ids, *part.ids][:SHOWN]
        return SomeIds(total, ids)

    def __str__(self) -> str:
        return some_of(self.ids, self.total)


@dataclass(frozen=True)
class StoredStatistics:
    """Describes the statistics that some metrics share. Their columns are `(number, name)`.

    `unset` are the flags that no row has, which are not stored.
    """

    number: int
    shapes: Mapping[str, tuple[int, ...]]
    unset: frozenset[str]
    nbytes: int

    @property
    def columns(self) -> list[tuple[int, str]]:
        return [(self.number, name) for name in self.shapes if name not in self.unset]


@dataclass(frozen=True)
class IdRange:
    """The rows of some consecutive ids: their index, draws, weights and statistics.

    A range that is spilled holds only its kept rows, in order. One in memory holds every row as it
    was logged, since many metrics only count and need no order.
    """

    counts: Counts
    in_memory: bool
    columns: Mapping[Hashable, Piece]  # each is a list of arrays, to be joined
    selected: Piece  # the `Selection`, and the draws of the dropped rows

    @property
    def selection(self) -> Selection:
        """The rows, by their numbers in the whole evaluation."""
        selection: Selection = self.selected.load()[0]
        return selection

    def dropped_draws(self) -> Array:
        return np.asarray(self.selected.load()[1])

    def stored(self, name: Hashable) -> Any:
        return joined(self.columns[name].load())

    def of_kept(self, name: Hashable) -> Any:
        """A column at the kept rows, in index order."""
        return self._at_kept(self.stored(name))

    def where(self, name: Hashable, test: Callable[[Any], Array]) -> tuple[SomeIds, Array]:
        """Finds the kept rows whose value passes a test. Returns their ids and their numbers."""
        if not (passes := test(self.stored(name))).any():
            return SomeIds(0, []), np.zeros(0, np.int64)
        found = np.flatnonzero(self._at_kept(passes))
        return SomeIds.at(self.of_kept(INDEX), found), self.selection.kept[found]

    def rows_of(self, which: Which) -> Array:
        selection = self.selection
        if which == "kept":
            return selection.kept
        return np.column_stack([selection.originals, selection.dropped]).reshape(-1)

    def _at_kept(self, values: Any) -> Any:
        return taken(values, self.selection.kept) if self.in_memory else values


@dataclass(frozen=True)
class KeptRows:
    """All the ranges of ids, in order. In memory there is one.

    A function that is given to `each` or `read` may be pickled.
    """

    tasks: Tasks
    ranges: list[IdRange]
    first_ids: list[Any]  # the first three that were logged
    statistics: Mapping[Hashable, StoredStatistics | Undefined]  # by `statistics_key`

    @cached_property
    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*(one.counts for one in self.ranges), strict=True)))

    @property
    def whole(self) -> IdRange:
        """The one range of an evaluation that is in memory."""
        assert self.tasks.in_memory
        return self.ranges[0]

    def each(self, work: Callable[[IdRange], Output]) -> Iterator[Output]:
        """Calls `work` on each range that has rows, in order."""
        return self.tasks.map("Checking rows", work, [r for r in self.ranges if any(r.counts)])

    def read(
        self,
        which: Which,
        names: Sequence[str],
        rows_per_chunk: int,
        work: Callable[[Array, Columns], Output],
    ) -> Iterator[Output]:
        """Reads logged columns again, and calls `work` with each chunk's row numbers and values."""
        if self.tasks.in_memory:
            rows, step = self.whole.rows_of(which), rows_per_chunk
            chunks = enumerate(read_rows_at(self.tasks.evaluation, rows, names, step))
            return (work(rows[at * step :][:step], chunk) for at, chunk in chunks)
        sizes = [r.counts.kept if which == "kept" else 2 * r.counts.dropped for r in self.ranges]
        wanted: list[Wanted] = [
            (start, partial(one.rows_of, which))
            for one, start, size in zip(self.ranges, accumulate([0, *sizes]), sizes, strict=False)
            if size
        ]
        return reread(self.tasks, wanted, sum(sizes), names, rows_per_chunk, work)

    def without_columns(self) -> KeptRows:
        """Lets go of the ids and the statistics, which can be large. `read` needs neither."""
        return replace(self, ranges=[replace(one, columns={}) for one in self.ranges])
