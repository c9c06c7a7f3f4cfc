"""Updates one metric with the samples, in chunks that do not depend on how they were sharded."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from aggregator.custom.torch_objects import queries
from aggregator.custom.torch_objects.arguments import arguments_of, choose_columns
from aggregator.custom.torch_objects.class_scores import declare_scores, mistakes_in
from aggregator.custom.torch_objects.receivers import Receiver, kind_of
from aggregator.custom.torch_objects.tensors import (
    batches_for,
    count_values,
    has_missing,
    runs_of_one_shape,
    to_batch,
)
from aggregator.metrics.definition import Context, Raised, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format.arrays import flatten, ids_at
from writer.format.column_types import describe, unnest
from writer.format.columns import join_name
from writer.format.messages import some_of

ROWS_PER_UPDATE = 1 << 13
VALUES_PER_UPDATE = 1 << 21

_RULES_FOR_NAN = ("nan_strategy", "remove_nans")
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


class Updater:
    """Feeds one receiver from the logged columns. Raises `Undefined` if one is missing."""

    def __init__(self, receiver: Receiver, context: Context) -> None:
        self._receiver, self._context = receiver, context
        self._package, self._name = receiver.kind
        self._chosen = choose_columns(receiver, context.columns)
        self._columns = [name for one in self._chosen.values() for name in one.columns]
        self._ranks_queries = kind_of(receiver.innermost).package == "retrieval"

    def statistics(self, rows: Rows) -> Statistics:
        """Measures each row, and notes whether it has missing values or mistakes."""
        found = dict(queries.query_statistics(rows, self._chosen)) if self._ranks_queries else {}
        for name in self._columns:
            found[f"values in {name}"] = count_values(rows.arrow(name))
            found[f"missing in {name}"] = has_missing(rows.arrow(name))
        return {**found, **mistakes_in(self._receiver, self._chosen, rows, self._context)}

    def update(self, samples: Samples) -> list[str]:
        """Updates the metric with every sample, and returns notes. Raises `Undefined`."""
        self._refuse_what_has_no_answer(samples)
        notes = [
            f"No column is called `{name}`, so that argument was given `{one.column}`."
            for name, one in self._chosen.items()
            if one.argument.is_assumed and one.leaf != name
        ]
        if self._name.endswith("StructuralSimilarityIndexMeasure"):
            notes += self._set_data_range(samples)
        if self._package == "classification":
            task = None if self._receiver.head else self._context.task
            for metric in self._receiver.nested:
                declare_scores(metric, self._chosen["preds"].leaf, task)
        (self._update_by_query if self._ranks_queries else self._update_by_row)(samples)
        return notes

    def _update_by_query(self, samples: Samples) -> None:
        metric, chosen = self._receiver.innermost, self._chosen
        has_lists = unnest(self._context.columns[chosen["preds"].column])[1] > 0
        numbers = queries.number_queries(samples, chosen, has_lists=has_lists)
        for rows in self._chunks(samples):
            documents = queries.documents_in(metric, rows, chosen, numbers[: len(rows)])
            numbers = numbers[len(rows) :]
            if len(documents[0]):
                self._call(documents, {})

    def _update_by_row(self, samples: Samples) -> None:
        receiver, joins = self._receiver, self._joins_rows(samples)
        # Wrappers expect their arguments by position.
        positional = list(
            takewhile(lambda a: a.is_positional and a.name in self._chosen, arguments_of(receiver))
        )

        def convert(rows: Rows, name: str) -> Any:
            column = flatten(rows.arrow(name))[0] if joins else rows.arrow(name)
            keeps_lists = self._package == "text" and pa.types.is_struct(column.type)
            return column.to_pylist() if keeps_lists else to_batch(column)

        for chunk in self._chunks(samples):
            runs = runs_of_one_shape(map(chunk.arrow, self._columns), len(chunk))
            for rows in [chunk] if joins else (chunk.slice(*run) for run in runs):
                values = {
                    name: {key: convert(rows, join_name(one.column, key)) for key in one.keys}
                    or convert(rows, one.column)
                    for name, one in self._chosen.items()
                }
                for batch in batches_for(receiver, values):
                    self._call([batch.pop(one.name) for one in positional], batch)

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        metric = self._receiver.metric
        try:
            metric.update(*args, **kwargs)
        except Undefined:
            raise
        except Exception as error:
            given = ", ".join(f"`{n}` {describe(self._context.columns[n])}" for n in self._columns)
            shapes = [str(list(one.shape)) for one in args if isinstance(one, torch.Tensor)]
            raise Raised(
                f"{type(metric).__name__}.update raised {type(error).__name__}: "
                f"{str(error).rstrip('.')}. It was given {given}"
                f"{', in a batch of ' if shapes else ''}{' and '.join(shapes)}."
            ) from None

    def _refuse_what_has_no_answer(self, samples: Samples) -> None:
        package, task, nested = self._package, self._context.task, self._receiver.nested
        if any(kind_of(metric).name == "Running" for metric in nested):
            raise Undefined(
                "It scores the last few batches, which depend on the ranks and the batch size. "
                "Give the metric that it wraps."
            )
        if self._name == "PeakSignalNoiseRatioWithBlockedEffect":
            raise Undefined(
                "It adds up a blocking effect for each batch, so its value depends on how many "
                "there are. Log each image's own value, and ask for `mean:` of that column."
            )
        has_task = self._context.head and task and package in ("classification", "regression")
        if has_task and (package == "regression") != (task == "regression"):
            raise Undefined(
                f"It is a {package} metric, and this head's task is {task}. "
                "A MultitaskWrapper gives each head its own metrics."
            )
        # A user's code and a metric that has a rule for NaN get the values as they are.
        rules = (vars(one).get(name, False) for one in nested for name in _RULES_FOR_NAN)
        if package in ("", "retrieval") or any(rule is not False for rule in rules):
            return
        for name in self._columns:
            if len(rows := np.flatnonzero(samples[f"missing in {name}"])):
                ids = some_of(ids_at(samples.index, rows[:8]), len(rows))
                plural = "s" if len(rows) > 1 else ""
                raise Undefined(f"NaN or missing values in `{name}` at id{plural} {ids}.")

    def _set_data_range(self, samples: Samples) -> list[str]:
        """Gives SSIM the range of all the images, where it would take each batch's own."""
        unset = [one for one in self._receiver.nested if getattr(one, "data_range", 0) is None]
        if not unset:
            return []
        ends: dict[str, list[float]] = {name: [] for name in self._columns}
        for rows in self._chunks(samples):
            for name, found in ends.items():
                values, _ = rows.flat(name)
                found += [float(values.min()), float(values.max())]
        data_range = max(max(found) - min(found) for found in ends.values())
        for metric in unset:
            metric.data_range = data_range
        return [f"Its data_range is {data_range:g}, the range of all the images."]

    def _chunks(self, samples: Samples) -> Iterator[Rows]:
        largest = sum(int(samples[f"values in {name}"].max()) for name in self._columns)
        most = min(ROWS_PER_UPDATE, max(1, VALUES_PER_UPDATE // max(largest, 1)))
        count = 1 if self._name in _IN_ONE_UPDATE else math.ceil(len(samples) / most)
        # Even chunks, since a user's metric may guess from a batch whether it holds logits.
        return (rows for rows, _ in samples.reread(math.ceil(len(samples) / count)))

    def _joins_rows(self, samples: Samples) -> bool:
        if self._package not in _JOIN_RAGGED or self._name in _ROW_IS_A_VECTOR:
            return False
        first, *others = (samples[f"values in {name}"] for name in self._columns)
        is_flat = all(unnest(self._context.columns[name])[1] == 1 for name in self._columns)
        is_aligned = all((first == other).all() for other in others)
        return is_flat and is_aligned and bool((first != first[0]).any())
