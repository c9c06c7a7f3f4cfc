"""Runs a torchmetrics object as a metric. Nothing here imports torch until one is named."""

from __future__ import annotations

import sys
from typing import Any

from aggregator.metrics.definition import Context, Metric
from aggregator.metrics.samples import Samples, no_statistics
from writer.format.columns import OUTPUTS, TARGET

_ROWS_PER_UPDATE = 1 << 10


def is_torchmetric(definition: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return bool(library and isinstance(definition, library.Metric | library.MetricCollection))


def from_torchmetric(original: Any) -> Metric:
    """Defines a metric that updates a clone with the rows, in index order."""
    torch = sys.modules["torch"]

    def reduce(samples: Samples, context: Context) -> float:
        metric, output = original.clone(), next(n for n in OUTPUTS if n in context.columns)
        metric.reset()
        metric.sync_on_compute = metric._to_sync = False
        for rows, _ in samples.reread(_ROWS_PER_UPDATE):
            metric.update(torch.tensor(rows.array(output)), torch.tensor(rows.array(TARGET)))
        return float(metric.compute())

    return Metric(type(original).__name__, no_statistics, reduce, weighted=False)
