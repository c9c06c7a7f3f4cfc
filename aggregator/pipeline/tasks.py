"""Decides how large an evaluation's tasks are, and runs them. None of it changes a number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from aggregator.parallel import THREADS, map_in_turn
from aggregator.pipeline.footprint import COPIES_OF_A_SHARD, Footprint, logged_bytes
from aggregator.planning.plan import Planned
from aggregator.settings import Execution
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.memory import MIB
from aggregator.spilling.workspace import Held, LocalWorkspace, Pieces, Workspace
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
    """Runs one evaluation's tasks. With no `workspace`, what they give stays in memory."""

    evaluation: Evaluation
    execution: Execution
    workspace: Workspace | None = None
    held_bytes: float = 0  # of the ids and statistics that are spilled
    most_bytes: float = math.inf  # in one task's input

    @staticmethod
    def spilled(footprint: Footprint, plan: Sequence[Planned], execution: Execution) -> Tasks:
        evaluation, keys = footprint.evaluation, {planned.statistics_key for planned in plan}
        held = footprint.bookkeeping + _ROW_NUMBER_BYTES * evaluation.rows
        held += sum(footprint.statistics.get(key, 0) for key in keys)
        if execution.cluster:
            return Tasks(evaluation, execution, execution.cluster, held)
        budget = execution.memory.budget
        reading = COPIES_OF_A_SHARD * max(shard.memory_bytes for shard in evaluation.shards)
        at_once = min(THREADS, max(1, budget // (reading + 3 * _USUAL_TASK_BYTES)))
        most = (budget / at_once - reading) / COPIES_IN_A_TASK
        return Tasks(evaluation, execution, LocalWorkspace(at_once), held, most)

    @property
    def in_memory(self) -> bool:
        return self.workspace is None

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
        if self.in_memory:
            return [range(at, at + 1) for at in range(len(self.evaluation.shards))]
        shares = self.shares()
        groups = ((np.cumsum(shares) - shares / 2) * self.count_for(nbytes)).astype(int)
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(shares)]
        return list(map(range, edges, edges[1:]))

    def map(
        self, activity: str, work: Callable[[Item], Output], items: Sequence[Item]
    ) -> Iterator[Output]:
        if self.workspace:
            return self._reported(activity, len(items), self.workspace.map(work, items))
        # The one range stays in this process, even if a cluster reads the shards.
        engine = self.execution.engine if len(items) > 1 else map_in_turn
        return self._reported(activity, len(items), engine(work, items))

    def scatter(
        self,
        activity: str,
        work: Callable[[Item], tuple[Output, Sequence[Any]]],
        items: list[Item],
        count: int,
    ) -> list[tuple[Output, Pieces]]:
        """Empties `items` as it goes, so that pieces which only they hold are freed early."""
        if not self.workspace:
            found = self.map(activity, work, items)
            return [(output, [*map(Held, values)]) for output, values in found]
        total, taken = len(items), (items.pop(0) for _ in range(len(items)))
        return list(self._reported(activity, total, self.workspace.scatter(work, taken, count)))

    def close(self) -> None:
        if self.workspace:
            self.workspace.close()

    def _reported(self, activity: str, total: int, outputs: Iterable[Output]) -> Iterator[Output]:
        for done, output in enumerate(outputs, 1):
            self.execution.on_progress(activity, done, total)
            yield output
