"""The hidden command `check`, with which a job asks before training whether its set-up can work."""

from __future__ import annotations

import json
from typing import Any

import typer

from aggregator.cli import options
from aggregator.metrics.registry import all_metrics
from aggregator.planning.requests import (
    UnknownMetric,
    names_custom_metric,
    parse_built_in,
)
from aggregator.settings import Settings, ignore_progress
from writer.errors import InputError
from writer.format.job_metrics import given_name, is_from_job
from writer.format.metric_names import split_names

app = typer.Typer()


@app.command(hidden=True)
def check(context: typer.Context, question: str) -> None:
    """Say what `watch` would make of a job's flags and metrics. Both ways, the text is JSON."""
    asked = json.loads(question)
    try:
        answer = _judge(asked["metrics"], _settings_of_watch(context, asked["flags"]))
    except InputError as error:
        answer = {"bad_flags": str(error)}
    with open(1, "w", closefd=False) as output:  # `sys.stdout` is redirected
        print(json.dumps(answer), file=output)


def _settings_of_watch(context: typer.Context, flags: list[str]) -> Settings:
    group: Any = context.find_root().command
    try:
        given = group.commands["watch"].make_context("watch", [*flags, "--", "root"]).params
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage error
            raise
        raise InputError(error.format_message()) from None
    names = ("metrics", "config", "metric_timeout", "memory")
    scoring = options.MetricOptions(context, **{name: given[name] for name in names})
    scoring.execution(ignore_progress)  # it checks --memory
    return scoring.settings()


def _judge(metrics: list[str], settings: Settings) -> dict[str, Any]:
    sections = [settings.config.for_all, *settings.config.by_name.values()]
    supplied = [*settings.metrics, *(one for section in sections for one in section.metrics)]
    requests, unknown, custom = list(supplied), [], []
    objects = [text for text in split_names(metrics) if is_from_job(text)]
    for text in (text for text in split_names(metrics) if not is_from_job(text)):
        try:
            requests += parse_built_in(text)
        except UnknownMetric as error:
            if any(text == request.text for request in supplied):
                continue
            if names_custom_metric(text):
                custom.append(text)
            else:
                unknown.append(str(error))
    given = [given_name(text) for text in objects]
    names: list[str] | None = [*(one.name or one.label for one in requests), *filter(None, given)]
    if not metrics and not settings.metrics and not settings.config.for_all.metrics:
        names = [*(names or ()), *(metric.name for metric in all_metrics())]  # the task will choose
    if not all(given) or not all(one.name or isinstance(one.source, str) for one in requests):
        names = None  # a user's metric may name its own values
    return {"unknown": unknown, "custom": custom, "supplies": bool(supplied), "names": names}
