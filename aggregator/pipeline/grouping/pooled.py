"""Turns the rows of each group into one row, and computes metrics' statistics from those."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData, BadGrouping, Undefined
from aggregator.metrics.flags import Fact
from aggregator.metrics.groups import Groups
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import (
    LoggedStatistics,
    Statistics,
    check_statistics,
    concatenate_statistics,
)
from aggregator.pipeline.grouping import pools
from aggregator.pipeline.grouping.keys import KeyColumns
from aggregator.planning.grouping import Pooling, Rule, typed_paths
from aggregator.planning.plan import Planned
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import read_rows_at, rows_within
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import INDEX, leaf_of
from writer.format.equality import differing

_CHUNK_BYTES = 16 << 20
_ABSTAINED = Fact("A `pred` that is None, NaN or empty had no vote.")
_NOT_FOUND = Fact("A `pred` in which no answer was found had no vote.")


class PooledRows:
    """One row for each group that has a row among `positions`, in the order of the groups' values.

    Positions count the `kept` rows, and a pooled row's id is its group's value.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        kept: Array,
        key_columns: KeyColumns,
        pooling: Pooling,
        positions: Array,
    ) -> None:
        self._evaluation, self._kept, self._pooling = evaluation, kept, pooling
        self._key_columns = key_columns
        keys = key_columns[pooling.group]
        order, self.groups = keys.take(positions).arranged()
        self.members = positions.take(order)
        self.firsts = self.members.take(self.groups.starts)
        self.index = take_rows(keys.values, keys.codes.take(self.firsts))

    def constant(self, name: str, values: Array) -> Array:
        """Picks each group's value from those of all the kept rows. Raises `BadGrouping`."""
        own = values.take(self.firsts)
        differs = values.take(self.members) != np.repeat(own, self.groups.sizes)
        if differs.any():
            problem = pools.CannotPool(np.flatnonzero(differs), "has two values", is_bad_data=True)
            raise self._explain(name, problem, self.members, self.groups, self.index)
        return own

    def sources(
        self, plan: Sequence[Planned], weight: Array | None
    ) -> dict[Hashable, LoggedStatistics | Undefined]:
        """Computes the statistics of metrics that have one head, by their `statistics_key`."""
        head = plan[0].context.head
        distinct = {planned.statistics_key: planned for planned in plan}
        found: dict[Hashable, list[Statistics | Undefined]] = {key: [] for key in distinct}
        try:
            for columns, remarks in self._pooled(np.arange(len(self.groups)), plan):
                rows = Rows(columns, head)
                for key, planned in distinct.items():
                    if not (found[key] and isinstance(found[key][-1], Undefined)):
                        found[key].append(self._statistics(planned, rows, remarks))
        except Undefined as why:
            return dict.fromkeys(distinct, why)

        def reread(groups: Array, rows_per_chunk: int) -> Iterator[Rows]:
            chunks = (columns for columns, _ in self._pooled(groups))
            sizes = np.diff(np.arange(0, len(groups), rows_per_chunk), append=len(groups))
            for columns, _, _ in _whole_groups(chunks, Groups(sizes), one_at_a_time=True):
                yield Rows(columns, head)

        def source(chunks: list[Statistics | Undefined]) -> LoggedStatistics | Undefined:
            try:
                statistics = concatenate_statistics(chunks)
            except Undefined as why:
                return why
            return LoggedStatistics(statistics, self.index, weight, reread, np.zeros(0, np.int64))

        return {key: source(chunks) for key, chunks in found.items()}

    def _statistics(
        self, planned: Planned, rows: Rows, remarks: Statistics, stage: str = "Pooled"
    ) -> Statistics | Undefined:
        try:
            with np.errstate(all="ignore"):
                own = check_statistics(planned.metric.statistics(rows, planned.context), len(rows))
            return {**own, **remarks}
        except BadData as error:
            raise EvaluationFailed(f"{stage} by {self._pooling.group!r}, {error}") from None
        except Exception as error:
            return Undefined.from_error(error)

    def _check_probabilities(self, plan: Sequence[Planned], columns: Columns, rows: Array) -> None:
        """Lets the metrics refuse logged rows whose `probs` a pool could bring within 0 to 1."""
        for name in (name for name in columns if plan and leaf_of(name) == "probs"):
            values = arrays.to_numpy(arrays.flatten(columns[name])[0])
            if values.dtype.kind not in "iuf" or not ((values < 0) | (values > 1)).any():
                continue
            logged = Rows({**columns, INDEX: self._key_columns.ids(rows)}, plan[0].context.head)
            for planned in (one for one in plan if not one.metric.is_users):
                self._statistics(planned, logged, {}, "Before pooling")

    def _pooled(
        self, chosen: Array, checked_for: Sequence[Planned] = ()
    ) -> Iterator[tuple[Columns, Statistics]]:
        """Pools the chosen groups, some at a time. Each chunk has statistics of its pooling."""
        pooling, (at, groups) = self._pooling, self.groups.take(chosen)
        members, holders = self.members.take(at), typed_paths(self._evaluation.layout)
        paths = list(dict.fromkeys(filter(None, [*dict(pooling.rules), pooling.by])))
        logged = read_rows_at(
            self._evaluation,
            self._kept.take(members),
            list(dict.fromkeys(holders[path][0] for path in paths)),
            rows_within(self._evaluation, _CHUNK_BYTES),
        )
        chunks = ({path: Rows(chunk).arrow(path) for path in paths} for chunk in logged)
        for columns, first, last in _whole_groups(chunks, groups):
            index = take_rows(self.index, chosen[first:last])
            rows = members[groups.starts[first] : groups.ends[last - 1]]
            self._check_probabilities(checked_for, columns, rows)
            with np.errstate(all="ignore"):
                pooled, remarks = self._pool(columns, Groups(groups.sizes[first:last]), rows, index)
            yield {**pooled, INDEX: index}, remarks

    def _pool(
        self, columns: Columns, groups: Groups, members: Array, index: pa.Array
    ) -> tuple[Columns, Statistics]:
        pooling, pooled, remarks = self._pooling, Columns(), dict[str, Array]()
        combined = [name for name, rule in pooling.rules if rule is Rule.COMBINED]
        name = pooling.by or ""
        try:
            for name, rule in pooling.rules:
                if rule is not Rule.COMBINED:
                    pooled[name] = _same_value(columns[name], groups, rule)
            if name := pooling.by or "":
                if pooling.how == "vote":
                    ballots = (
                        pools.extracted_ballots(columns[name], groups, *pooling.extraction)
                        if pooling.extraction
                        else pools.ballots(columns[name])
                    )
                    chosen, abstained = pools.voted_rows(ballots, groups), pools.abstaining(ballots)
                    fact = _NOT_FOUND if pooling.extraction else _ABSTAINED
                    remarks[fact] = arrays.sum_by_row(abstained, groups.sizes) > 0
                else:
                    chosen = pools.best_rows(columns[name], groups)
                pooled |= {one: take_rows(columns[one], chosen) for one in combined}
            elif pooling.how == "merge":
                by_leaf = {leaf_of(one): one for one in combined}
                ids, name, judged = by_leaf["ids"], by_leaf["scores"], by_leaf.get("relevance")
                relevance = columns[judged] if judged else None
                merged = pools.merge(columns[ids], columns[name], relevance, groups)
                pooled |= dict(zip(filter(None, (ids, name, judged)), merged, strict=True))
            else:
                for name in combined:
                    pooled[name] = (
                        pools.most_positive(columns[name], groups, leaf_of(name) == "logits")
                        if name in pooling.two_classes
                        else pools.combine(
                            columns[name], groups, pooling.how, skips_nan=pooling.skips_nan
                        )
                    )
        except pools.CannotPool as problem:
            raise self._explain(name, problem, members, groups, index) from None
        return pooled, remarks

    def _explain(
        self, name: str, problem: pools.CannotPool, members: Array, groups: Groups, index: pa.Array
    ) -> Exception:
        faulty = np.unique(groups.holding(problem.rows))
        start = groups.starts[faulty[0]]
        rows = np.union1d([start], problem.rows[problem.rows < groups.ends[faulty[0]]])
        ids = self._key_columns.name_ids(members[rows])
        found = (
            f"Column {name!r} {problem.problem} where {self._pooling.group!r} is "
            f"{ids_at(index, faulty[:1])[0]!r}: see ids {ids}."
        )
        if problem.is_bad_data:
            return BadGrouping(
                f"{found} A group becomes one sample, so it needs one value. Check that the group "
                "is named alike in the whole dataset, or use per= to score within each group."
            )
        other = "pool=merge" if leaf_of(name) == "ids" else "pool=best:<column>"
        advice = "Give every row a number." if name == self._pooling.by else f"Consider {other}."
        return Undefined(f"{found} So pool={self._pooling.how} cannot apply. {advice}")


