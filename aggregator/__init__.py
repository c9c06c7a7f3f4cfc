"""Merge the ranks' shards and compute the metrics, with no torch and no GPU.

    import aggregator

    for result in aggregator.aggregate("evals"):
        print(result)

The `aggregator` command does the same from a shell.
"""

from aggregator.api import aggregate, history
from aggregator.metrics.definition import Metric, Undefined
from aggregator.user_metrics.scorers.definition import Scorer
from writer.format.result import Result

__all__ = ["Metric", "Result", "Scorer", "Undefined", "aggregate", "history"]
