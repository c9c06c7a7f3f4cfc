"""Gives each metric its samples: the kept rows or some of them, pooled if it has a `group=`."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.groups import Keys
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, LoggedStatistics, Samples, concatenate_statistics
from aggregator.pipeline.dedup import Selection
from aggregator.pipeline.grouping.keys import KeyColumns
from aggregator.pipeline.grouping.pooled import PooledRows
from aggregator.pipeline.kept_rows import SomeIds
from aggregator.pipeline.summarise import Summaries
from aggregator.planning.plan import Planned
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.take import read_rows_at
from aggregator.spilling.memory import Memory
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array, ids_at
from writer.format.columns import INDEX, WEIGHT, join_name
from writer.format.messages import name_ranks, some_of

SamplesOf = Callable[[Planned], Samples | Undefined]

NO_SAMPLES = "There are no samples."
_HAS_NAN = "NaN, infinite or missing values"


class Selector:
    """Selects from one evaluation's statistics. Positions count the kept rows, in index order."""

    def __init__(
        self, evaluation: Evaluation, summaries: Summaries, selection: Selection, memory: Memory
    ) -> None:
        self._memory = memory
        self._evaluation, self._summaries, self._selection = evaluation, summaries, selection

    @cached_property
    def keys(self) -> KeyColumns:
        return KeyColumns(self._evaluation, self._summaries.index, self._selection.kept)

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
        kept, pooling = self._require_rows(), plan[0].pooling
        assert pooling is not None
        chosen = np.arange(len(kept)) if positions is None else positions
        rows = PooledRows(self._evaluation, kept, self.keys, pooling, chosen)
        weight = self._weights(plan[0].context.head)
        sources = rows.sources(
            plan, None if weight is None else rows.constant(WEIGHT, weight[kept])
        )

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
        evaluation, summaries, head = self._evaluation, self._summaries, planned.context.head
        if missing := evaluation.explain_missing_verdicts(planned.all_columns):
            return Undefined(missing)

        def reread(rows: Array, rows_per_chunk: int) -> Iterator[Rows]:
            for chunk in read_rows_at(evaluation, rows, [INDEX, *planned.columns], rows_per_chunk):
                yield Rows(chunk, head)

        try:
            kept = self._require_rows()
            parts = self.keys[planned.per] if planned.per else None
            statistics = concatenate_statistics(summaries.statistics[planned.statistics_key])
        except (Undefined, BadGrouping) as why:
            return _unless_fatal(planned, why)
        weight, dropped = self._weights(head), self._selection.dropped
        has_nan = HAS_NAN in statistics and statistics[HAS_NAN].any()
        if has_nan and len(bad := kept[statistics[HAS_NAN][kept]]):
            return explain_nan(SomeIds.at(summaries.index, bad), evaluation.ranks_of(bad))
        source = LoggedStatistics(
            statistics, summaries.index, weight, reread, dropped, self._memory
        )
        return Samples(source, kept, parts=parts)

    def _require_rows(self) -> Array:
        if not len(self._selection.kept):
            raise Undefined(NO_SAMPLES)
        return self._selection.kept

    def _weights(self, head: str) -> Array | None:
        summaries, kept = self._summaries, self._selection.kept
        if (name := weight_column(head, summaries.bookkeeping)) is None:
            return None
        weights = as_weights(summaries.bookkeeping[name])
        refuse_weights(name, SomeIds.at(summaries.index, kept[are_unusable(weights)[kept]]))
        return weights


def weight_column(head: str, columns: Container[str]) -> str | None:
    """Names a head's own `weight` column, or else the shared one."""
    return next((name for name in (join_name(head, WEIGHT), WEIGHT) if name in columns), None)


def as_weights(column: pa.Array) -> Array:
    return arrays.to_numpy(column).astype(np.float64)


def are_unusable(weights: Array) -> Array:
    return np.asarray(~(np.isfinite(weights) & (weights >= 0)))


def refuse_weights(name: str, unusable: SomeIds) -> None:
    if unusable.total:
        raise EvaluationFailed(
            f"Column {name!r} is negative, infinite or NaN at ids {unusable}. It is "
            "reserved for sample weights: rename it if it means something else."
        )


def explain_nan(ids: SomeIds, ranks: Array) -> Undefined:
    return Undefined(
        f"{_HAS_NAN} at id{'s' if ids.total > 1 else ''} {ids}, "
        f"logged by {name_ranks(np.unique(ranks).tolist())}."
    )


def _unless_fatal(planned: Planned, why: Undefined | BadGrouping) -> Undefined:
    if isinstance(why, Undefined):
        return why
    if planned.is_optional:
        return Undefined(str(why))
    raise EvaluationFailed(f"{planned.key}: {why}") from None
