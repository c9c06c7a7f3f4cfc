"""A function of one sample that is slow or paid for, such as a judge or a run of unit tests.

def correct(sample):
    return sample["pred"].strip() == sample["target"]

aggregator.aggregate("evals", [Scorer(correct, concurrency=8), "pass@1"])
"""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

from aggregator.custom.scorers.calls import Answer, Sample, Slots, call_here
from aggregator.custom.scorers.identity import (
    Identity,
    Unidentifiable,
    checksum_of_file,
    identity_of,
)
from aggregator.metrics.definition import Directions, Outcome, as_directions
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import no_statistics
from writer.errors import InputError
from writer.format.records import crc32

LAMBDA = "<lambda>"


class Scorer:
    """Calls `function` once for each sample, and stores what it returns as columns.

    `function` takes a dict, and may be `async`. It returns a number or a bool, for a column named
    after it, or a dict of columns. The samples are scored again when its source changes, or a plain
    value that it can see now, unless a `version` pins the verdicts. Up to `concurrency` calls run
    at once. One that raises, or takes over `timeout` seconds, is made `retries` more times.
    `higher_is_better` is for all its columns, or is a dict by column. Raises `InputError` for a bad
    argument, and for code that cannot be read and has no `version`.
    """

    def __init__(
        self,
        function: Callable[[Sample], Any],
        *,
        version: str | None = None,
        concurrency: int = 1,
        retries: int = 2,
        timeout: float | None = None,
        higher_is_better: bool | Directions | None = None,
    ) -> None:
        is_seconds = isinstance(timeout, int | float) and 0 < timeout < math.inf
        is_version = type(version) in (str, int) and version != ""
        for name, value, is_valid, wanted in (
            ("function", function, callable(function), "a function of one sample"),
            ("version", version, version is None or is_version, 'None, or text like "2"'),
            ("concurrency", concurrency, _is_count(concurrency, 1), "an integer of at least 1"),
            ("retries", retries, _is_count(retries, 0), "an integer of at least 0"),
            ("timeout", timeout, timeout is None or is_seconds, "None, or seconds above 0"),
        ):
            if not is_valid:
                raise InputError(f"A Scorer's {name} must be {wanted}, but is {value!r}.")
        self.function, self._pin = function, None if version is None else str(version)
        self.concurrency, self.retries, self.timeout = concurrency, retries, timeout
        self.directions = as_directions(higher_is_better)
        self._identity: Identity | None = None
        # What is defined further down its module, as under `@Scorer`, is read at the first use.
        if self._pin is None and (identity := self._identify()).is_whole:
            self._identity = identity

    @property
    def version(self) -> str:
        """What the verdicts are stored under: the `version` given, or a digest of the code."""
        if self._pin is not None:
            return self._pin
        self._identity = self._identity or self._identify()
        return self._identity.digest

    @property
    def __name__(self) -> str:
        """The function's name, by which a Writer tells scorers apart. A lambda's is made up."""
        name = _name_of(self.function)
        return f"lambda_{self.version[:8]}" if name == LAMBDA and self._pin is None else name

    def _identify(self) -> Identity:
        try:
            return identity_of(self.function)
        except Unidentifiable as why:
            raise InputError(
                f"Nothing would tell when the scorer {_name_of(self.function)!r} changes: {why}. "
                'Pass version="1" to its Scorer, and change that whenever its answers would.'
            ) from why.__cause__

    def __call__(self, sample: Sample) -> Any:
        """Calls the function, and stores nothing."""
        return self.function(sample)

    def __repr__(self) -> str:
        return f"Scorer({_name_of(self.function)}, version={self.version!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        _ = self.version  # another process may not have the source
        # After `judge = Scorer(judge)`, pickle can no longer find the function by its name.
        module, name = getattr(self.function, "__module__", ""), _name_of(self.function)
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return _find, (module, name)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Unpickling imports a module as it is now, so an edit since then is the code that runs.
        files = self._identity.files if self._identity else {}
        if any(checksum_of_file(file) != checksum for file, checksum in files.items()):
            self._identity = None


@dataclass(frozen=True, kw_only=True)
class ScorerMetric(Metric):
    """Stands for a scorer among one command's metrics. Only its columns are ever planned.

    `call` makes one try, and raises `CallFailed`. `version` is a digest of the code unless
    `is_pinned`, and `name` was made up unless `is_named`. `bound` is the checksum of a partial's
    arguments, which decides the stored verdicts that it may adopt.
    """

    call: Callable[[Sample], Answer]
    version: str
    is_named: bool
    is_pinned: bool
    bound: str
    concurrency: int
    retries: int
    timeout: float | None
    directions: Directions
    on_calling_thread: bool
    slots: Slots
    # The evaluations that this command has scored, whose failures it does not try again.
    visited: set[tuple[str, str]] = field(default_factory=set, compare=False)


def from_scorer(scorer: Scorer) -> ScorerMetric:
    """Returns the metric that calls the scorer in this process."""
    function, name = scorer.function, scorer.__name__
    return ScorerMetric(
        name,
        no_statistics,
        lambda samples, context: Outcome(),
        code=scorer.version,
        call=functools.partial(call_here, function, scorer.timeout),
        version=scorer.version,
        is_named=name != LAMBDA and name == getattr(function, "__name__", None),
        is_pinned=scorer._pin is not None,
        bound=_bound_in(function),
        concurrency=scorer.concurrency,
        retries=scorer.retries,
        timeout=scorer.timeout,
        directions=scorer.directions,
        on_calling_thread=scorer.concurrency == 1,
        slots=Slots(scorer.concurrency),
    )


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _bound_in(function: Any) -> str:
    """Checksums a partial's constant arguments, as verdicts with no digest of their code did."""

    def spell(value: Any) -> str:
        if isinstance(value, tuple | frozenset):
            parts = [*map(spell, value)]
            return f"({','.join(parts if isinstance(value, tuple) else sorted(parts))})"
        value = value.__name__ if inspect.isfunction(value) else value
        is_constant = value is None or isinstance(value, str | bytes | Number | PurePath | Enum)
        return ascii(value) if is_constant else "?"

    if not isinstance(function, functools.partial):
        return ""
    return crc32(spell((function.args, tuple(sorted(function.keywords.items())))).encode())


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
