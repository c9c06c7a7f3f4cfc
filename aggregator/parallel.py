"""Where the work on each shard runs: in this process's threads, or on a Ray cluster.

Threads suffice because NumPy, Arrow and zlib release the GIL.
"""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from writer.errors import InputError

Item = TypeVar("Item")
Output = TypeVar("Output")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The aggregator often shares a node with the job, and each thread holds a shard in memory.
THREADS = min(_CORES, 8)
_TASKS_AHEAD_PER_CPU = 4
_RETRIES_AFTER_A_LOST_WORKER = 5


class Engine(Protocol):
    """An ordered map, which decides where the work runs."""

    def __call__(self, work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        """Applies `work` to each item. `work` is pure, so running it twice does no harm."""


def map_in_turn(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Maps on the calling thread."""
    return map(work, items)


def map_in_threads(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Maps in threads, in order. It runs only a little ahead, so that outputs do not pile up."""
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="gatherless")
    running: deque[Future[Output]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def connect_to_ray() -> Engine:
    """Joins the cluster at RAY_ADDRESS, or else one that runs here. Raises `InputError`."""
    try:
        import ray
    except ImportError:
        raise InputError("--engine ray needs Ray. Run `pip install 'gatherless[ray]'`.") from None
    try:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS") or "auto"
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join a Ray cluster ({str(error).splitlines()[0]}). "
            "Start one with `ray start --head`, or set RAY_ADDRESS."
        ) from None
    remote = ray.remote(max_retries=_RETRIES_AFTER_A_LOST_WORKER, scheduling_strategy="SPREAD")(
        _run
    )

    def unwrap(task: Any) -> Any:
        try:
            return ray.get(task)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None  # the same message as with threads
        except ray.exceptions.RayError as error:
            raise RuntimeError(f"Ray lost a task for good: {str(error).splitlines()[0]}") from None

    def map_on_ray(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        shared, running = ray.put(work), deque[Any]()
        ahead = _TASKS_AHEAD_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
        try:
            for item in items:
                running.append(remote.remote(shared, item))
                if len(running) > ahead:
                    yield unwrap(running.popleft())
            while running:
                yield unwrap(running.popleft())
        finally:
            for task in running:
                ray.cancel(task)

    return map_on_ray


def _run(work: Callable[[Any], Any], item: Any) -> Any:
    return work(item)
