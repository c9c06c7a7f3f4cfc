"""The rows that are kept, as the checks and the merged file see them wherever they are held."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.pipeline.dedup import Selection
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import read_rows_at
from writer.format.arrays import Array, ids_at, take_rows, to_numpy
from writer.format.columns import DRAW, INDEX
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


class IdRange(Protocol):
    """Every logged row of some consecutive ids."""

    @property
    def selection(self) -> Selection:
        """The rows, by their numbers in the whole evaluation."""

    def of_kept(self, name: str) -> pa.Array:
        """The kept rows' index, draw or weight."""

    def dropped_draws(self) -> Array: ...


class KeptRows(Protocol):
    """All the ranges of ids. A function that is given to these may be pickled."""

    @property
    def counts(self) -> Counts: ...

    @property
    def first_ids(self) -> list[Any]:
        """The first three that were logged."""

    def each(self, work: Callable[[IdRange], Output]) -> Iterator[Output]:
        """Calls `work` on each range that has rows, in order."""

    def read(
        self,
        which: Which,
        names: Sequence[str],
        rows_per_chunk: int,
        work: Callable[[Array, Columns], Output],
    ) -> Iterator[Output]:
        """Reads logged columns again, and calls `work` with each chunk's row numbers and values."""

    def close(self) -> None:
        """Frees what has been put aside."""


@dataclass(frozen=True)
class RowsInMemory:
    """The `KeptRows` of an evaluation that fits in memory, where all its ids are one range."""

    evaluation: Evaluation
    bookkeeping: Columns
    selection: Selection

    @property
    def counts(self) -> Counts:
        return counts_of(self.selection)

    @property
    def first_ids(self) -> list[Any]:
        return first_ids_of(self.bookkeeping[INDEX])

    def of_kept(self, name: str) -> pa.Array:
        return take_rows(self.bookkeeping[name], self.selection.kept)

    def dropped_draws(self) -> Array:
        return np.asarray(to_numpy(self.bookkeeping[DRAW])[self.selection.dropped])

    def each(self, work: Callable[[IdRange], Output]) -> Iterator[Output]:
        return map(work, [self] if len(self.bookkeeping[INDEX]) else [])

    def read(
        self,
        which: Which,
        names: Sequence[str],
        rows_per_chunk: int,
        work: Callable[[Array, Columns], Output],
    ) -> Iterator[Output]:
        rows = rows_named(self.selection, which)
        chunks = enumerate(read_rows_at(self.evaluation, rows, names, rows_per_chunk))
        return (work(rows[at * rows_per_chunk :][:rows_per_chunk], chunk) for at, chunk in chunks)

    def close(self) -> None:
        pass


def counts_of(selection: Selection) -> Counts:
    return Counts(selection.samples, len(selection.kept), len(selection.dropped))


def first_ids_of(index: pa.Array) -> list[Any]:
    return ids_at(index, np.arange(min(3, len(index))))


def rows_named(selection: Selection, which: Which) -> Array:
    if which == "kept":
        return selection.kept
    return np.column_stack([selection.originals, selection.dropped]).reshape(-1)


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
