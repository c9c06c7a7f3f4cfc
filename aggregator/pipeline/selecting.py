"""Gives each metric its samples: the kept rows or some of them, pooled if it has a `group=`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.groups import Keys
from aggregator.metrics.samples import HAS_NAN, LoggedStatistics, Samples, Statistics
from aggregator.parallel import map_in_threads
from aggregator.pipeline.grouping.keys import KeyColumns
from aggregator.pipeline.grouping.pooled import PooledRows
from aggregator.pipeline.kept_rows import IdRange, KeptRows, SomeIds, StoredStatistics
from aggregator.pipeline.spilled_samples import spilled_samples
from aggregator.pipeline.summarise import as_weights, bookkeeping_columns, read_again
from aggregator.planning.plan import Planned
from writer.errors import EvaluationFailed
from writer.format.arrays import Array, ids_at, to_numpy
from writer.format.columns import INDEX, WEIGHT, join_name
from writer.format.messages import name_ranks, some_of

SamplesOf = Callable[[Planned], Samples | Undefined]

_HAS_NAN = "NaN, infinite or missing values"


class Selector:
    """Selects from one evaluation's statistics. Positions count the kept rows, in index order."""

    def __init__(self, rows: KeptRows) -> None:
        self._rows, self._evaluation = rows, rows.tasks.evaluation
        self._bookkeeping = bookkeeping_columns(self._evaluation.layout)

    @cached_property
    def keys(self) -> KeyColumns:
        whole = self._rows.whole
        return KeyColumns(self._evaluation, whole.stored(INDEX), whole.selection.kept)

    def with_nan(self) -> Array:
        """The positions of the rows whose NaN or missing values make a metric null."""
        whole = self._rows.whole
        found = np.zeros(whole.counts.kept, bool)
        for one in self._rows.statistics.values():
            if not isinstance(one, Undefined) and (one.number, HAS_NAN) in one.columns:
                found |= whole.of_kept((one.number, HAS_NAN))
        return np.flatnonzero(found)

    def samples_of(self, plan: Sequence[Planned]) -> SamplesOf:
        """Pools what has to be, and returns a way to each metric's samples, or to why it has none.

        Raises `EvaluationFailed` for a grouping that the data does not allow.
        """
        pooled = self.pooled([one for one in plan if one.pooling], None)
        return lambda one: pooled[one.samples_key] if one.pooling else self._by_row(one)

    def pooled(
        self, plan: Sequence[Planned], positions: Array | None
    ) -> dict[Hashable, Samples | Undefined]:
        """Pools the rows at `positions`, or all, once for the metrics that pool them alike."""
        alike: dict[Hashable, list[Planned]] = {}
        found: dict[Hashable, Samples | Undefined] = {}
        for planned in plan:
            if missing := self._evaluation.explain_missing_verdicts(planned.all_columns):
                found[planned.samples_key] = Undefined(missing)
            else:
                alike.setdefault((planned.pooling, planned.context.head), []).append(planned)
        for metrics in alike.values():
            try:
                found |= self._pool(metrics, positions)
            except (Undefined, BadGrouping) as why:
                found |= {one.samples_key: _unless_fatal(one, why) for one in metrics}
        return found

    def _pool(
        self, plan: Sequence[Planned], positions: Array | None
    ) -> dict[Hashable, Samples | Undefined]:
        self._require_rows()
        whole, pooling = self._rows.whole, plan[0].pooling
        kept = whole.selection.kept
        assert pooling is not None
        chosen = np.arange(len(kept)) if positions is None else positions
        rows = PooledRows(self._evaluation, kept, self.keys, pooling, chosen)
        name = self._weight_column(plan[0].context.head)
        weight = rows.constant(WEIGHT, as_weights(whole.of_kept(name))) if name else None
        sources = rows.sources(plan, weight)

        def samples(planned: Planned) -> Samples | Undefined:
            if isinstance(source := sources[planned.statistics_key], Undefined):
                return source
            if len(bad := np.flatnonzero(source.statistics.get(HAS_NAN, False))):
                named = some_of(ids_at(source.index, bad[:8]), len(bad))
                ids = self.keys.name_ids(rows.members[rows.groups.take(bad)[0]])
                return Undefined(f"{_HAS_NAN} where {pooling.group!r} is {named}, among ids {ids}.")
            parts = None
            try:
                if planned.per:
                    keys = self.keys[planned.per]
                    parts = Keys(rows.constant(planned.per, keys.codes), keys.count, keys.values)
            except BadGrouping as why:
                return _unless_fatal(planned, why)
            everything = np.arange(len(source.index))
            return Samples(source, everything, is_whole=positions is None, parts=parts)

        return {planned.samples_key: samples(planned) for planned in plan}

    def _by_row(self, planned: Planned) -> Samples | Undefined:
        rows, evaluation = self._rows, self._evaluation
        if missing := evaluation.explain_missing_verdicts(planned.all_columns):
            return Undefined(missing)
        try:
            self._require_rows()
            parts = self.keys[planned.per] if planned.per else None
            if isinstance(stored := rows.statistics[planned.statistics_key], Undefined):
                return stored
            weight = self._weight_column(planned.context.head)
            self._refuse_nan(stored)
            if not rows.tasks.in_memory:
                return spilled_samples(rows, planned, stored, weight)
            statistics = self._load(stored)
        except (Undefined, BadGrouping) as why:
            return _unless_fatal(planned, why)
        source = LoggedStatistics(
            statistics,
            rows.whole.stored(INDEX),
            as_weights(rows.whole.stored(weight)) if weight else None,
            partial(read_again, evaluation, planned),
            rows.whole.selection.dropped,
            rows.tasks.execution.memory,
        )
        return Samples(source, rows.whole.selection.kept, parts=parts)

    def _load(self, stored: StoredStatistics) -> Statistics:
        try:
            loaded = map_in_threads(self._rows.whole.stored, stored.columns)
            found = {name: one for (_, name), one in zip(stored.columns, loaded, strict=True)}
        except (ValueError, TypeError) as error:
            raise Undefined(f"The shards' statistics cannot be joined: {error}") from None
        unset = np.zeros(self._evaluation.rows, bool)
        return {name: found.get(name, unset) for name in stored.shapes}

    def _require_rows(self) -> None:
        if not self._rows.counts.kept:
            raise Undefined("There are no samples.")

    def _where(self, name: Hashable, test: Callable[[Any], Array]) -> tuple[SomeIds, list[int]]:
        """Finds the kept rows whose value passes a test. Returns their ids and their ranks."""
        evaluation = self._evaluation

        def find(id_range: IdRange) -> tuple[SomeIds, list[int]]:
            ids, rows = id_range.where(name, test)
            return ids, np.unique(evaluation.ranks_of(rows)).tolist()

        ids, ranks = zip(*self._rows.each(find), strict=True)
        return SomeIds.joined(ids), sorted(set().union(*ranks))

    def _refuse_nan(self, stored: StoredStatistics) -> None:
        if (flag := (stored.number, HAS_NAN)) in stored.columns:
            ids, ranks = self._where(flag, np.asarray)
            if ids.total:
                plural = "s" if ids.total > 1 else ""
                raise Undefined(f"{_HAS_NAN} at id{plural} {ids}, logged by {name_ranks(ranks)}.")

    def _weight_column(self, head: str) -> str | None:
        """Names a head's own `weight` column, or else the shared one. Raises `EvaluationFailed`."""
        names = (join_name(head, WEIGHT), WEIGHT)
        name = next((one for one in names if one in self._bookkeeping), None)
        if name and (unusable := self._where(name, _are_unusable)[0]).total:
            raise EvaluationFailed(
                f"Column {name!r} is negative, infinite or NaN at ids {unusable}. It is "
                "reserved for sample weights: rename it if it means something else."
            )
        return name


def _are_unusable(column: pa.Array) -> Array:
    weights = to_numpy(column)
    return np.asarray(~(np.isfinite(weights) & (weights >= 0)))


def _unless_fatal(planned: Planned, why: Undefined | BadGrouping) -> Undefined:
    if isinstance(why, Undefined):
        return Undefined.from_error(why)
    if planned.is_optional:
        return Undefined(str(why))
    raise EvaluationFailed(f"{planned.key}: {why}") from None
