"""Calls a Trainer's `compute_metrics` with the arrays that the Trainer would have gathered."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context, Outcome, Undefined
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import Samples, no_statistics
from writer.format.arrays import Array, regular_array, unwrap
from writer.format.column_types import unnest
from writer.format.columns import IGNORED_LABEL
from writer.format.job_metrics import TRAINER_COLUMNS, TRAINER_METRIC, TrainerFunction

_ROWS_PER_CHUNK = 256


def from_trainer_function(given: TrainerFunction) -> Metric:
    """Defines a metric whose parts are the function's finite numbers.

    Its table has every value as JSON, since the Trainer returns lists, text and NaN too.
    """

    def reduce(samples: Samples, context: Context) -> Outcome:
        names = [name for name in context.columns if name.partition("/")[0] in TRAINER_COLUMNS]
        chunks = [{n: rows.arrow(n) for n in names} for rows, _ in samples.reread(_ROWS_PER_CHUNK)]
        arrays = {}
        for name in names:
            array = _padded(name, [chunk.pop(name) for chunk in chunks])
            is_half = unnest(context.columns[name])[0] == "float16"  # it is stored as float32
            arrays[name] = array.astype(np.float16) if is_half else array
        found = given.function(given.argument(**_grouped(arrays)))
        if not isinstance(found, Mapping):
            raise TypeError(f"it must return a dict, but returned a {type(found).__name__}")
        texts = {str(key): json.dumps(value, default=_plain) for key, value in found.items()}
        values = {key: json.loads(text) for key, text in texts.items()}
        return Outcome(
            parts={
                key: float(value)
                for key, value in values.items()
                if isinstance(value, numbers.Real) and math.isfinite(value)
            },
            table={"key": list(texts), "json": list(texts.values())},
        )

    return Metric(TRAINER_METRIC, no_statistics, reduce)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it returned a {type(value).__name__}, which JSON cannot hold")
    return value.tolist()


def _padded(name: str, chunks: Sequence[pa.Array]) -> Array:
    """Joins a column's rows, and pads their first dimension with -100, as the Trainer does."""
    if not pa.types.is_list(chunks[0].type):
        return np.concatenate([_regular(name, chunk) for chunk in chunks])
    pieces = [(_regular(name, items), lengths) for items, lengths in map(unwrap, chunks)]
    inner = max((items for items, _ in pieces), key=len)
    width = max(int(lengths.max()) for _, lengths in pieces)
    padded = np.empty((sum(map(len, chunks)), width, *inner.shape[1:]), inner.dtype)
    padded[...] = np.array(IGNORED_LABEL).astype(inner.dtype)
    start = 0
    for items, lengths in pieces:
        if len(items):
            if items.shape[1:] != inner.shape[1:]:
                raise _uneven(name)
            padded[start : start + len(lengths)][np.arange(width) < lengths[:, None]] = items
        start += len(lengths)
    return padded


def _regular(name: str, values: pa.Array) -> Array:
    if (array := regular_array(values)) is None:
        raise _uneven(name)
    return array


def _uneven(name: str) -> Undefined:
    return Undefined(
        f"The batches of {name!r} differ in more than their second dimension, which the Trainer "
        "cannot join either. Leave that output out in preprocess_logits_for_metrics."
    )


def _grouped(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Groups columns by the first part of their names, and rebuilds what each group was."""
    groups: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        first, _, rest = name.partition("/")
        groups.setdefault(first, {})[rest] = array
    return {first: _rebuilt(group) for first, group in groups.items()}


def _rebuilt(arrays: Mapping[str, Array]) -> Any:
    if "" in arrays:
        return arrays[""]
    parts = {name.partition(":")[2]: part for name, part in _grouped(arrays).items()}
    kind = next(iter(arrays)).partition(":")[0]
    if kind == "dict":
        return parts
    ordered = [parts[key] for key in sorted(parts, key=int)]
    return tuple(ordered) if kind == "tuple" else ordered
