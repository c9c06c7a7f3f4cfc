"""Joins the metrics that the writers, the config file and the command line name."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from aggregator.custom.scorers.definition import ScorerMetric
from aggregator.metrics.definition import Undefined
from aggregator.planning.plan import Plan, plan_metrics
from aggregator.planning.requests import (
    Request,
    UnknownMetric,
    names_custom_metric,
    parse_built_in,
)
from aggregator.settings import Settings
from writer.errors import EvaluationFailed
from writer.format.job_metrics import is_from_job, name_of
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
    trusted, setup = [*section.metrics, *settings.metrics], section.setup
    requests: list[Request] = []
    refused, unknown = {}, {}
    texts = split_names(dict.fromkeys(from_writers))
    objects = [text for text in texts if is_from_job(text)]
    for text in (text for text in texts if not is_from_job(text)):
        try:
            requests += parse_built_in(text)
        except UnknownMetric as error:
            if any(text == request.text for request in trusted):
                continue
            if names_custom_metric(text):
                refused[text] = _NOT_IMPORTED
            elif trusted or lenient:  # a typo is frozen into the markers, so this is the way past
                unknown[text] = f"{error} The Writer named it, and it is left out."
            else:
                raise EvaluationFailed(
                    f"{error} It was named in the Writer's metrics=. To score this evaluation "
                    "anyway, name the metrics with `aggregator run --metrics`."
                ) from None
    if trusted or lenient:  # a grouping that the data does not allow is frozen there too
        requests = [dataclasses.replace(one, is_optional=True) for one in requests]
    # A scorer gives columns, which are in the layout by now.
    requests += [one for one in (*trusted, *settings.job_objects) if not is_scorer(one)]
    if settings.job_objects or not objects:
        plan = plan_metrics(requests, layout, setup, refused, earlier)
    else:
        plan = plan_metrics(requests, layout, setup, refused, earlier) if requests else Plan()
        plan = _leaving_to_job(plan, {*map(name_of, objects)}, refused)
    named = [name for text in texts for name in _names_for(text, trusted)]
    # The job may read any name that it gave, so the null for one of those is stored.
    mistyped = {key: why for key, why in plan.mistyped.items() if key not in named}
    named += [request.reported_as for request in section.metrics]
    return dataclasses.replace(
        plan,
        named=[*dict.fromkeys([*named, *(request.reported_as for request in settings.metrics)])],
        mistyped=mistyped if lenient else mistyped | unknown,
        leading=named,
    )


def _names_for(text: str, trusted: Sequence[Request]) -> list[str]:
    """Gives the names under which one of the Writer's `metrics=` is reported."""
    if is_from_job(text):
        return [name_of(text)]
    try:
        return [request.reported_as for request in parse_built_in(text)]
    except UnknownMetric:
        return [request.reported_as for request in trusted if request.text == text]


def is_scorer(request: Request) -> bool:
    return isinstance(request.candidates[0], ScorerMetric)


def _leaving_to_job(plan: Plan, names: set[str], refused: Mapping[str, str]) -> Plan:
    """Leaves out whatever would be reported under the name of one of the job's objects."""
    nulls = {**{key: Undefined(why) for key, why in refused.items()}, **plan.inapplicable}
    return dataclasses.replace(
        plan,
        metrics=[planned for planned in plan.metrics if planned.key not in names],
        inapplicable={key: why for key, why in nulls.items() if key not in names},
    )
