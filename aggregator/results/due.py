"""Decides what an evaluation's published files still lack, so that no work is done twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from aggregator.planning.plan import Plan, Planned, plan_metrics
from aggregator.planning.requests import requests_for
from aggregator.results.directions import as_published
from aggregator.settings import RepeatPolicy, Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.verdicts.reporting import plan_with_verdicts, stamps_of
from writer.errors import InputError
from writer.format import paths
from writer.format.messages import some_of
from writer.format.recipes import Recipe, stamps_in
from writer.format.result import PredictionsFile, Published


@dataclass(frozen=True)
class Work:
    """The metrics to compute, whether to write the merged file, and how to treat repeats."""

    plan: Plan
    predictions: bool
    repeats: RepeatPolicy


def work_due(
    evaluation: Evaluation, before: Published | None, files: Sequence[str], settings: Settings
) -> Work | None:
    """Compares what was asked for with the result `before`. Returns None if nothing is due."""
    if before is None:
        plan = plan_with_verdicts(evaluation, settings, lenient=False)
        return Work(plan, settings.predictions, settings.repeats)
    plan = _plan_changes(evaluation, before, settings) if settings.add_metrics else Plan()
    if evaluation.scored and not before.cleaned:
        plan = _with_outdated(plan, evaluation, before, settings)
    written = isinstance(before.predictions_file, PredictionsFile) and paths.PREDICTIONS in files
    predictions = settings.predictions and not written
    # A metric that --metrics adds does not take the lead, but an edited config's does.
    plan = replace(plan, named=[*dict.fromkeys([*plan.leading, *before.named, *plan.named])])
    is_reordered = settings.config.was_given and before.named and plan.named != before.named
    is_due = plan.keys or plan.mistyped or predictions or is_reordered
    # These rows passed the check of repeats when `before` was computed.
    return Work(plan, predictions, "first") if is_due else None


def _plan_changes(evaluation: Evaluation, before: Published, settings: Settings) -> Plan:
    """Plans the metrics that are new, and the published ones that would now be made another way."""
    name, layout = evaluation.name, evaluation.layout
    # Without --config, values that were computed with one are kept.
    has_config, setup = settings.config.was_given, settings.config.section(name).setup
    chosen = {key: one and one.without_defaults() for key, one in before.recipes.items()}
    published = requests_for(chosen, same_options=not has_config)
    asked = plan_with_verdicts(evaluation, settings, lenient=True, earlier=published)
    metrics = {planned.key: planned for planned in asked.metrics}
    if published and (has_config or settings.recompute):
        again = plan_metrics(published, layout, setup, {}).metrics
        known = {
            one.key: one
            for one in again
            if before.recipes.get(one.key) and not _is_another(metrics.get(one.key), one)
        }
        metrics = {**known, **metrics} if has_config else {**metrics, **known}
    if not settings.recompute:
        plan = replace(asked, metrics=list(metrics.values()))
        return plan.without(before.recipes, whatever_options=not has_config)
    if not has_config and (needing := [k for k in metrics if _used_files(before.recipes.get(k))]):
        raise InputError(
            f"{some_of(needing, shown=3)} of {evaluation.folder.path} came from a config's "
            "class_names or ground_truth. To compute them again, name the config too."
        )
    new = {key: why for key, why in asked.inapplicable.items() if key not in before.recipes}
    return replace(asked, metrics=list(metrics.values()), inapplicable=new)


def _is_another(asked: Planned | None, published: Planned) -> bool:
    """Tells whether a published name has now been given to some other metric."""
    return asked is not None and (asked.metric.is_users or asked.written != published.written)


def _with_outdated(
    plan: Plan, evaluation: Evaluation, before: Published, settings: Settings
) -> Plan:
    """Adds the published metrics whose verdicts have changed.

    A metric of verdicts gets the direction that its scorer declares, or else the published one.
    """
    setup, recipes = settings.config.section(evaluation.name).setup, before.recipes
    has_config, published = settings.config.was_given, requests_for(recipes)
    again = plan_metrics(published, evaluation.layout, setup, {}).metrics if published else ()
    asked = plan_with_verdicts(evaluation, settings, lenient=True, earlier=published).metrics
    outdated = {
        one.key: one
        for one in (*asked, *again)
        if one.key in recipes
        and stamps_of(evaluation, one) != stamps_in(recipes[one.key])
        and (has_config or not _used_files(recipes[one.key]))
    }
    metrics = {**outdated, **{one.key: one for one in plan.metrics}}
    declared = {one.key: one.directions for one in asked}
    for key, one in metrics.items():
        if stamps_of(evaluation, one):
            metrics[key] = as_published(
                one.with_directions(declared.get(key, {})), recipes.get(key)
            )
    return replace(plan, metrics=list(metrics.values()))


def _used_files(recipe: Recipe | None) -> bool:
    return recipe is not None and bool(recipe.class_names or recipe.ground_truth)
