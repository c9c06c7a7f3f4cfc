"""The classification, multilabel and tokens tasks."""

from aggregator.metrics.classification import confusion, diagnostic, probability, ranking
from aggregator.metrics.definition import Context

METRICS = [*confusion.METRICS, *diagnostic.METRICS, *probability.METRICS, *ranking.METRICS]


def usual(context: Context) -> list[str]:
    return [*confusion.usual(context), *probability.usual(context), *ranking.usual(context)]
