"""A complete evaluation, opened again so that any selection of its samples can be scored."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Stopped, Undefined
from aggregator.metrics.groups import Groups, queries_in
from aggregator.metrics.registry import all_metrics
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.parallel import THREADS
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.footprint import WORKING_BYTES_PER_ROW
from aggregator.pipeline.grouping.keys import KeyColumns
from aggregator.pipeline.reduce import Scores, reduce_all
from aggregator.pipeline.run import evaluate
from aggregator.pipeline.selecting import SamplesOf, Selector
from aggregator.planning.plan import Plan, Planned, plan_metrics
from aggregator.planning.requests import options_in, requests_for, requests_with
from aggregator.results.directions import as_published
from aggregator.settings import Execution, Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.opening import open_evaluation
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import read_rows_at, rows_within
from writer.errors import EvaluationFailed
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import DRAW, INDEX, head_of, join_name, leaf_of
from writer.format.result import CLEANED, Result

_CHUNK_BYTES = 16 << 20
_HOLDS_ALL = "Slices, intervals, charts and comparisons hold every row at once."
_NEEDS_CONFIG = "It was computed with a ground_truth file. Name the config again."


class Rescorer:
    """Scores any selection of a complete evaluation's samples, given as positions in index order.

    `metrics` are the result's own, and `peer`'s. `extras` are further built-in ones, with `<head>/`
    before each name, which are computed with the options that the result's were. Raises
    as `evaluate` does. An `unfinished` evaluation is used as it is, and may lack samples.
    """

    has_room_for_threads: bool

    def __init__(
        self,
        result: Result,
        settings: Settings,
        execution: Execution,
        extras: Sequence[str] = (),
        peer: Result | None = None,
        unfinished: Evaluation | None = None,
    ) -> None:
        if result.cleaned:
            raise EvaluationFailed(f"{result.path}: {CLEANED}")
        self.result, self.settings = result, settings
        self.evaluation = unfinished or open_evaluation(result.folder, result.folder.list().files)
        self.layout = self.evaluation.layout
        recipes = {**(peer.recipes if peer else {}), **result.recipes}
        named = dataclasses.replace(settings, metrics=(*requests_for(recipes), *settings.metrics))
        self.metrics = [
            as_published(one, recipes.get(one.key))
            for one in choose_metrics(result.name, (), self.layout, named, lenient=True).metrics
        ]
        # The extras also count entities as the result did, so `strict` goes with these.
        of_data = {n for one in all_metrics() for n, o in one.options.items() if o.describes_data}
        options = options_in(result.recipes.values())
        meanings = {k: v for k, v in options.items() if k in of_data or k == "strict"}
        # A head's charts and classes go by its first metric's threshold, as its samples do.
        thresholds = {
            one.context.head: {"threshold": one.context.options["threshold"]}
            for one in reversed(self.metrics)
            if "threshold" in one.context.options and result.metrics.get(one.key) is not None
        }
        more = [
            request
            for name in extras
            for request in requests_with(name, meanings | thresholds.get(head_of(name), {}))
        ]
        setup = settings.config.section(result.name).setup
        # The metrics that are null without being computed, and why.
        self._unavailable = {
            key: Undefined(_NEEDS_CONFIG)
            for key, recipe in recipes.items()
            if recipe and recipe.ground_truth and not setup.ground_truth
        }
        for key in (planned.key for planned in self.metrics if planned.metric.is_users):
            if (
                result.metrics.get(key, 0) is None
                and (recipe := recipes.get(key))
                and recipe.stopped
            ):
                self._unavailable[key] = Stopped(result.notes[key])
        # For a user's metric and a column, whether other values there change the metric.
        self.needs_values: dict[tuple[str, ...], bool] = {}
        self._extras = plan_metrics(more, self.layout, setup, {}).metrics if more else []
        plan = Plan(
            [one for one in (*self.metrics, *self._extras) if one.key not in self._unavailable]
        )

        def require_room(held: float) -> None:
            sides, resample = 2 if peer else 1, WORKING_BYTES_PER_ROW * self.evaluation.rows
            execution.memory.require_room(sides * (held + resample), _HOLDS_ALL)
            # With room for one resample only, they take turns.
            self.has_room_for_threads = execution.memory.has_room(
                sides * (held + (1 + THREADS) * resample)
            )

        rows = evaluate(
            self.evaluation,
            plan,
            execution,
            repeats="first",
            require_coverage=not unfinished,
            require_room=require_room,
        ).rows
        self._range, self._selector = rows.whole, Selector(rows)
        self.kept = self._range.selection.kept
        self._whole = self._selector.samples_of(plan.metrics)
        self._samples: dict[Hashable, Samples | Undefined] = {}

    @property
    def numeric_metrics(self) -> list[Planned]:
        """The metrics, less those that give only a table, such as the confusion matrix."""
        return [one for one in self.metrics if not one.metric.is_table]

    def extra(self, head: str, name: str) -> Planned | None:
        key = join_name(head, name)
        return next((planned for planned in self._extras if planned.key == key), None)

    def samples(self, planned: Planned) -> Samples | Undefined:
        if planned.key in self._unavailable:
            return self._unavailable[planned.key]
        if planned.samples_key not in self._samples:
            self._samples[planned.samples_key] = self._whole(planned)
        return self._samples[planned.samples_key]

    @property
    def key_columns(self) -> KeyColumns:
        return self._selector.keys

    def with_nan(self) -> Array:
        """The positions of the rows whose NaN or missing values make a metric null."""
        return self._selector.with_nan()

    def select(self, metrics: Sequence[Planned], positions: Array) -> SamplesOf:
        """Selects each metric's samples, as if only these rows had been logged."""
        found: dict[Hashable, Samples | Undefined] = {}
        to_pool = []
        for planned in metrics:
            if isinstance(whole := self.samples(planned), Undefined):
                continue
            if planned.pooling is None:
                found[planned.samples_key] = whole.take(positions)
                continue
            keys = self.key_columns[planned.pooling.group]
            sizes = keys.take(positions).sums()
            if ((sizes == 0) | (sizes == keys.sums())).all():
                found[planned.samples_key] = whole.take(np.flatnonzero(sizes))
            else:  # some group has rows on both sides
                to_pool.append(planned)
        found |= self._selector.pooled(to_pool, positions)
        return lambda one: found[one.samples_key] if one.samples_key in found else self.samples(one)

    def score(self, metrics: Sequence[Planned], positions: Array | None = None) -> Scores:
        """Scores the rows at `positions`, or all."""
        chosen = self.samples if positions is None else self.select(metrics, positions)
        return self.score_selected(metrics, chosen)

    def score_selected(self, metrics: Sequence[Planned], samples_of: SamplesOf) -> Scores:
        available = [one for one in metrics if one.key not in self._unavailable]
        values = reduce_all(available, samples_of, whole_of=self.samples)
        # A metric that timed out is not tried again, or each resample would wait as long.
        self._unavailable |= {k: one for k, one in values.items() if isinstance(one, Stopped)}
        return Scores.of(
            {
                k: values[k] if k in values else self._unavailable[k]
                for k in (one.key for one in metrics)
            }
        )

    @cached_property
    def keys(self) -> Columns:
        """What identifies each kept row: its index, and its draw if there are draws."""
        names = [name for name in (INDEX, DRAW) if name in self._range.columns]
        return {name: self._range.of_kept(name) for name in names}

    def ids(self, positions: Array) -> list[object]:
        return ids_at(self.keys[INDEX], positions)

    def count_samples(self, positions: Array) -> int:
        """Counts the ids among some rows, since an id has a row for each draw."""
        return len(set(self.ids(positions))) if DRAW in self.keys else len(positions)

    def groups(self, positions: Array) -> Groups | None:
        """Groups the rows that are scored together: an id's draws, or a query's documents."""
        index, tasks = self.keys[INDEX], self.layout.tasks.values()
        by_query = any(profile_of(task).groups_by_query for task in tasks)
        if (
            by_query
            and pa.types.is_struct(index.type)
            and "ids" not in map(leaf_of, self.layout.columns)
        ):
            return Groups.of_equal(take_rows(queries_in(index), positions))
        return Groups.of_equal(take_rows(index, positions)) if DRAW in self.keys else None

    @property
    def everything(self) -> Array:
        return np.arange(len(self.kept))

    def read(self, names: Sequence[str], positions: Array, rows: int = 0) -> Iterator[Columns]:
        """The logged columns at `positions`, in chunks."""
        rows = rows or self.rows_per_chunk
        return read_rows_at(self.evaluation, self.kept[positions], [INDEX, *names], rows)

    @property
    def rows_per_chunk(self) -> int:
        return rows_within(self.evaluation, _CHUNK_BYTES)
