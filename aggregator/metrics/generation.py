from aggregator.metrics.definition import Context, Metric

METRICS: list[Metric] = []


def usual(context: Context) -> list[str]:
    return []
