"""Defines the `Metric` that scores samples with a torchmetrics object."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from aggregator.custom.torch_objects.arguments import columns_needed, columns_read
from aggregator.custom.torch_objects.receivers import (
    blank_copy,
    kind_of,
    receivers_in,
    working_copy,
)
from aggregator.custom.torch_objects.results import Results, directions_in
from aggregator.custom.torch_objects.updating import Updater
from aggregator.metrics.definition import Context, Outcome, Undefined
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.errors import EvaluationFailed

_MAX_WARNINGS = 3
# With these words torchmetrics warns that it gives something else in place of an undefined value.
_MADE_UP = re.compile("be meaningless|is undefined|Return(s|ing) 0|Falls back to standard")


def define(original: Any) -> Metric:
    """Defines the metric. Later changes to the object do not reach it. Raises `InputError`."""
    blank = blank_copy(original)
    receivers = receivers_in(blank)
    is_collection = kind_of(blank, "compute").name == "MetricCollection"
    members = dict(blank.items(copy_state=False)) if is_collection else {"": blank}

    def statistics(rows: Rows, context: Context) -> Statistics:
        updaters = []
        for receiver in receivers:
            with suppress(Undefined):  # `reduce` says why, and the other members carry on
                updaters.append(Updater(receiver, context))
        return {name: value for one in updaters for name, value in one.statistics(rows).items()}

    def reduce(samples: Samples, context: Context) -> Outcome:
        results, notes = Results(context), []
        for path, member in members.items():  # each fails alone
            said: list[str] = []
            try:
                with _undisturbed(member, said):
                    metric = working_copy(member)
                    for receiver in receivers_in(metric):
                        said += Updater(receiver, context).update(samples)
                    computed = metric.compute()
                results.add(path, computed, metric)
            except EvaluationFailed:
                raise
            except Exception as error:
                results.numbers[path] = Undefined.from_error(error)
            notes += [f"{path}: {note}" if path else note for note in said]
        return results.outcome(notes)

    read = [columns_read(one) for one in receivers]
    return Metric(
        type(original).__name__,
        statistics,
        reduce,
        reads=None if None in read else [name for names in read for name in names or ()],
        needs_one_of=list(dict.fromkeys(name for r in receivers for name in columns_needed(r))),
        weighted=False,
        higher_is_better=directions_in(blank),
    )


@contextmanager
def _undisturbed(metric: Any, notes: list[str]) -> Iterator[None]:
    """Keeps the caller's random numbers and autocast apart, and makes notes of warnings.

    Raises `Undefined` for a warning of a made-up value, such as an AUROC of 0 with no positives.
    """
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", UserWarning)
        if hasattr(metric, "num_classes") and getattr(metric, "average", None) == "weighted":
            warnings.filterwarnings("ignore", "No positive samples")  # such a class has no weight
        torch.default_generator.manual_seed(0)
        yield
    texts = dict.fromkeys(" ".join(str(one.message).split()).rstrip(".") for one in caught)
    if text := next(filter(_MADE_UP.search, texts), None):
        raise Undefined(
            f"torchmetrics would make up a value for these samples. It warned: {text}. "
            "The built-in metrics report whatever is defined."
        )
    notes += [f"It warned: {text}." for text in list(texts)[:_MAX_WARNINGS]]
