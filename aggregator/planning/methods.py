"""Tells whether two values of one metric were made in the same way, and so can be compared."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from aggregator.planning.requests import UnknownMetric, parse_built_in
from aggregator.user_metrics.wrapping import UNKNOWN_CODE
from writer.format.job_metrics import CODE_PREFIX
from writer.format.recipes import SCORER_PREFIX, Recipe, owner_of, stamps_in
from writer.format.result import Result


class RecipeChange(NamedTuple):
    """A metric whose recipe at each of `steps` is another than at the step before."""

    run: str
    name: str
    metric: str
    steps: list[int]


def method_of(key: str, result: Result) -> str:
    """Writes out what decides a value, apart from the samples. Equal texts can be compared.

    Libraries' versions and options at their default are left out. So is the code of a metric that
    was given as an object, since two copies of one object have different checksums.
    """
    owner = owner_of(key, result.recipes) or key
    recipe = result.recipes.get(owner) or Recipe(task=None)
    at_default = _at_default(recipe, owner)
    is_object = (recipe.code or "").startswith((CODE_PREFIX, UNKNOWN_CODE))
    parts = {
        "metric": recipe.metric,
        "task": recipe.task,
        **{k: str(v) for k, v in sorted(recipe.options.items()) if k not in at_default},
        "class_names": recipe.class_names,
        "ground_truth": recipe.ground_truth,
        "code": None if is_object else recipe.code,
        # After the last `+` is a checksum of the verdicts, which differ from step to step.
        **{
            f"scorer {scorer.removeprefix(SCORER_PREFIX)}": (stamp or "").rpartition("+")[0]
            for scorer, stamp in sorted(stamps_in(recipe).items())
        },
    }
    return sys.intern("; ".join(f"{name}={value}" for name, value in parts.items() if value))


def recipe_changes(results: Iterable[Result]) -> list[RecipeChange]:
    """Lists the metrics whose recipe changes within a run and name. Nulls have no recipe."""
    last: dict[tuple[str, str, str], str] = {}
    steps: dict[tuple[str, str, str], list[int]] = {}
    for result in sorted(results, key=lambda one: one.step):
        with_values = (key for key, value in result.metrics.items() if value is not None)
        for metric in dict.fromkeys(owner_of(key, result.recipes) or key for key in with_values):
            curve, method = (result.run, result.name, metric), method_of(metric, result)
            if last.get(curve, method) != method:
                steps.setdefault(curve, []).append(result.step)
            last[curve] = method
    return [RecipeChange(*curve, at) for curve, at in sorted(steps.items())]


def _at_default(recipe: Recipe, key: str) -> list[str]:
    if recipe.code:
        return recipe.at_default
    # A built-in is asked, since a result that has only signatures does not say.
    defaults = _defaults_of(recipe.metric or key, recipe.task)
    return [k for k, v in recipe.options.items() if k in defaults and str(v) == str(defaults[k])]


@lru_cache(maxsize=4096)
def _defaults_of(text: str, task: str | None) -> Mapping[str, Any]:
    with suppress(UnknownMetric):
        request = parse_built_in(text)[0]
        forms = [one for one in request.candidates if not one.tasks or task in one.tasks]
        own = {key: option.default for form in forms for key, option in form.options.items()}
        return {**own, "column": request.column}
    return {}
