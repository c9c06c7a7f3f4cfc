"""Where the work on each shard runs: in this process's threads, or on a Ray cluster.

Threads suffice because NumPy, Arrow and zlib release the GIL.
"""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

from writer.errors import InputError
from writer.format.extras import install_command

Item = TypeVar("Item")
Output = TypeVar("Output")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The aggregator often shares a node with the job, and each thread holds a shard in memory.
THREADS = min(_CORES, 8)
_THREAD_NAME = "gatherless-pool"
_START_SECONDS = 0.01  # time enough for an idle thread to begin
_TASKS_AHEAD_PER_CPU = 4
_RETRIES_AFTER_A_LOST_WORKER = 5


class Cancelled(BaseException):
    """The command is ending, so the work is dropped. It is no failure of the evaluation."""


class TaskLost(RuntimeError):
    """A task on the cluster ran out of time, or kept killing its worker."""


class Engine(Protocol):
    """An ordered map, which decides where the work runs."""

    def __call__(self, work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        """Applies `work` to each item. `work` is pure, so running it twice does no harm."""


def map_in_turn(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Maps on the calling thread."""
    return map(work, items)


class _SharedPool:
    """The threads that every `map_in_threads` shares. They end when no map is under way."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> ThreadPoolExecutor:
        with self._lock:
            if not self._users:
                self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix=_THREAD_NAME)
            self._users += 1
            return self._pool

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._pool.shutdown(wait=False, cancel_futures=True)


_pool = _SharedPool()
os.register_at_fork(after_in_child=lambda: _SharedPool.__init__(_pool))


def map_in_threads(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Maps in threads, in order. It runs only a little ahead, so that outputs do not pile up.

    Work that no thread has begun when it is needed is done by the caller. So maps can nest without
    more threads, and a small map does not wait behind a large one.
    """
    running: deque[tuple[Item, Future[Output]]] = deque()
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)

    def run_here(at: int) -> None:
        item, future = running[at]
        if future.cancel():
            running[at] = item, (future := Future())
            try:
                future.set_result(work(item))
            except Exception as error:  # raised in its turn, as a thread's would be
                future.set_exception(error)

    def next_output() -> Output:
        if not is_nested:
            wait([running[0][1]], _START_SECONDS)
        # A nested caller is one of the threads, so it works while it waits.
        for at in range(len(running) if is_nested else 1):
            if not running[0][1].done():
                run_here(at)
        return running.popleft()[1].result()

    with _pool as pool:
        try:
            for item in items:
                running.append((item, pool.submit(work, item)))
                if len(running) > THREADS:
                    yield next_output()
            while running:
                yield next_output()
        finally:
            for _, future in running:
                future.cancel()


def connect_to_ray(seconds_a_task: float | None = None) -> Engine:
    """Joins the cluster at RAY_ADDRESS, or else one that runs here. Raises `InputError`."""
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
    remote = ray.remote(max_retries=_RETRIES_AFTER_A_LOST_WORKER, scheduling_strategy="SPREAD")(
        _run
    )

    def unwrap(task: Any) -> Any:
        try:
            return ray.get(task, timeout=seconds_a_task)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(task, force=True)
            raise TaskLost(f"A task on Ray did not finish in {seconds_a_task:g} s") from None
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None  # the same message as with threads
        except ray.exceptions.RayError as error:
            raise TaskLost(f"Ray lost a task for good: {str(error).splitlines()[0]}") from None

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
