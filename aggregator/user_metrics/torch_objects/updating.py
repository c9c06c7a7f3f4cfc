"""Updates one metric with the samples, in chunks that do not depend on how they were sharded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from aggregator.metrics.definition import Context, Raised, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from aggregator.user_metrics.torch_objects import queries
from aggregator.user_metrics.torch_objects.arguments import Chosen, arguments_of, choose_columns
from aggregator.user_metrics.torch_objects.class_scores import declare_scores
from aggregator.user_metrics.torch_objects.forms import batches_for, keeps_python_values
from aggregator.user_metrics.torch_objects.mistakes import mistakes_in
from aggregator.user_metrics.torch_objects.receivers import Receiver, origin_of
from aggregator.user_metrics.torch_objects.tensors import (
    count_values,
    has_missing,
    runs_of_one_shape,
    to_batch,
)
from writer.format.arrays import flatten, ids_at
from writer.format.column_types import describe, unnest
from writer.format.columns import join_name
from writer.format.messages import some_of

ROWS_PER_UPDATE = 1 << 13
VALUES_PER_UPDATE = 1 << 21

# These give a batch's groups the wrong numbers if it lacks one.
_IN_ONE_UPDATE = {"BinaryFairness", "BinaryGroupStatRates"}
# These packages would take a row's values for separate outputs, so ragged rows are joined.
_JOIN_RAGGED = {"regression", "clustering", "nominal"}
_ROW_IS_A_VECTOR = {
    "ContinuousRankedProbabilityScore",
    "CosineSimilarity",
    "JensenShannonDivergence",
    "KLDivergence",
}


def statistics_for(receiver: Receiver, rows: Rows, context: Context) -> Statistics:
    """Measures each row, and notes whether it has missing values or mistakes."""
    try:
        chosen = choose_columns(receiver, context.columns)
    except Undefined:
        return {}  # `update` says why, and a collection's other members carry on
    found = dict(queries.query_statistics(rows, chosen)) if _ranks_queries(receiver) else {}
    for name in _columns(chosen):
        found[f"values in {name}"] = count_values(rows.arrow(name))
        found[f"missing in {name}"] = has_missing(rows.arrow(name))
    return {**found, **mistakes_in(receiver, chosen, rows, context)}


def update(receiver: Receiver, samples: Samples, context: Context) -> list[str]:
    """Updates the metric with every sample, and returns notes. Raises `Undefined`."""
    chosen = choose_columns(receiver, context.columns)
    _refuse_what_has_no_answer(receiver, chosen, samples, context)
    notes = [
        f"No column is called `{name}`, so that argument was given `{one.column}`."
        for name, one in chosen.items()
        if one.argument.is_assumed and one.leaf != name
    ]
    if receiver.origin.name.endswith("StructuralSimilarityIndexMeasure"):
        notes += _set_data_range(receiver, chosen, samples)
    if receiver.origin.package == "classification":
        task = None if receiver.head else context.task
        for metric in receiver.nested:
            declare_scores(metric, chosen["preds"].leaf, task)
    chunks = (rows for rows, _ in samples.reread(_rows_per_update(receiver, chosen, samples)))
    if _ranks_queries(receiver):
        has_lists = unnest(context.columns[chosen["preds"].column])[1] > 0
        numbers = queries.number_queries(samples, chosen, has_lists=has_lists)
        for rows in chunks:
            documents = queries.documents_in(receiver.innermost, rows, chosen, numbers[: len(rows)])
            numbers = numbers[len(rows) :]
            if len(documents[0]):
                _call(receiver, documents, {}, chosen, context)
        return notes
    joins = _joins_rows(receiver, chosen, samples, context)
    positional = _positional(receiver, chosen)
    for rows in chunks:
        for batch in _batches(receiver, chosen, rows, joins=joins):
            _call(receiver, [batch.pop(name) for name in positional], batch, chosen, context)
    return notes


def _batches(
    receiver: Receiver, chosen: Mapping[str, Chosen], rows: Rows, *, joins: bool
) -> Iterator[dict[str, Any]]:
    def convert(some: Rows, name: str) -> Any:
        column = flatten(some.arrow(name))[0] if joins else some.arrow(name)
        return column.to_pylist() if keeps_python_values(receiver, column) else to_batch(column)

    runs = runs_of_one_shape(map(rows.arrow, _columns(chosen)), len(rows))
    for some in [rows] if joins else (rows.slice(*run) for run in runs):
        batch = {
            name: {key: convert(some, join_name(one.column, key)) for key in one.keys}
            or convert(some, one.column)
            for name, one in chosen.items()
        }
        yield from batches_for(receiver, batch)


def _call(
    receiver: Receiver,
    args: list[Any],
    kwargs: dict[str, Any],
    chosen: Mapping[str, Chosen],
    context: Context,
) -> None:
    try:
        receiver.metric.update(*args, **kwargs)
    except Undefined:
        raise
    except Exception as error:
        given = ", ".join(f"`{n}` {describe(context.columns[n])}" for n in _columns(chosen))
        shapes = [str(list(one.shape)) for one in args if isinstance(one, torch.Tensor)]
        raise Raised(
            f"{type(receiver.metric).__name__}.update raised {type(error).__name__}: "
            f"{str(error).rstrip('.')}. It was given {given}"
            f"{', in a batch of ' if shapes else ''}{' and '.join(shapes)}."
        ) from None


def _refuse_what_has_no_answer(
    receiver: Receiver, chosen: Mapping[str, Chosen], samples: Samples, context: Context
) -> None:
    if any(origin_of(metric).name == "Running" for metric in receiver.nested):
        raise Undefined(
            "It scores the last few batches, which depend on the ranks and the batch size. "
            "Give the metric that it wraps."
        )
    if receiver.origin.name == "PeakSignalNoiseRatioWithBlockedEffect":
        raise Undefined(
            "It adds up a blocking effect for each batch, so its value depends on how many there "
            "are. Log each image's own value, and ask for `mean:` of that column."
        )
    package = receiver.origin.package
    has_task = context.head and context.task and package in ("classification", "regression")
    if has_task and (package == "regression") != (context.task == "regression"):
        raise Undefined(
            f"It is a {package} metric, and this head's task is {context.task}. "
            "A MultitaskWrapper gives each head its own metrics."
        )
    # A user's code and a metric that has a rule for NaN get the values as they are.
    has_rule = any({"nan_strategy", "remove_nans"} & _set_on(one) for one in receiver.nested)
    if package in ("", "retrieval") or has_rule:
        return
    for name in _columns(chosen):
        if len(rows := np.flatnonzero(samples[f"missing in {name}"])):
            ids = some_of(ids_at(samples.index, rows[:8]), len(rows))
            plural = "s" if len(rows) > 1 else ""
            raise Undefined(f"NaN or missing values in `{name}` at id{plural} {ids}.")


def _set_data_range(
    receiver: Receiver, chosen: Mapping[str, Chosen], samples: Samples
) -> list[str]:
    """Gives SSIM the range of all the images, where it would take each batch's own."""
    unset = [one for one in receiver.nested if getattr(one, "data_range", 0) is None]
    if not unset:
        return []
    ends: dict[str, list[float]] = {name: [] for name in _columns(chosen)}
    for rows, _ in samples.reread(_rows_per_update(receiver, chosen, samples)):
        for name, found in ends.items():
            values, _ = rows.flat(name)
            found += [float(values.min()), float(values.max())]
    data_range = max(max(found) - min(found) for found in ends.values())
    for metric in unset:
        metric.data_range = data_range
    return [f"Its data_range is {data_range:g}, the range of all the images."]


