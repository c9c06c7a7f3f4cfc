"""Merge the ranks' shards and compute the metrics, with no torch and no GPU.

    import aggregator

    for result in aggregator.aggregate("evals"):
        print(result)

The `aggregator` command does the same from a shell.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# These are imported on first use, so that a command or a child process loads only what it needs.
_MODULES = {
    "Metric": "aggregator.metrics.metric",
    "Result": "writer.format.result",
    "Scorer": "aggregator.custom.scorers.definition",
    "Undefined": "aggregator.metrics.definition",
    "aggregate": "aggregator.api",
    "history": "aggregator.api",
    "table": "aggregator.api",
}

if TYPE_CHECKING:
    from aggregator.api import aggregate, history, table
    from aggregator.custom.scorers.definition import Scorer
    from aggregator.metrics.definition import Undefined
    from aggregator.metrics.metric import Metric
    from writer.format.result import Result
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'aggregator' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__all__ = ["Metric", "Result", "Scorer", "Undefined", "aggregate", "history", "table"]
