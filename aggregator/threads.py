"""An ordered, bounded map over threads. NumPy, Arrow and zlib release the GIL."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The aggregator often shares a node with the job, and each thread holds a shard in memory.
THREADS = min(_CORES, 8)


def map_in_threads(work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Runs only a little ahead of the consumer, so that outputs do not pile up."""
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
