"""Turns a user's function of a DataFrame, or a user's `Metric`, into a metric that fails alone."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.custom.scorers.definition import Scorer, ScorerMetric, from_scorer
from aggregator.custom.torch_objects import from_torchmetric, is_torchmetric
from aggregator.metrics.definition import BadData, Context, Outcome
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics, check_statistics, no_statistics
from writer.errors import InputError
from writer.format.columns import INDEX
from writer.format.result import to_frame

_ROWS_PER_CHUNK = 1 << 14
# It begins the `code` of a metric that no checksum can tell from another.
UNKNOWN_CODE = "unknown-"


def random_code() -> str:
    return UNKNOWN_CODE + secrets.token_hex(4)


def as_metric(definition: Any) -> Metric:
    """Wraps a definition. Its `code` is random, since nothing here can tell it from another."""
    if isinstance(definition, ScorerMetric):
        return definition
    if isinstance(definition, Scorer):
        return from_scorer(definition)
    code = random_code()
    if is_torchmetric(definition):
        definition = from_torchmetric(definition)
    if isinstance(definition, Metric):
        return dataclasses.replace(
            definition,
            statistics=no_statistics
            if definition.statistics is no_statistics
            else _failing_alone(_checked_statistics(definition.statistics)),
            reduce=_failing_alone(lambda *arguments: _as_value(definition.reduce(*arguments))),
            code=code,
        )
    if not callable(definition):
        raise InputError(f"A metric is a name, a function or a Metric, but got {definition!r}.")

    def reduce(samples: Samples, context: Context) -> float | Outcome:
        names = list(context.columns)
        chunks = [
            pa.table([rows.index, *map(rows.arrow, names)], [INDEX, *names])
            for rows, _ in samples.reread(_ROWS_PER_CHUNK)
        ]
        return _as_value(definition(to_frame(pa.concat_tables(chunks))))

    name = getattr(definition, "__name__", type(definition).__name__)
    return Metric(name, no_statistics, _failing_alone(reduce), code=code)


def _as_value(value: Any) -> float | Outcome:
    if isinstance(value, Mapping):
        return Outcome(parts={str(key): float(part) for key, part in value.items()})
    return value if isinstance(value, Outcome) else float(value)


def _failing_alone(function: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
    """Wraps a user's function, so that whatever it raises, the other metrics carry on."""

    def call(data: Rows | Samples, context: Context) -> Any:
        try:
            return function(data, context)
        except (BadData, SystemExit) as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from None

    return call


def _checked_statistics(
    statistics: Callable[[Rows, Context], Statistics],
) -> Callable[[Rows, Context], Statistics]:
    """Wraps `statistics`, to catch [B, 1] broadcast against [B], which pairs every two samples."""

    def call(rows: Rows, context: Context) -> Statistics:
        found = check_statistics(statistics(rows, context), len(rows))
        shapes = {k: v.shape[1:] for k, v in found.items() if isinstance(v, np.ndarray)}
        suspects = [name for name, shape in shapes.items() if len(rows) > 1 and len(rows) in shape]
        alone = statistics(rows.slice(0, 1), context) if suspects else {}
        for name in suspects:
            if np.shape(alone[name])[1:] != shapes[name]:
                raise InputError(
                    f"The statistic {name!r} has the shape {[len(rows), *shapes[name]]} for "
                    f"{len(rows)} rows, so it mixes samples. Was [B, 1] broadcast against [B]? "
                    "Give both the same shape."
                )
        return found

    return call
