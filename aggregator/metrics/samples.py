"""The deduplicated, index-ordered statistics, as a metric's `reduce` function sees them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import Fact, Mistake
from aggregator.metrics.groups import Groups, Keys
from aggregator.metrics.rows import Rows, Sharing
from aggregator.parallel import map_in_threads
from aggregator.spilling.memory import Memory
from writer.format import arrays
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import INDEX
from writer.format.messages import some_of

# NumPy arrays with the rows first, or Arrow arrays for what is ragged or not numeric.
Statistics: TypeAlias = Mapping[str, Any]

# A boolean statistic. If it is set for any kept sample, the metric is null and names the ids.
HAS_NAN = "has_nan"

# Sums are grouped by ranges of this many samples, so changing it changes their last bits.
RANGE_ROWS = 1 << 16
_ROWS_PER_TASK = 1 << 19

Part = TypeVar("Part")
Sent = TypeVar("Sent")
Gathered = TypeVar("Gathered")
Gathering = TypeVar("Gathering", covariant=True)


@dataclass(frozen=True)
class LoggedStatistics:
    """Every logged row's statistics, repeats included, and a way back to the rows themselves."""

    statistics: Statistics
    index: pa.Array
    weight: Array | None
    reread: Callable[[Array, int], Iterator[Rows]]
    dropped: Array
    memory: Memory = field(default_factory=Memory)


class Flagged(NamedTuple):
    """How many samples have a flag, how many could have had it, and the first few ids."""

    found: int
    judged: int
    ids: list[Any]


class Gather(Protocol[Gathering]):
    """The second half of `Samples.exchange`."""

    def __call__(self, work: Callable[[int, Sequence[Gathering]], Gathered]) -> Iterator[Gathered]:
        """Calls `work` with each piece's number, and that piece of every range in order."""


