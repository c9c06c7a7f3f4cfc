"""A complete evaluation, opened again so that any selection of its samples can be scored."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Outcome, Undefined
from aggregator.metrics.registry import METRICS
from aggregator.metrics.samples import HAS_NAN, Samples, run_lengths
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.reduce import Scores, reduce, samples_for
from aggregator.pipeline.run import merge
from aggregator.planning.plan import Plan, Planned, plan_metrics
from aggregator.planning.signatures import options_in, requests_for
from aggregator.settings import Settings
from aggregator.shards.evaluation import Columns
from aggregator.shards.markers import open_evaluation
from aggregator.shards.take import read_rows_at, rows_within
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array, ids_at
from writer.format.columns import INDEX, join_name, leaf_of
from writer.format.result import Result

_CHUNK_BYTES = 16 << 20
# The extras also count entities as the result did, so `strict` goes with what describes the data.
_MEANINGS = {"strict", *(n for one in METRICS for n, o in one.options.items() if o.describes_data)}


class Rescorer:
    """Positions count the kept rows in index order. Raises `EvaluationFailed` as merging does.

    `metrics` are the result's own, and `peer`'s.
    `extras` are further built-in ones, with `<head>/` before each
    name, which are computed with the options that the result's were.
    """

    def __init__(
        self,
        result: Result,
        settings: Settings,
        extras: Sequence[str] = (),
        peer: Result | None = None,
    ) -> None:
        folder = result.folder
        if "cleaned" in result.notes:
            raise EvaluationFailed(f"{result.path}: {result.notes['cleaned']}")
        self.result = result
        self.evaluation = open_evaluation(folder, folder.list().files)
        self.layout = self.evaluation.layout
        signatures = {**(peer.signatures if peer else {}), **result.signatures}
        named = dataclasses.replace(
            settings, metrics=(*requests_for(signatures), *settings.metrics)
        )
        self.metrics = choose_metrics(result.name, (), self.layout, named, lenient=True).metrics
        meanings = options_in(*result.signatures.values())
        signature = " ".join(f"{key}={meanings[key]}" for key in meanings if key in _MEANINGS)
        more = requests_for(dict.fromkeys(extras, signature))
        setup = settings.config.section(result.name).setup
        self._needing_config = {
            key
            for key, signature in signatures.items()
            if "ground_truth" in options_in(signature) and not setup.ground_truth
        }
        self._extras = plan_metrics(more, self.layout, setup, {}).metrics if more else []
        plan = Plan([*self.metrics, *self._extras], {})
        self._merged = merge(self.evaluation, plan, settings.accepting_repeats(), {})
        self.kept = self._merged.selection.kept
        self._samples: dict[Hashable, Samples | Undefined] = {}

    def extra(self, head: str, name: str) -> Planned | None:
        key = join_name(head, name)
        return next((planned for planned in self._extras if planned.key == key), None)

    def samples(self, planned: Planned) -> Samples | Undefined:
        if planned.key in self._needing_config:
            return Undefined("It was computed with a ground_truth file. Name the config again.")
        if planned.statistics_key not in self._samples:
            try:
                found: Samples | Undefined = samples_for(
                    planned, self.evaluation, self._merged.summaries, self._merged.selection
                )
            except Undefined as undefined:
                found = undefined
            self._samples[planned.statistics_key] = found
        return self._samples[planned.statistics_key]

    def with_nan(self) -> Array:
        """The positions of the rows whose NaN or missing values make a metric null."""
        found = np.zeros(len(self.kept), bool)
        for shards in self._merged.summaries.statistics.values():
            flags = [s[HAS_NAN] for s in shards if not isinstance(s, Undefined) and HAS_NAN in s]
            if flags and len(flags) == len(shards):
                found |= np.concatenate(flags)[self.kept]
        return np.flatnonzero(found)

    def score(
        self, metrics: Sequence[Planned], positions: Array | None = None, units: Array | None = None
    ) -> Scores:
        """On the rows at `positions`, which may repeat. `units` are the sizes of their groups."""
        scores, chosen = Scores(), dict[Hashable, Samples]()
        for planned in metrics:
            whole, key = self.samples(planned), planned.statistics_key
            value: float | Undefined | Outcome
            if isinstance(whole, Undefined):
                value = whole
            else:
                if key not in chosen:
                    chosen[key] = whole if positions is None else whole.take(positions, units)
                value = reduce(planned, chosen[key])
            scores.record(planned.key, value)
        return scores

    @cached_property
    def keys(self) -> Columns:
        """What identifies each kept row: its index, and its draw if there are draws."""
        logged, kept = self._merged.summaries.bookkeeping, arrays.from_numpy(self.kept)
        return {name: logged[name].take(kept) for name in (INDEX, "draw") if name in logged}

    def ids(self, positions: Array) -> list[object]:
        return ids_at(self.keys[INDEX], positions)

    def units(self, positions: Array) -> Array | None:
        """The sizes of the groups that are drawn whole: an id's draws, or a query's documents."""
        index = self.keys[INDEX]
        ranked = "retrieval" in self.layout.tasks.values() and pa.types.is_struct(index.type)
        if ranked and not any(leaf_of(name) == "ids" for name in self.layout.columns):
            return run_lengths(ids_at(index.flatten()[0], positions))
        return run_lengths(self.ids(positions)) if "draw" in self.keys else None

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
