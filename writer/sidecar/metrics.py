"""Checks `metrics=`, and splits it into names and pickled objects."""

from __future__ import annotations

import numbers
import os
import re
import secrets
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from writer.errors import InputError
from writer.format.job_metrics import Message, PickledMetric, name_of, without_token
from writer.format.metric_names import NAME_OPTION, entries_of, with_options


@dataclass(frozen=True)
class JobMetrics:
    """What `metrics=` held. The objects are as they were when it was made."""

    entries: tuple[str | PickledMetric, ...] = ()

    @staticmethod
    def of(metrics: Any, *, has_aggregator: bool) -> JobMetrics:
        """Raises `InputError` for an object that cannot reach an aggregator."""
        if isinstance(metrics, JobMetrics):
            return metrics
        entries = [
            with_options(one, options)
            if isinstance(one, str)
            else _pickled(one, options, has_aggregator)
            for one, options in entries_of(metrics)
        ]
        return JobMetrics(tuple(entries))._with_distinct_names()

    @staticmethod
    def of_object(name: str, metric: Any) -> JobMetrics:
        """Takes `metric` as one object, even if it is a tuple or a dict. Raises `InputError`."""
        return JobMetrics((_pickled(metric, {NAME_OPTION: name}, has_aggregator=True),))

    def __add__(self, other: JobMetrics) -> JobMetrics:
        return JobMetrics(self.entries + other.entries)._with_distinct_names()

    @property
    def objects(self) -> list[PickledMetric]:
        return [one for one in self.entries if not isinstance(one, str)]

    def texts(self, token: str = "") -> list[str]:
        return [one if isinstance(one, str) else one.text(token) for one in self.entries]

    def texts_for_markers(self) -> list[str]:
        """The texts with a new token, so that the objects apply to one evaluation alone."""
        return self.texts(secrets.token_hex(6))

    def message(self, attempt: str, named: Iterable[str], *, with_reply: bool = False) -> Message:
        """Hands over those of the objects that the attempt's files name, in the texts `named`."""
        held = {one.text(): one for one in self.objects}
        objects = {text: held[bare] for text in named if (bare := without_token(text)) in held}
        if not objects:
            return Message(attempt)
        path = [os.path.abspath(entry) for entry in sys.path]
        return Message(attempt, objects, path, secrets.token_hex(6) if with_reply else None)

    def _with_distinct_names(self) -> JobMetrics:
        for one in self.objects:
            name = name_of(one.text())
            pairs = zip(self.entries, self.texts(), strict=True)
            if any(other != one and name_of(text) == name for other, text in pairs):
                raise InputError(
                    f"Two metrics are called {name!r}. Name each, as in metrics={{name: metric}}."
                )
        return self


def _pickled(metric: Any, options: Mapping[str, str], has_aggregator: bool) -> PickledMetric:
    from writer.sidecar.pickling import pickle_metric

    if isinstance(metric, numbers.Number | bytes):
        raise InputError(
            f"metrics= takes names, such as 'accuracy', functions and metric objects, "
            f"but one is {metric!r}."
        )
    called = (getattr(metric, "__name__", None), getattr(metric, "name", None))
    label = next((one for one in called if isinstance(one, str)), type(metric).__name__)
    label = re.sub(r"[,()#]", "_", label)
    name = options.get(NAME_OPTION, label)
    if not has_aggregator:
        raise InputError(
            f"metrics= holds the object {name!r}, which only the job's own aggregator can be "
            "given. Pass aggregate=True. Or put it in a module, and name it to a separate one: "
            "`aggregator watch ROOT --metrics module:name`."
        )
    try:
        return PickledMetric(label, dict(options), pickle_metric(metric))
    except Exception as error:
        raise InputError(
            f"The metric {name!r} runs in another process, but cannot be pickled: "
            f"{type(error).__name__}: {error}. Have it open any file, lock or connection when it "
            "is called, and keep the trainer and the loaders out of what it refers to."
        ) from None