def _rows_per_update(receiver: Receiver, chosen: Mapping[str, Chosen], samples: Samples) -> int:
    if receiver.origin.name in _IN_ONE_UPDATE:
        return len(samples)
    largest = sum(int(samples[f"values in {name}"].max()) for name in _columns(chosen))
    most = min(ROWS_PER_UPDATE, max(1, VALUES_PER_UPDATE // max(largest, 1)))
    # Even chunks, since a user's metric may guess from a batch whether it holds logits.
    return math.ceil(len(samples) / math.ceil(len(samples) / most))


def _joins_rows(
    receiver: Receiver, chosen: Mapping[str, Chosen], samples: Samples, context: Context
) -> bool:
    package, name = receiver.origin
    columns = _columns(chosen)
    if package not in _JOIN_RAGGED or name in _ROW_IS_A_VECTOR:
        return False
    first, *others = (samples[f"values in {column}"] for column in columns)
    is_flat = all(unnest(context.columns[column])[1] == 1 for column in columns)
    is_aligned = all((first == other).all() for other in others)
    return is_flat and is_aligned and bool((first != first[0]).any())


def _positional(receiver: Receiver, chosen: Mapping[str, Chosen]) -> list[str]:
    """Names the arguments to pass by position, which is how wrappers expect them."""
    names = []
    for argument in arguments_of(receiver):
        if argument.name not in chosen or not argument.is_positional:
            break
        names.append(argument.name)
    return names


def _columns(chosen: Mapping[str, Chosen]) -> list[str]:
    return [name for one in chosen.values() for name in one.columns]


def _set_on(metric: Any) -> set[str]:
    return {name for name, value in vars(metric).items() if value is not False}


def _ranks_queries(receiver: Receiver) -> bool:
    return origin_of(receiver.innermost).package == "retrieval"
