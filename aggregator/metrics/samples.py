"""The deduplicated, index-ordered statistics, as a metric's `reduce` function sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from aggregator.metrics.caveats import Caveat
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.groups import Groups, Keys
from aggregator.metrics.rows import Rows, Sharing
from writer.format import arrays
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import INDEX
from writer.format.messages import some_of

# NumPy arrays with the rows first, or Arrow arrays for what is ragged or not numeric.
Statistics: TypeAlias = Mapping[str, Any]

# A boolean statistic. If it is set for any kept sample, the metric is null and names the ids.
HAS_NAN = "has_nan"

_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class LoggedStatistics:
    """Every logged row's statistics, repeats included, and a way back to the rows themselves."""

    statistics: Statistics
    index: pa.Array
    weight: Array | None
    reread: Callable[[Array, int], Iterator[Rows]]
    dropped: Array


class Samples(Sharing):
    """Some samples' statistics, without repeats and in index order, or a resample of them.

    With `rows` None, they are all the kept rows in the order of the shards.
    """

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
        return Samples(self.source, rows, is_whole=False, resampled=resampled, parts=parts)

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
        return len(self._rows)

    def for_counting(self) -> Samples:
        """The same samples, in whichever order is quickest to read.

        Counts come out the same in any order. Sums of weights do not, so they keep this one.
        """
        in_any_order = self.is_whole and self.source.weight is None and self.parts is None
        return Samples(self.source, None) if in_any_order else self

    def __contains__(self, name: str) -> bool:
        return name in self.source.statistics

    def __getitem__(self, name: str) -> Any:
        """One statistic for every sample, as the kind of array that `statistics` returned."""
        values = self.source.statistics[name]
        if isinstance(values, np.ndarray) and self._chosen_rows is None:
            return np.delete(values, self.source.dropped, axis=0)  # quicker than taking rows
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

    def caveats(self) -> list[str]:
        """Words each `Caveat` among the statistics that enough of these samples have."""
        said = []
        for caveat, flags in self.source.statistics.items():
            if isinstance(caveat, Caveat) and (flags > 0).any():
                kept = flags[self._rows]
                rows = self._rows[kept > 0]
                if len(rows) >= max(1, caveat.min_share * np.count_nonzero(kept >= 0)):
                    ids = some_of(ids_at(self.source.index, rows[:3]), len(rows))
                    said.append(
                        f"{caveat} This applies to {len(rows):,} of {len(self):,} rows: ids {ids}."
                    )
        return said

    def total(self, name: str) -> float:
        """The weighted sum. It avoids `np.dot`, whose bits depend on BLAS and its threads."""
        logged, sums = self.source.statistics[name], []
        for start in range(0, len(self), _BLOCK_ROWS):  # spares a copy of the whole statistic
            block = slice(start, start + _BLOCK_ROWS)
            values = logged.take(self._rows[block], axis=0)
            weighted = values if self.weight is None else (values.T * self.weight[block]).T
            sums.append(weighted.sum(dtype=np.float64))
        return float(np.sum(sums))

    def mean(self, name: str, per: str | None = None) -> float:
        """The weighted mean of every number, or over the items that the statistic `per` counts."""
        if per is not None and per in self:
            count = self.total(per)
        else:
            count = len(self) if self.weight is None else float(self.weight.sum())
            count *= math.prod(self.source.statistics[name].shape[1:])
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
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    except (KeyError, ValueError, TypeError) as error:
        raise Undefined(f"Shards gave statistics of different names or shapes: {error}") from None


def _concatenate(parts: list[Any]) -> Any:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)
