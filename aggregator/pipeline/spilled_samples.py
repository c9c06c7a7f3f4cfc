"""Gives a metric its samples when they have been spilled, and runs its work on each range."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

import numpy as np

from aggregator.metrics.rows import Rows, Sharing
from aggregator.metrics.samples import (
    RANGE_ROWS,
    Gather,
    LoggedStatistics,
    Samples,
    joined,
)
from aggregator.pipeline.footprint import WORKING_BYTES_PER_ROW, grouping_bytes_per_row
from aggregator.pipeline.kept_rows import IdRange, KeptRows, StoredStatistics
from aggregator.pipeline.summarise import (
    COPIES_OF_STATISTICS,
    NEEDS_EVERY_ROW,
    as_weights,
    join_bookkeeping,
    read_again,
)
from aggregator.planning.plan import Planned
from aggregator.shards.shard_file import Columns
from aggregator.spilling.memory import Memory
from aggregator.spilling.workspace import Piece, columns_of
from writer.format.arrays import Array
from writer.format.columns import INDEX

Part = TypeVar("Part")
Sent = TypeVar("Sent")
Gathered = TypeVar("Gathered")

_ACTIVITY = "Computing by ranges"
# What is exchanged is a few of the columns, so it takes fewer tasks. Ray would also keep small
# pieces in the driver.
_RANGES_PER_GATHER = 3


def spilled_samples(
    rows: KeptRows, planned: Planned, statistics: StoredStatistics, weight: str | None
) -> Samples:
    return _SpilledSamples(rows, planned, _Reader(statistics, weight))


@dataclass(frozen=True)
class _Stretch:
    """Consecutive kept rows, as the ranges that hold them and the rows to take of each."""

    parts: Sequence[tuple[IdRange, slice]]

    def __len__(self) -> int:
        return sum(span.stop - span.start for _, span in self.parts)

    def load(self, name: Hashable) -> Any:
        parts = [id_range.of_kept(name)[span] for id_range, span in self.parts]
        return join_bookkeeping(parts) if isinstance(name, str) else joined(parts)


class _LoadedWhenUsed(Mapping[str, Any]):
    def __init__(self, names: Collection[str], load: Callable[[str], Any]) -> None:
        self._names, self._load, self._loaded = names, load, dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class _Reader:
    """Turns a stretch into `Samples`, less those that have the flag `left_out`."""

    statistics: StoredStatistics
    weight: str | None
    left_out: str | None = None

    def rows(self, source: LoggedStatistics, start: int, stop: int) -> Array:
        if self.left_out is None:
            return np.arange(start, stop)
        return start + np.flatnonzero(~source.statistics[self.left_out][start:stop])

    def by_range(self, work: Callable[[Samples], Part], size: int, stretch: _Stretch) -> list[Part]:
        source, total, found = _LoadedSource(self, stretch, _cannot_reread), len(stretch), []
        for start in range(0, total, size):
            if len(rows := self.rows(source, start, min(start + size, total))):
                with np.errstate(all="ignore"):
                    found.append(work(Samples(source, rows, is_whole=False)))
        return found


class _LoadedSource(LoggedStatistics):
    """Loads each column of a stretch when it is first used."""

    def __init__(
        self, reader: _Reader, stretch: _Stretch, reread: Callable[[Array, int], Iterator[Rows]]
    ) -> None:
        def load(name: str) -> Any:
            if name in reader.statistics.unset:
                return np.zeros(len(stretch), bool)
            return stretch.load((reader.statistics.number, name))

        vars(self).update(
            statistics=_LoadedWhenUsed(reader.statistics.shapes, load),
            weight=as_weights(stretch.load(reader.weight)) if reader.weight else None,
            reread=reread,
            dropped=np.zeros(0, np.int64),
            stretch=stretch,
        )

    @cached_property
    def index(self) -> Any:
        return vars(self)["stretch"].load(INDEX)


def _cannot_reread(rows: Array, rows_per_chunk: int) -> Iterator[Rows]:
    raise TypeError("a range cannot read its rows again: use by_chunk")


class _SpilledSamples(Samples):
    """Works on ranges where they lie. Anything else first loads all the rows, if they fit."""

    def __init__(self, rows: KeptRows, planned: Planned, reader: _Reader) -> None:
        Sharing.__init__(self)
        self._spilled, self._planned, self._reader = rows, planned, reader
        # Where each range's kept rows begin among all, and then their number.
        self._starts = [0, *accumulate(one.counts.kept for one in rows.ranges)]
        self.is_whole, self.resampled, self.parts = reader.left_out is None, None, None

    @cached_property
    def source(self) -> LoggedStatistics:  # type: ignore[override]
        tasks, count = self._spilled.tasks, self._spilled.counts.kept
        per_row = WORKING_BYTES_PER_ROW + grouping_bytes_per_row(tasks.evaluation, [self._planned])
        nbytes = COPIES_OF_STATISTICS * self._reader.statistics.nbytes + per_row * count
        self.memory.require_room(nbytes, NEEDS_EVERY_ROW)
        everything, planned = self._stretch(0, count), self._planned

        def reread(rows: Array, rows_per_chunk: int) -> Iterator[Rows]:
            kept = joined([one.selection.kept for one in self._spilled.ranges])
            return read_again(tasks.evaluation, planned, kept[rows], rows_per_chunk)

        return _LoadedSource(self._reader, everything, reread)

    @cached_property
    def _chosen_rows(self) -> Array:  # type: ignore[override]
        return self._reader.rows(self.source, 0, self._spilled.counts.kept)

    @cached_property
    def _count(self) -> int:
        return sum(self.by_range(len)) if self._reader.left_out else self._spilled.counts.kept

    def __len__(self) -> int:
        return self._count

    @property
    def names(self) -> Collection[str]:
        return self._reader.statistics.shapes

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._reader.statistics.shapes[name]

    def length_of_first(self, name: str) -> int:
        return len(self._stretch(0, 1).load((self._reader.statistics.number, name))[0])

    @property
    def memory(self) -> Memory:
        return self._spilled.tasks.execution.memory

    def may_have(self, flag: str) -> bool:
        return flag in self and flag not in self._reader.statistics.unset

    @property
    def is_weighted(self) -> bool:
        return self._reader.weight is not None

    def for_counting(self) -> Samples:
        return self

    def without(self, flag: str) -> Samples:
        if self._reader.left_out not in (None, flag):
            return super().without(flag)
        return _SpilledSamples(self._spilled, self._planned, replace(self._reader, left_out=flag))

    def by_range(self, work: Callable[[Samples], Part], rows: int = RANGE_ROWS) -> Iterator[Part]:
        run = partial(self._reader.by_range, work, rows)
        return chain.from_iterable(self._spilled.tasks.map(_ACTIVITY, run, self._stretches(rows)))

    def exchange(
        self, split: Callable[[Samples], tuple[Part, Sequence[Sent]]], rows: int, count: int
    ) -> tuple[list[Part], Gather[Sent]]:
        tasks, reader = self._spilled.tasks, self._reader
        bundles = min(count, max(1, len(self._spilled.ranges) // _RANGES_PER_GATHER))
        spans = [
            range(*ends) for ends in pairwise(n * count // bundles for n in range(bundles + 1))
        ]

        def split_stretch(stretch: _Stretch) -> tuple[list[Part], list[Any]]:
            found = reader.by_range(split, rows, stretch)
            sent = [[[pieces[at] for _, pieces in found] for at in span] for span in spans]
            return [summary for summary, _ in found], sent

        scattered = tasks.scatter(_ACTIVITY, split_stretch, self._stretches(rows), bundles)
        by_bundle = columns_of([pieces for _, pieces in scattered], bundles)

        def gather(work: Callable[[int, Sequence[Sent]], Gathered]) -> Iterator[Gathered]:
            items = list(zip(spans, by_bundle, strict=True))
            return chain.from_iterable(tasks.map(_ACTIVITY, partial(_gather, work), items))

        return [summary for summaries, _ in scattered for summary in summaries], gather

    def by_chunk(
        self, work: Callable[[Rows, Array | None, Samples | None], Part], rows_per_chunk: int
    ) -> Iterator[Part]:
        if self._reader.left_out:
            return super().by_chunk(work, rows_per_chunk)
        head, weight = self._planned.context.head, self._reader.weight
        names = list(dict.fromkeys([INDEX, *self._planned.columns, *filter(None, [weight])]))

        def run(_: Array, chunk: Columns) -> Part:
            return work(Rows(chunk, head), as_weights(chunk[weight]) if weight else None, None)

        return self._spilled.read("kept", names, rows_per_chunk, run)

    def _stretches(self, rows: int) -> list[_Stretch]:
        """Divides the rows about as the ranges of ids do, but only at multiples of `rows`."""
        *starts, total = self._starts
        edges = sorted({*(start - start % rows for start in starts), total})
        return [self._stretch(start, stop) for start, stop in pairwise(edges)]

    def _stretch(self, start: int, stop: int) -> _Stretch:
        spans = pairwise(self._starts)
        return _Stretch(
            [
                (one, slice(max(start, first) - first, min(stop, end) - first))
                for one, (first, end) in zip(self._spilled.ranges, spans, strict=True)
                if max(start, first) < min(stop, end)
            ]
        )


def _gather(
    work: Callable[[int, Sequence[Any]], Gathered], item: tuple[range, Sequence[Piece]]
) -> list[Gathered]:
    span, loaded = item[0], [piece.load() for piece in item[1]]
    with np.errstate(all="ignore"):
        return [
            work(number, [sent for one in loaded for sent in one[at]])
            for at, number in enumerate(span)
        ]
