"""Holds the metrics that the job has handed over as objects, each in child processes of its own."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from aggregator.custom.isolation import MetricProcesses
from aggregator.metrics.definition import Context, Raised
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import Samples, no_statistics
from aggregator.planning.requests import Request, request_for
from aggregator.results.status import Phase
from aggregator.sidecar.from_job import FromJob
from writer.background import BackgroundCall
from writer.errors import InputError
from writer.format.job_metrics import CODE_PREFIX, Message
from writer.storage.folder import Folder


@dataclass(eq=False)
class Handover:
    """One attempt's objects, by the text that names each.

    `phase` is what came of the last scoring that had them.
    """

    attempt: Folder
    sources: Mapping[str, FromJob]
    options: Mapping[str, Mapping[str, str]]
    reply: str | None
    phase: Phase | None = None


class _Loaded:
    """One object's processes. The first starts in the background."""

    def __init__(self, source: FromJob, timeout: float | None) -> None:
        self.processes, self.has_failed = MetricProcesses(timeout), False
        self.metric = BackgroundCall(lambda: self._load(source), "metric")

    def _load(self, source: FromJob) -> Metric:
        try:
            return self.processes.load(source)
        except InputError as error:
            self.has_failed = True
            return _failing(source.name, str(error))


def _failing(name: str, why: str) -> Metric:
    def reduce(samples: Samples, context: Context) -> float:
        raise Raised(why)

    return Metric(name, no_statistics, reduce, code=CODE_PREFIX)


class JobObjects:
    """Keeps each attempt's objects until it is scored. Equal ones share their processes."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._waiting: dict[str, Handover] = {}  # by the attempt's path
        self._in_use: set[Handover] = set()
        self._newest: dict[Folder, Handover] = {}  # by name, since its next step is likely alike
        self._loaded: dict[FromJob, _Loaded] = {}

    def add(self, message: Message) -> None:
        path, objects = tuple(message.path), message.objects
        handover = Handover(
            Folder.at(message.attempt),
            {text: FromJob(one.label, one.data, path) for text, one in objects.items()},
            {text: one.options for text, one in objects.items()},
            message.reply,
        )
        with self._changed:
            if not self._newest:  # the imports then happen while the job's loop runs
                self._load(handover)
            self._waiting[handover.attempt.path] = handover
            self._newest[handover.attempt.parent.parent] = handover
            self._changed.notify_all()

    def of(self, attempt: Folder, wait_seconds: float = 0) -> Handover | None:
        """The objects that are still to be applied to an attempt."""
        with self._changed:
            return self._changed.wait_for(lambda: self._waiting.get(attempt.path), wait_seconds)

    def are_loaded(self, handover: Handover) -> bool:
        with self._changed:
            return all(one.metric.done() for one in self._load(handover).values())

    def requests(self, handover: Handover) -> tuple[Request, ...]:
        """Waits for the objects to load, and returns them as metrics to compute."""
        with self._changed:
            loaded = self._load(handover)
        return tuple(
            request_for(one.metric.result(), handover.options[text]) for text, one in loaded.items()
        )

    def mark_scored(self, handover: Handover) -> None:
        """Stops applying a handover. Its processes stay until `release`."""
        with self._changed:
            self._in_use.add(handover)
            if self._waiting.get(handover.attempt.path) is handover:
                del self._waiting[handover.attempt.path]

    def release(self, handover: Handover) -> None:
        """Ends the processes that no evaluation is likely to need again."""
        with self._changed:
            self._in_use.discard(handover)
            needed = {
                s for h in (*self._waiting.values(), *self._in_use) for s in h.sources.values()
            }
            likely = {source for one in self._newest.values() for source in one.sources.values()}
            spare = [
                self._loaded.pop(source)
                for source, loaded in list(self._loaded.items())
                if source not in needed and (source not in likely or loaded.has_failed)
            ]
        for loaded in spare:
            loaded.processes.close()

    def close(self) -> None:
        with self._changed:
            every = list(self._loaded.values())
        for loaded in every:
            loaded.processes.close()

    def _load(self, handover: Handover) -> dict[str, _Loaded]:
        for source in {*handover.sources.values()} - self._loaded.keys():
            self._loaded[source] = _Loaded(source, self._timeout)
        return {text: self._loaded[source] for text, source in handover.sources.items()}
