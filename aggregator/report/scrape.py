"""The text of `/metrics`. It has the latest step of each run and name, so the series stay few."""

from __future__ import annotations

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from aggregator.report.live_state import LiveState

_STATES = ("complete", "waiting", "failed", "abandoned")


def prometheus_text(state: LiveState) -> bytes:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"gatherless_{name}", meaning, labels, registry=registry)

    is_loading = state.is_loading
    gauge("loading", "1 until the directory has been read.").set(is_loading)
    if is_loading:  # counts would be too low, and an earlier step might pass for the latest
        return generate_latest(registry)
    entries = state.entries()
    states = gauge("evaluations", "Evaluations in each state.", "state")
    counts = Counter(one.summary.fields["state"] for one in entries)
    for name in {*_STATES, *counts}:
        states.labels(name).set(counts[name])
    values = gauge("metric", "Each metric at the latest complete step.", "run", "name", "metric")
    steps = gauge("step", "The latest complete step.", "run", "name")
    left_out = gauge("metrics_left_out", "That step's metrics that are not here.", "run", "name")
    complete = (one for one in entries if one.summary.fields["state"] == "complete")
    latest = {(one.summary.fields["run"], one.summary.fields["name"]): one for one in complete}
    for series, one in latest.items():
        summary, scraped = one.summary.fields, one.scraped_metrics
        labels = [text.encode(errors="replace").decode() for text in series]
        steps.labels(*labels).set(summary["step"])
        count = len(summary["metrics"]) + summary["more_metrics"]
        left_out.labels(*labels).set(count - len(scraped))
        for metric, value in scraped.items():
            if value is not None:
                values.labels(*labels, metric).set(value)
    return generate_latest(registry)
