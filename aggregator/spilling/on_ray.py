"""Runs tasks on a Ray cluster, and keeps their pieces in its object store."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from aggregator.parallel import TaskLost
from aggregator.spilling.files import SpillFailed
from aggregator.spilling.workspace import Pieces
from writer.errors import InputError
from writer.extras import install_command

Item = TypeVar("Item")
Output = TypeVar("Output")

_TASKS_AHEAD_PER_CPU = 4
_RETRIES_AFTER_A_LOST_WORKER = 5


@dataclass(frozen=True, slots=True)
class _RayPiece:
    reference: Any

    def load(self) -> Any:
        import ray

        return ray.get(self.reference)


class RayWorkspace:
    """Joins the cluster at RAY_ADDRESS, or else one that runs here. Raises `InputError`."""

    def __init__(self, seconds_a_task: float | None = None) -> None:
        try:
            import ray
        except ImportError:
            raise InputError(f"--engine ray needs Ray. Run `{install_command('ray')}`.") from None
        try:
            if not ray.is_initialized():
                address = os.environ.get("RAY_ADDRESS") or "auto"
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot join a Ray cluster ({str(error).splitlines()[0]}). "
                "Start one with `ray start --head`, or set RAY_ADDRESS."
            ) from None
        self._ray, self._seconds = ray, seconds_a_task
        self._remote = ray.remote(
            max_retries=_RETRIES_AFTER_A_LOST_WORKER, scheduling_strategy="SPREAD"
        )(_run)

    def map(self, work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        return (output for output, _ in self.scatter(lambda item: (work(item), ()), items, 0))

    def scatter(
        self,
        work: Callable[[Item], tuple[Output, Sequence[Any]]],
        items: Iterable[Item],
        count: int,
    ) -> Iterator[tuple[Output, Pieces]]:
        """Each piece is a return value, since Ray can make only those again if a node is lost."""
        ray, running = self._ray, deque[list[Any]]()
        shared, remote = ray.put(work), self._remote.options(num_returns=1 + count)
        ahead = _TASKS_AHEAD_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))

        def finish() -> tuple[Output, Pieces]:
            first, *others = running.popleft()
            output, are_there = self._wait_for(first)
            pairs = zip(others, are_there, strict=True)
            return output, [_RayPiece(one) if is_there else None for one, is_there in pairs]

        try:
            for item in items:
                returned: Any = remote.remote(shared, item)
                running.append(returned if count else [returned])
                if len(running) > ahead:
                    yield finish()
            while running:
                yield finish()
        finally:
            for first, *_ in running:
                ray.cancel(first)

    def close(self) -> None:
        """Does nothing: Ray frees a piece with its last reference, or when this process ends."""

    def _wait_for(self, task: Any) -> Any:
        errors = self._ray.exceptions
        try:
            try:
                return self._ray.get(task, timeout=self._seconds)
            except errors.RayTaskError as error:
                raise error.cause from None  # the same message as with threads
        except errors.GetTimeoutError:
            self._ray.cancel(task, force=True)
            raise TaskLost(f"A task on Ray did not finish in {self._seconds:g} s") from None
        except (errors.OutOfDiskError, errors.ObjectStoreFullError):
            raise SpillFailed(
                "Ray's object store is full, and so is the disk that it spills to. Free space on "
                "its nodes, or add nodes. The shards are untouched."
            ) from None
        except errors.RayError as error:
            raise TaskLost(f"Ray lost a task for good: {str(error).splitlines()[0]}") from None


def _run(work: Callable[[Any], tuple[Any, Sequence[Any]]], item: Any) -> Any:
    output, values = work(item)
    first = output, [value is not None for value in values]
    return (first, *values) if values else first
