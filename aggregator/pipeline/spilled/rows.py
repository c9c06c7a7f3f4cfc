"""An evaluation's kept rows and their statistics, put aside by ranges of ids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Statistics
from aggregator.pipeline.dedup import Selection
from aggregator.pipeline.kept_rows import Counts, IdRange, Which, rows_named
from aggregator.pipeline.spilled.rereading import Wanted, reread
from aggregator.pipeline.spilled.sizing import Tasks
from aggregator.shards.shard_file import Columns
from aggregator.spilling.workspace import Piece
from writer.format.arrays import Array

Output = TypeVar("Output")

# Beside the index, draws and weights by their names, and statistics by a number and their names.
ROW, REPEATS = ("row",), ("repeats",)


@dataclass(frozen=True)
class SpilledStatistics:
    """Describes the statistics that some metrics share. `unset` are flags that no row has."""

    number: int
    shapes: Mapping[str, tuple[int, ...]]
    unset: frozenset[str]
    nbytes: int

    @staticmethod
    def of(number: int, statistics: Statistics) -> SpilledStatistics:
        return SpilledStatistics(
            number,
            {name: getattr(values, "shape", ())[1:] for name, values in statistics.items()},
            frozenset(name for name, values in statistics.items() if _is_unset(values)),
            sum(values.nbytes for values in statistics.values()),
        )

    @staticmethod
    def joined(parts: Sequence[SpilledStatistics]) -> SpilledStatistics | Undefined:
        first, unset = parts[0], frozenset.intersection(*(one.unset for one in parts))
        if any(one.shapes != first.shapes for one in parts):
            return Undefined("Shards gave statistics of different names or shapes.")
        return SpilledStatistics(first.number, first.shapes, unset, sum(p.nbytes for p in parts))

    @property
    def stored(self) -> list[tuple[int, str]]:
        return [(self.number, name) for name in self.shapes if name not in self.unset]


def _is_unset(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype == bool and values.ndim == 1 and not values.any()
    return bool(pa.types.is_boolean(values.type) and values.false_count == len(values))


@dataclass(frozen=True)
class SpilledRange:
    """One range of ids, with a piece for each column of its kept rows, in order."""

    counts: Counts
    pieces: Mapping[Hashable, Piece | None]

    def of_kept(self, name: Hashable) -> Any:
        piece = self.pieces[name]
        assert piece is not None
        return piece.load()

    @property
    def selection(self) -> Selection:
        dropped, originals, _ = self._repeats()
        return Selection(self.of_kept(ROW), dropped, originals, self.counts.samples)

    def dropped_draws(self) -> Array:
        return self._repeats()[2]

    def _repeats(self) -> tuple[Array, Array, Array]:
        none = np.zeros(0, np.int64)
        return self.of_kept(REPEATS) if self.counts.dropped else (none, none, none)


@dataclass(frozen=True)
class SpilledRows:
    """The `KeptRows` of an evaluation that has been put aside, with statistics by their key."""

    tasks: Tasks
    ranges: list[SpilledRange]
    first_ids: list[Any]
    statistics: Mapping[Hashable, SpilledStatistics | Undefined]

    @cached_property
    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*(one.counts for one in self.ranges), strict=True)))

    @cached_property
    def starts(self) -> Array:
        """Where each range's kept rows begin among all, and then their number."""
        return np.cumsum([0, *(one.counts.kept for one in self.ranges)])

    def each(self, work: Callable[[IdRange], Output]) -> Iterator[Output]:
        return self.tasks.map("Checking rows", work, self.ranges)

    def read(
        self,
        which: Which,
        names: Sequence[str],
        rows_per_chunk: int,
        work: Callable[[Array, Columns], Output],
    ) -> Iterator[Output]:
        sizes = [
            one.counts.kept if which == "kept" else 2 * one.counts.dropped for one in self.ranges
        ]
        wanted: list[Wanted] = [
            (start, partial(_rows_of, one, which))
            for one, start, size in zip(self.ranges, accumulate([0, *sizes]), sizes, strict=False)
            if size
        ]
        return reread(self.tasks, wanted, sum(sizes), names, rows_per_chunk, work)

    def close(self) -> None:
        self.tasks.workspace.close()


def _rows_of(id_range: SpilledRange, which: Which) -> Array:
    return rows_named(id_range.selection, which)
