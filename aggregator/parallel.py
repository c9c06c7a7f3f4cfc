"""Runs work in this process's threads.

Threads suffice because NumPy, Arrow and zlib release the GIL.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The aggregator often shares a node with the job, and each thread holds a shard in memory.
THREADS = min(_CORES, 8)
_THREAD_NAME = "gatherless-pool"
_START_SECONDS = 0.01  # time enough for an idle thread to begin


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


def map_in_threads(
    work: Callable[[Item], Output], items: Iterable[Item], at_once: int = THREADS
) -> Iterator[Output]:
    """Maps in threads, in order. It runs only a little ahead, so that outputs do not pile up.

    Work that no thread has begun when it is needed is done by the caller. So maps can nest without
    more threads, and a small map does not wait behind a large one.
    """
    running: deque[tuple[Item, Future[Output]]] = deque()
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)

    ahead = at_once if at_once < THREADS else THREADS + 1  # so that no thread waits for an item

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
                if len(running) >= ahead:
                    yield next_output()
            while running:
                yield next_output()
        finally:
            for _, future in running:
                future.cancel()