def _same_value(column: pa.Array, groups: Groups, rule: Rule) -> pa.Array:
    firsts = take_rows(column, np.repeat(groups.starts, groups.sizes))
    differs = differing(column, firsts, 0, lambda excess: False)
    if not differs.any():
        return take_rows(column, groups.starts)
    if rule is Rule.SAME_OR_NONE:
        return column.take(
            pa.array(groups.starts, mask=arrays.sum_by_row(differs, groups.sizes) > 0)
        )
    raise pools.CannotPool(np.flatnonzero(differs), "has two values", is_bad_data=rule is Rule.SAME)


def _whole_groups(
    chunks: Iterator[Columns], groups: Groups, *, one_at_a_time: bool = False
) -> Iterator[tuple[Columns, int, int]]:
    """Cuts chunks anew where groups end. Each comes with its first group, and one past its last."""
    held: list[Columns] = []
    done = seen = 0
    for chunk in chunks:
        held.append(chunk)
        seen += len(next(iter(chunk.values())))
        while (whole := int(np.searchsorted(groups.ends, seen, "right"))) > done:
            last = done + 1 if one_at_a_time else whole
            joined = {n: arrays.single(pa.chunked_array([one[n] for one in held])) for n in chunk}
            rows = int(groups.ends[last - 1] - groups.starts[done])
            yield {name: column.slice(0, rows) for name, column in joined.items()}, done, last
            held, done = [{name: column.slice(rows) for name, column in joined.items()}], last
