"""Plans the metrics of scorers' columns, and finds published metrics whose verdicts have changed.

A recipe's `versions` has `scorer:<name>` for each scorer whose columns the metric could read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from aggregator.metrics.definition import BadGrouping, Directions
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.planning.plan import Plan, Planned, plan_metrics
from aggregator.planning.requests import Request, parse_built_in
from aggregator.settings import Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.files import holds_verdicts
from aggregator.shards.verdicts import Scored
from aggregator.verdicts.named import requests_of, scorers_in
from aggregator.verdicts.store import has_unfinished_scorer
from writer.format import paths
from writer.format.job_metrics import is_from_job
from writer.format.metric_names import with_options, without_options
from writer.format.recipes import SCORER_PREFIX, owner_of, stamps_in
from writer.format.result import Published

Value = TypeVar("Value")

_OUTDATED = (
    "It was computed from verdicts that have since been replaced or lost. "
    "Name it and the scorer to `aggregator run`."
)


def plan_with_verdicts(
    evaluation: Evaluation, settings: Settings, *, lenient: bool, earlier: Sequence[Request] = ()
) -> Plan:
    """Plans what was named, and the mean of each numeric verdict column.

    Where only scorers were named, it adds those of the usual metrics that read their columns.
    """
    name, layout, named = evaluation.name, evaluation.layout, evaluation.named_metrics
    try:
        plan = choose_metrics(name, named, layout, settings, lenient=lenient, earlier=earlier)
    except BadGrouping as why:  # the column may be one that a failing scorer would have given
        raise BadGrouping(
            f"{why} {evaluation.explain_missing_verdicts(layout.columns)}".strip()
        ) from None
    requests = requests_of(name, settings)
    scorers = {one.name: one for one in scorers_in(requests)}
    groupings = {name: one.groupings for name, one in scorers.items()}
    texts = {request.text for request in requests} | set(filter(is_from_job, named))
    is_only_scorers = sum(map(len, groupings.values())) == len(requests) and texts >= set(named)
    metrics = plan.metrics
    if groupings and is_only_scorers:
        metrics = [
            one for one in metrics if stamps_of(evaluation, one) and not one.key.startswith("mean:")
        ]
    means = [
        request
        for scored in evaluation.scored
        for grouping in groupings.get(scored.scorer, ())
        for column, kind in scored.columns.items()
        if kind != "string"
        for request in parse_built_in(
            with_options(f"mean:{column}", {k: v or "none" for k, v in grouping.items()})
        )
    ]
    added = (
        plan_metrics(means, layout, settings.config.section(name).setup, {}) if means else Plan()
    )
    directions: dict[str | None, Directions] = {
        column: {"": said[owner]}
        for scored in evaluation.scored
        if scored.scorer in scorers and (said := scorers[scored.scorer].metric.directions)
        for column in scored.columns
        if (owner := column if column in said else "") in said
    }
    by_key = {one.key: one for one in (*metrics, *added.metrics)}
    return dataclasses.replace(
        plan,
        metrics=[
            one.with_directions(directions.get(one.ranked_column, {})) for one in by_key.values()
        ],
        inapplicable={**plan.inapplicable, **added.inapplicable},
    )


def is_owed_a_retry(evaluation: Evaluation) -> bool:
    """Tells whether a scorer's calls failed or were interrupted, so a later run needs the samples.

    Raises `OSError`.
    """
    if any(one.failure for one in evaluation.scored):
        return True
    if evaluation.scored:
        return has_unfinished_scorer(evaluation.folder)
    return any(map(holds_verdicts, (evaluation.folder / paths.VERDICTS).list().files))


def stamps_of(evaluation: Evaluation, planned: Planned) -> dict[str, str | None]:
    """Identifies the verdicts that a metric would be computed from."""
    return {
        f"{SCORER_PREFIX}{one.scorer}": one.stamp
        for one in evaluation.scored_in(planned.all_columns)
    }


def with_stamp(published: Published, old: Scored, new: Scored) -> Published:
    """Credits the metrics from the `old` verdicts to the `new` scorer, which adopts them."""
    key = f"{SCORER_PREFIX}{old.scorer}"
    recipes = {
        name: replace(recipe, versions={**recipe.versions, key: new.stamp})
        for name, recipe in published.recipes.items()
        if recipe and recipe.versions.get(key) == old.stamp
    }
    return replace(published, recipes={**published.recipes, **recipes})


def without_outdated(
    published: Published, evaluation: Evaluation, why: str = _OUTDATED
) -> Published:
    """Makes null each metric that came from other verdicts than the evaluation has.

    Its recipe keeps its options. The mean of a column that a scorer no longer gives is left out.
    """
    current = {f"{SCORER_PREFIX}{one.scorer}": one.stamp for one in evaluation.scored}
    outdated = {
        key: replace(recipe, versions={**recipe.versions, **dict.fromkeys(stamps_in(recipe))})
        for key, recipe in published.recipes.items()
        if recipe and not stamps_in(recipe).items() <= current.items()
    }
    if not outdated:
        return published

    def others(values: Mapping[str, Value]) -> dict[str, Value]:
        """Leaves out what belongs to an outdated metric, as its parts do."""
        return {
            key: value
            for key, value in values.items()
            if owner_of(key, published.recipes) not in outdated
        }

    nulls = {k: v for k, v in outdated.items() if not (current and _is_lost_mean(k, evaluation))}
    return replace(
        published,
        metrics={**others(published.metrics), **dict.fromkeys(nulls)},
        notes={**others(published.notes), **dict.fromkeys(nulls, why)},
        tables=others(published.tables),
        recipes={**others(published.recipes), **nulls},
    )


def _is_lost_mean(key: str, evaluation: Evaluation) -> bool:
    kind, _, column = without_options(key)[0].partition(":")
    return kind == "mean" and column not in evaluation.layout.columns