class Samples(Sharing):
    """Some samples' statistics, without repeats and in index order, or a resample of them.

    With `rows` None, they are all the kept rows in the order of the shards. `by_range`, `exchange`
    and what is built on them work at any size. `source` and whole statistics have to fit in memory.
    """

    # Of a resample: the samples that it was drawn from, and its positions among them.
    population: Samples | None = None
    drawn: Array | None = None
    # After `without`: where these lay before, and among how many. The ranges stay as they were.
    _places: tuple[Array, int] | None = None

    def __init__(
        self,
        source: LoggedStatistics,
        rows: Array | None,
        *,
        is_whole: bool = True,
        resampled: Groups | None = None,
        parts: Keys | None = None,
    ) -> None:
        super().__init__()
        self.source, self._chosen_rows = source, rows
        # A slice or a resample is not whole, and is not held to a ground-truth file's samples.
        self.is_whole = is_whole
        # The groups that a resample drew. Two copies of one may lie side by side.
        self.resampled = resampled
        # Each sample's value in the column that `per=` names.
        self.parts = parts

    @cached_property
    def _rows(self) -> Array:
        if self._chosen_rows is not None:
            return self._chosen_rows
        return np.delete(np.arange(len(self.source.index)), self.source.dropped)

    def take(
        self, positions: Array, resampled: Groups | None = None, parts: Keys | None = None
    ) -> Samples:
        """Selects some of these samples, perhaps repeatedly. `parts` replaces theirs."""
        parts = parts or (self.parts and self.parts.take(positions))
        rows = self._rows.take(positions)
        taken = Samples(self.source, rows, is_whole=False, resampled=resampled, parts=parts)
        if self.drawn is not None:
            taken.population, taken.drawn = self.population, self.drawn.take(positions)
        elif resampled is not None:
            taken.population, taken.drawn = self, positions
        return taken

    def once(self, key: Hashable, compute: Callable[[], Part]) -> Part:
        """Like `shared`, for what the threads that score resamples would all compute at once."""
        with self._shared.setdefault((key, "lock"), threading.Lock()):
            return self.shared(key, compute)

    def without(self, flag: str) -> Samples:
        """Leaves out the samples that have a boolean statistic set."""
        positions = np.flatnonzero(~self.flags(flag))
        left = self.take(positions)
        left._places = positions, len(self)
        return left

    def undivided(self) -> Samples:
        """The same samples, without their `parts`."""
        return Samples(self.source, self._rows, is_whole=self.is_whole, resampled=self.resampled)

    def detached(self, replaced: Mapping[str, pa.Array] | None = None) -> Samples:
        """Copies these samples away from all the others, with other values in some columns."""
        new = replaced or {}

        def reread(positions: Array, rows_per_chunk: int) -> Iterator[Rows]:
            for number, rows in enumerate(
                self.source.reread(self._rows[positions], rows_per_chunk)
            ):
                chunk = positions[number * rows_per_chunk :][: len(rows)]
                yield rows.with_columns({n: take_rows(values, chunk) for n, values in new.items()})

        statistics = {name: self[name] for name in self.source.statistics}
        ids, none_dropped = new.get(INDEX, self.index), np.zeros(0, np.int64)
        source = LoggedStatistics(statistics, ids, self.weight, reread, none_dropped)
        return Samples(
            source,
            np.arange(len(self)),
            is_whole=self.is_whole,
            resampled=self.resampled,
            parts=self.parts,
        )

    def __len__(self) -> int:
        if self._chosen_rows is None:
            return len(self.source.index) - len(self.source.dropped)
        return len(self._rows)

    @property
    def names(self) -> Collection[str]:
        return self.source.statistics.keys()

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of one sample's value of a statistic."""
        return getattr(self.source.statistics[name], "shape", ())[1:]

    def length_of_first(self, name: str) -> int:
        """How long the first sample's list is, for a statistic that has a list for each."""
        return len(self.source.statistics[name][int(self._rows[0])])

    @property
    def memory(self) -> Memory:
        return self.source.memory

    def may_have(self, flag: str) -> bool:
        """Tells quickly whether any logged row has a statistic set, even one that is not here."""
        return flag in self and is_set_anywhere(self.source.statistics[flag])

    @property
    def is_weighted(self) -> bool:
        return self.source.weight is not None

    def by_range(self, work: Callable[[Samples], Part], rows: int = RANGE_ROWS) -> Iterator[Part]:
        """Calls `work` on each range of so many samples that has any, and yields what it gives.

        The ranges depend on the ids alone, so what is merged from them in order has the same bits
        wherever they are held. `work` may be pickled, so it must not refer to these samples.
        """
        if self._range_count(rows) <= 1:
            return map(work, [self] if len(self) else [])
        ranges, step = self._ranges(rows), max(1, _ROWS_PER_TASK // rows)

        def run(some: list[Samples]) -> list[Part]:
            with np.errstate(all="ignore"):
                return [work(some.pop(0)) for _ in range(len(some))]  # each frees what it has read

        tasks = iter(lambda: list(islice(ranges, step)), [])
        return chain.from_iterable(map_in_threads(run, tasks))

    def exchange(
        self,
        split: Callable[[Samples], tuple[Part, Sequence[Sent]]],
        rows: int,
        count: int,
    ) -> tuple[list[Part], Gather[Sent]]:
        """Splits each range into `count` pieces. Returns each range's summary, and a `Gather`."""
        found = list(self.by_range(split, rows))

        def gather(work: Callable[[int, Sequence[Sent]], Gathered]) -> Iterator[Gathered]:
            return map_in_threads(
                lambda at: work(at, [pieces[at] for _, pieces in found]), range(count)
            )

        return [summary for summary, _ in found], gather

    def _range_count(self, rows: int) -> int:
        return -(-(self._places[1] if self._places else len(self)) // rows)

    def _ranges(self, rows: int) -> Iterator[Samples]:
        source = self.source
        if self._chosen_rows is None:
            dropped = np.sort(source.dropped)
            for start in range(0, len(source.index), rows):
                span = slice(start, start + rows)
                gone = dropped[slice(*dropped.searchsorted([start, start + rows]))] - start
                statistics = {name: values[span] for name, values in source.statistics.items()}
                some = replace(
                    source, statistics=statistics, index=source.index[span], dropped=gone
                )
                if len(gone) < len(some.index):
                    yield Samples(some, None, is_whole=False)
            return
        edges = np.arange(self._range_count(rows) + 1) * rows
        edges = self._places[0].searchsorted(edges) if self._places else edges
        for start, stop in pairwise(edges.tolist()):
            if start < stop:
                yield Samples(source, self._rows[start:stop], is_whole=False)

    def for_counting(self) -> Samples:
        """The same samples, in whichever order is quickest to read.

        Counts come out the same in any order. Sums of weights do not, so they keep this one.
        """
        in_any_order = self.is_whole and self.source.weight is None and self.parts is None
        return Samples(self.source, None) if in_any_order else self

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Any:
        """One statistic for every sample, as the kind of array that `statistics` returned."""
        values = self.source.statistics[name]
        if isinstance(values, np.ndarray) and self._chosen_rows is None:
            dropped = self.source.dropped  # deleting these is quicker than taking the others
            return np.delete(values, dropped, axis=0) if len(dropped) else values
        if isinstance(values, np.ndarray):
            return self.shared(name, lambda: values.take(self._rows, axis=0))
        return self.shared(name, lambda: take_rows(values, self._rows))

    @cached_property
    def index(self) -> pa.Array:
        return self.source.index.take(arrays.from_numpy(self._rows))

    def ids(self) -> list[Any]:
        return ids_at(self.source.index, self._rows)

    def groups_of(self, keys: pa.Array) -> Groups:
        """Groups the rows by a key each. A group that a resample drew twice counts as two."""
        return Groups.of_equal(keys, self.resampled)

    @cached_property
    def weight(self) -> Array | None:
        return None if self.source.weight is None else self.source.weight[self._rows]

    def flags(self, name: str) -> Array:
        """A boolean statistic in NumPy, even if it is kept in Arrow."""
        return _as_numpy(self[name])

    def flagged(self, name: str) -> Flagged:
        """Finds the samples whose statistic is above 0."""

        def find(some: Samples) -> Flagged:
            flags = some.flags(name)
            found = np.flatnonzero(flags > 0)
            ids = ids_at(some.source.index, some._rows[found[:8]]) if len(found) else []
            return Flagged(len(found), int(np.count_nonzero(flags >= 0)), ids)

        found = list(self.by_range(find, _ROWS_PER_TASK)) if self.may_have(name) else []
        return Flagged(
            sum(one.found for one in found),
            sum(one.judged for one in found),
            [each for one in found for each in one.ids][:8],
        )

    def facts(self) -> list[str]:
        """Words each `Fact` that some of these samples have."""
        facts = (name for name in self.names if isinstance(name, Fact))
        return list(filter(None, (self._word(fact, 0) for fact in facts)))

    def mistake(self, metric: str) -> Undefined | None:
        """Finds the first `Mistake` that holds for these samples and spoils a metric."""
        for one in (name for name in self.names if isinstance(name, Mistake)):
            spoils = one.spoils is None or metric in one.spoils
            if spoils and (why := self._word(one, one.min_share)):
                return Undefined(why)
        return None

    def _word(self, flag: str, min_share: float) -> str | None:
        count, judged, ids = self.once((flag, Flagged), lambda: self.flagged(flag))
        if count < max(1, min_share * judged):
            return None
        distinct = [*dict.fromkeys(ids)]  # an id has a row for each draw
        named = some_of(distinct, count - len(ids) + len(distinct), shown=3)
        return f"{flag} This applies to {count:,} of {len(self):,} rows: ids {named}."

    def total(self, name: str) -> float:
        """The weighted sum. It avoids `np.dot`, whose bits depend on BLAS and its threads."""

        def add_up(some: Samples) -> Any:
            values = some[name]
            weighted = values if some.weight is None else (values.T * some.weight).T
            return weighted.sum(dtype=np.float64)

        return float(np.sum(list(self.by_range(add_up))))

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights, which with none is the number of samples."""
        if not self.is_weighted:
            return len(self)
        return float(np.sum(list(self.by_range(lambda some: np.asarray(some.weight).sum()))))

    def mean(self, name: str, per: str | None = None) -> float:
        """The weighted mean of every number, or over the items that the statistic `per` counts."""
        if per is not None and per in self:
            count = self.total(per)
        else:
            count = self.total_weight * math.prod(self.shape_of(name))
        if not count:
            raise Undefined("There is nothing to average: every value is empty or ignored.")
        return self.total(name) / count

    def total_by_part(self, name: str) -> Array:
        """`total` for each value of `parts`."""
        assert self.parts is not None
        return self.parts.sums(self[name] if self.weight is None else self[name] * self.weight)

    def mean_by_part(self, name: str, per: str | None = None) -> Array:
        """`mean` for each value of `parts`, with NaN where there is nothing to average."""
        assert self.parts is not None
        counted = per is not None and per in self
        counts = self.total_by_part(str(per)) if counted else self.parts.sums(self.weight)
        return np.where(counts > 0, self.total_by_part(name) / counts, np.nan)

    def items(self, name: str) -> tuple[Array, Array | None]:
        """A statistic's values end to end, even if each sample has a list, and their weights."""
        values = self[name]
        if isinstance(values, np.ndarray):
            return values, self.weight
        weight = None if self.weight is None else np.repeat(self.weight, arrays.lengths_of(values))
        return arrays.to_numpy(values.flatten()), weight

    def reread(self, rows_per_chunk: int) -> Iterator[tuple[Rows, Array | None]]:
        """A second pass over the logged rows and their weights, for data too wide to keep."""
        for number, rows in enumerate(self.source.reread(self._rows, rows_per_chunk)):
            start = number * rows_per_chunk
            yield rows, None if self.weight is None else self.weight[start : start + len(rows)]

    def by_chunk(
        self, work: Callable[[Rows, Array | None, Samples | None], Part], rows_per_chunk: int
    ) -> Iterator[Part]:
        """Calls `work` on each chunk that `reread` would give, as `by_range` does on ranges.

        It also gets the chunk's own samples, where those are at hand.
        """
        chunks = (
            (rows, weight, self.take(np.arange(len(rows)) + number * rows_per_chunk))
            for number, (rows, weight) in enumerate(self.reread(rows_per_chunk))
        )
        return map_in_threads(lambda chunk: work(*chunk), chunks)


def _as_numpy(values: Any) -> Array:
    return values if isinstance(values, np.ndarray) else arrays.to_numpy(values)


def is_set_anywhere(values: Any) -> bool:
    """Tells whether a statistic of booleans or numbers is above 0 for any row."""
    if isinstance(values, np.ndarray):
        return bool(values.any() if values.dtype == bool else values.max(initial=0) > 0)
    return bool(values.true_count)


def no_statistics(rows: Rows, context: Context) -> Statistics:
    """The `statistics` of a metric that only reads the rows again."""
    return {}


def check_statistics(statistics: Statistics, rows: int) -> Statistics:
    if not isinstance(statistics, Mapping):
        raise TypeError("statistics must return a dict of arrays")
    checked = {}
    for name, values in statistics.items():
        if len(values) != rows:
            raise ValueError(f"statistic {name!r} has {len(values)} values for {rows} rows")
        if isinstance(values, pa.Array):
            checked[name] = values
        else:
            # A view would keep the whole shard in memory.
            checked[name] = np.require(np.asarray(values), requirements=["OWNDATA"])
    return checked


def concatenate_statistics(shards: Sequence[Statistics | Undefined]) -> Statistics:
    """Joins the shards' statistics. Raises the first `Undefined` among them."""
    parts = []
    for shard in shards:
        if isinstance(shard, Undefined):
            raise Undefined.from_error(shard)
        parts.append(shard)
    try:
        return {name: joined([part[name] for part in parts]) for name in parts[0]}
    except (KeyError, ValueError, TypeError) as error:
        raise Undefined(f"Shards gave statistics of different names or shapes: {error}") from None


def joined(parts: Sequence[Any]) -> Any:
    """Joins NumPy or Arrow arrays end to end."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)
