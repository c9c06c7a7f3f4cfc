"""Workers whose model is a sleep, so that the number of cores does not matter."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from writer import Writer

_FORK = multiprocessing.get_context("fork")


def start(count: int, work: Callable[[int], None]) -> list[BaseProcess]:
    """Calls `work` with each number in a process of its own."""
    processes: list[BaseProcess] = [_FORK.Process(target=work, args=[n]) for n in range(count)]
    for process in processes:
        process.start()
    return processes


def seconds_for(count: int, work: Callable[[int], None]) -> float:
    """Times `work` from the start of the first process to the exit of the last."""
    began = time.perf_counter()
    for process in start(count, work):
        process.join()
        if process.exitcode:
            raise SystemExit("A worker failed.")
    return time.perf_counter() - began


def evaluate(writer: Writer, batches: Iterable[Sequence[int]], costs: Sequence[float]) -> None:
    for ids in batches:
        time.sleep(sum(costs[one] for one in ids))
        writer.log(ids, value=[float(one) for one in ids])


def log_and_tell(root: Path, size: int, commit_seconds: float, journal: Path) -> None:
    """Works until it is killed, and notes when it logged each batch's first id."""
    with (
        Writer(root, size=size, resume="bench", commit_seconds=commit_seconds) as writer,
        journal.open("w", buffering=1) as lines,
    ):
        for ids in writer.remaining(range(size), batch_size=4):
            time.sleep(0.05)
            writer.log(ids, value=[0.0] * len(ids))
            print(ids[0], time.monotonic(), file=lines)
