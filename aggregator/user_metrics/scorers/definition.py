"""A function of one sample that is slow or paid for, such as a judge or a run of unit tests.

def correct(sample):
    return sample["pred"].strip() == sample["target"]

aggregator.aggregate("evals", [Scorer(correct, concurrency=8), "pass@1"])
"""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aggregator.metrics.definition import Directions, Metric, Outcome, as_directions
from aggregator.metrics.samples import no_statistics
from aggregator.user_metrics.scorers.calls import Answer, Sample, call_here
from aggregator.user_metrics.scorers.identity import checksum_of_arguments, name_of, origin_of
from aggregator.user_metrics.scorers.slots import Slots
from writer.errors import InputError


class Terms(NamedTuple):
    """All of a scorer but its function. `name` was made up unless `is_named`.

    `bound` identifies the arguments of a `functools.partial`, which its made-up name lacks.
    """

    name: str
    is_named: bool
    version: str
    concurrency: int
    retries: int
    timeout: float | None
    bound: str
    origin: str
    directions: Directions


class Scorer:
    """Calls `function` once for each sample, and stores what it returns as columns.

    `function` takes a dict, and may be `async`. It returns a number or a bool, for a column named
    after it, or a dict of columns. Change `version` to score the samples again. Up to `concurrency`
    calls run at once. One that raises, or takes over `timeout` seconds, is made `retries` more
    times. `higher_is_better` is for all its columns, or is a dict by column. Raises `ValueError`
    for a bad argument.
    """

    def __init__(
        self,
        function: Callable[[Sample], Any],
        *,
        version: str = "1",
        concurrency: int = 1,
        retries: int = 2,
        timeout: float | None = None,
        higher_is_better: bool | Directions | None = None,
    ) -> None:
        is_seconds = isinstance(timeout, int | float) and 0 < timeout < math.inf
        for name, value, is_valid, wanted in (
            ("function", function, callable(function), "a function of one sample"),
            ("version", version, type(version) in (str, int) and version != "", 'text, like "2"'),
            ("concurrency", concurrency, _is_count(concurrency, 1), "an integer of at least 1"),
            ("retries", retries, _is_count(retries, 0), "an integer of at least 0"),
            ("timeout", timeout, timeout is None or is_seconds, "None, or seconds above 0"),
        ):
            if not is_valid:
                raise InputError(f"A Scorer's {name} must be {wanted}, but is {value!r}.")
        self.function, self.version = function, str(version)
        self.concurrency, self.retries, self.timeout = concurrency, retries, timeout
        self.directions = as_directions(higher_is_better)
        self.__name__ = name_of(function)  # by which a Writer tells its scorers apart

    def __call__(self, sample: Sample) -> Any:
        """Calls the function, and stores nothing."""
        return self.function(sample)

    def __repr__(self) -> str:
        return f"Scorer({name_of(self.function)}, version={self.version!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # After `judge = Scorer(judge)`, pickle can no longer find the function by its name.
        module, name = getattr(self.function, "__module__", ""), name_of(self.function)
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return _find, (module, name)
        return super().__reduce_ex__(protocol)


@dataclass(frozen=True, kw_only=True)
class ScorerMetric(Metric):
    """Stands for a scorer among one command's metrics. It is never planned, but its columns are.

    `call` makes one try, and raises `CallFailed`.
    """

    terms: Terms
    call: Callable[[Sample], Answer]
    on_calling_thread: bool
    slots: Slots
    # The evaluations that this command has been through, whose failures it does not try again.
    visited: set[tuple[str, str]] = field(default_factory=set, compare=False)

    @staticmethod
    def of(terms: Terms, call: Callable[[Sample], Answer], *, is_here: bool) -> ScorerMetric:
        return ScorerMetric(
            terms.name,
            no_statistics,
            lambda samples, context: Outcome(),
            code=terms.version,
            terms=terms,
            call=call,
            on_calling_thread=is_here and terms.concurrency == 1,
            slots=Slots(terms.concurrency),
        )


def as_scorer(definition: Any) -> ScorerMetric | None:
    """Gives the metric that calls a `Scorer` in this process, or None for anything else."""
    if not isinstance(definition, Scorer):
        return definition if isinstance(definition, ScorerMetric) else None
    function, timeout = definition.function, definition.timeout
    name = name_of(function)
    is_named = name == getattr(function, "__name__", None)
    limits = definition.concurrency, definition.retries, timeout
    identity = checksum_of_arguments(function), origin_of(function)
    terms = Terms(name, is_named, definition.version, *limits, *identity, definition.directions)
    return ScorerMetric.of(terms, functools.partial(call_here, function, timeout), is_here=True)


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
