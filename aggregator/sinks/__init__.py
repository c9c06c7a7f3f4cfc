"""Sends results to where people look. docs/sinks.md says what each place is promised.

A new sink is a subclass of `Sink` in a file of its own, and an entry in `SINKS`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from aggregator.sinks.base import Sink
from aggregator.sinks.command import Command
from aggregator.sinks.mlflow import MLflow
from aggregator.sinks.queue import SinkQueue
from aggregator.sinks.tensorboard import TensorBoard
from aggregator.sinks.wandb import WeightsAndBiases
from writer.format.result import Result
from writer.storage.folder import Folder

__all__ = ["SINKS", "sending"]

SINKS: dict[str, type[Sink]] = {
    kind.name: kind for kind in (TensorBoard, MLflow, WeightsAndBiases, Command)
}
GRACE_SECONDS = 20.0  # Kubernetes and Slurm leave 30 s between SIGTERM and SIGKILL


@contextmanager
def sending(
    targets: Mapping[str, str | None], top: Folder, tell: Callable[[str], None]
) -> Iterator[Callable[[Result], None]]:
    """Yields a function that queues a result for each sink that has a target and returns.

    Leaving the block waits up to `GRACE_SECONDS`. Raises `InputError` for a sink that cannot work.
    """
    sinks = [SINKS[name](target) for name, target in targets.items() if target is not None]
    queues = [SinkQueue(sink, top, tell) for sink in sinks]

    def send(result: Result) -> None:
        for queue in queues:
            queue.offer(result)

    try:
        yield send
    finally:
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            for queue in queues:
                queue.begin_last_round()
            for queue in queues:
                queue.join(deadline - time.monotonic())
        finally:  # a second signal cuts the wait short
            for queue in queues:
                queue.stop()
