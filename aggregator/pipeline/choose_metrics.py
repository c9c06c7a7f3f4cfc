"""Joins the metrics that the writers, the config file and the command line name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from aggregator.planning.plan import Plan, plan_metrics
from aggregator.planning.requests import (
    Request,
    UnknownMetric,
    names_custom_metric,
    parse_built_in,
)
from aggregator.settings import Settings
from aggregator.user_metrics.scorers.definition import ScorerMetric
from writer.errors import EvaluationFailed
from writer.format.metric_names import split_names
from writer.format.records import Layout

_NOT_IMPORTED = (
    "Code is never imported on the word of the watched directory. "
    "Name this metric with --metrics or in the config file."
)


def choose_metrics(
    name: str,
    from_writers: Iterable[str],
    layout: Layout,
    settings: Settings,
    *,
    lenient: bool,
    earlier: Sequence[Request] = (),
) -> Plan:
    """Plans one evaluation's metrics.

    Raises `EvaluationFailed` for a writer's typo, unless `lenient` or others are named.
    """
    section = settings.config.section(name)
    trusted = [*section.metrics, *settings.metrics]
    requests: list[Request] = []
    refused = {}
    for text in split_names(dict.fromkeys(from_writers)):
        try:
            requests += parse_built_in(text)
        except UnknownMetric as error:
            if any(text == request.text for request in trusted):
                continue
            refused[text] = _NOT_IMPORTED if names_custom_metric(text) else str(error)
            # A typo is frozen into the markers, so there has to be a way past it.
            if refused[text] != _NOT_IMPORTED and not (trusted or lenient):
                raise EvaluationFailed(
                    f"{error} It was named in the Writer's metrics=. To score this evaluation "
                    "anyway, name the metrics with `aggregator run --metrics`."
                ) from None
    # A scorer gives columns, which are in the layout by now.
    trusted = [one for one in trusted if not isinstance(one.candidates[0], ScorerMetric)]
    return plan_metrics([*requests, *trusted], layout, section.setup, refused, earlier)
