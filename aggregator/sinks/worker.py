"""Runs a sink in a process of its own, which can be killed whatever its library is doing."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from aggregator.child_process import ChildProcess
from aggregator.sinks.base import Delivery, Sink


class Worker(ChildProcess):
    """The process that runs one sink, as `watch` sees it."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(_serve)
        self.send(sink)

    def deliver(self, deliveries: Sequence[Delivery], seconds: float) -> str | None:
        """Has the sink send these results. Returns None if they were delivered, or else why not."""
        self.send(deliveries)
        try:
            failure: str | None = self.receive(seconds)
        except (TimeoutError, EOFError) as error:
            self.kill()
            has_ended = isinstance(error, EOFError)
            return "its process ended" if has_ended else f"it did not finish in {seconds:g} s"
        return failure


def _serve(connection: Connection) -> None:
    sink: Sink = connection.recv()
    with suppress(Exception):  # `send` will meet the same failure, and report it
        sink.prepare()
    while True:
        connection.send(_failure_of(sink, connection.recv()))


def _failure_of(sink: Sink, deliveries: Sequence[Delivery]) -> str | None:
    try:
        sink.send(deliveries)
    except Exception as error:
        return str(error) or type(error).__name__
    return None
