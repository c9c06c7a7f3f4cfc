"""Decides how large the tasks are. None of it changes a number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from aggregator.parallel import THREADS
from aggregator.pipeline.footprint import COPIES_OF_A_SHARD, Footprint, logged_bytes
from aggregator.planning.plan import Planned
from aggregator.settings import Execution
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.memory import MIB
from aggregator.spilling.workspace import LocalWorkspace, Pieces, Workspace
from writer.format.arrays import Array

Item = TypeVar("Item")
Output = TypeVar("Output")

COPIES_IN_A_TASK = 5
_LEAST_TASK_BYTES, _USUAL_TASK_BYTES = 4 * MIB, 32 * MIB
# Each task may give a piece to every other, so past this many they grow instead.
_USUAL_MOST_TASKS = 256
# A limit too low for anything still divides a small evaluation, but not into single rows.
_TASKS_IF_SMALL = 5
_ROW_NUMBER_BYTES = 8


@dataclass(frozen=True)
class Tasks:
    """Runs one evaluation's tasks. `held_bytes` is what its ids and statistics come to."""

    evaluation: Evaluation
    execution: Execution
    workspace: Workspace
    held_bytes: float
    most_bytes: float  # in one task's input

    @staticmethod
    def of(footprint: Footprint, plan: Sequence[Planned], execution: Execution) -> Tasks:
        evaluation, keys = footprint.evaluation, {planned.statistics_key for planned in plan}
        held = footprint.bookkeeping + _ROW_NUMBER_BYTES * evaluation.rows
        held += sum(footprint.statistics.get(key, 0) for key in keys)
        if execution.cluster:
            return Tasks(evaluation, execution, execution.cluster, held, math.inf)
        budget = execution.memory.budget
        reading = COPIES_OF_A_SHARD * max(shard.memory_bytes for shard in evaluation.shards)
        at_once = min(THREADS, max(1, budget // (reading + 3 * _USUAL_TASK_BYTES)))
        most = (budget / at_once - reading) / COPIES_IN_A_TASK
        return Tasks(evaluation, execution, LocalWorkspace(at_once), held, most)

    def count_for(self, nbytes: float) -> int:
        """How many tasks so many bytes are shared among."""
        least = min(_LEAST_TASK_BYTES, nbytes / _TASKS_IF_SMALL)
        usual = max(_USUAL_TASK_BYTES, nbytes / _USUAL_MOST_TASKS)
        return max(1, round(nbytes / max(least, min(usual, self.most_bytes), 1)))

    def shares(self) -> Array:
        """Each shard's share of the whole, by its rows and its bytes alike."""
        evaluation, shards = self.evaluation, self.evaluation.shards
        by_rows = np.diff(evaluation.shard_starts) / evaluation.rows
        by_bytes = np.array([one.memory_bytes for one in shards]) / max(1, logged_bytes(evaluation))
        return np.asarray((by_rows + by_bytes) / 2)

    def shard_groups(self, nbytes: float) -> list[range]:
        """Groups consecutive shards, which give `nbytes` in all, into one task each."""
        shares = self.shares()
        groups = ((np.cumsum(shares) - shares / 2) * self.count_for(nbytes)).astype(int)
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(shares)]
        return list(map(range, edges, edges[1:]))

    def map(
        self, activity: str, work: Callable[[Item], Output], items: Sequence[Item]
    ) -> Iterator[Output]:
        return self._reported(activity, len(items), self.workspace.map(work, items))

    def scatter(
        self,
        activity: str,
        work: Callable[[Item], tuple[Output, Sequence[Any]]],
        items: list[Item],
        count: int,
    ) -> list[tuple[Output, Pieces]]:
        """Empties `items` as it goes, so that pieces which only they hold are freed early."""
        total, taken = len(items), (items.pop(0) for _ in range(len(items)))
        return list(self._reported(activity, total, self.workspace.scatter(work, taken, count)))

    def _reported(self, activity: str, total: int, outputs: Iterable[Output]) -> Iterator[Output]:
        for done, output in enumerate(outputs, 1):
            self.execution.on_progress(activity, done, total)
            yield output
