"""Tells whether two values of one metric were made in the same way, and so can be compared."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from aggregator.custom.wrapping import UNKNOWN_CODE
from aggregator.planning.requests import parse_stored
from writer.format.job_metrics import CODE_PREFIX
from writer.format.recipes import SCORER_PREFIX, Recipe, owner_of, stamps_in
from writer.format.result import Result


class RecipeChange(NamedTuple):
    """A metric, and the steps at which its recipe differs from the previous step's."""

    run: str
    name: str
    metric: str
    steps: list[int]


def method_of(key: str, result: Result) -> str:
    """Describes how a value was computed. Values with the same description can be compared.

    Libraries' versions and options at their default are left out. So is the code of a metric that
    was given as an object, since two copies of one object have different checksums.
    """
    owner = owner_of(key, result.recipes) or key
    recipe = result.recipes.get(owner) or Recipe(task=None)
    options = {name: str(value) for name, value in sorted(recipe.options.items())}
    defaults = (
        {name: options.get(name) for name in recipe.at_default}
        if recipe.code
        else _defaults_of(recipe.metric or owner, recipe.task)
    )
    is_object = (recipe.code or "").startswith((CODE_PREFIX, UNKNOWN_CODE))
    parts = {
        "metric": recipe.metric != owner and recipe.metric,  # its own name changes nothing
        "task": recipe.task,
        **{name: value for name, value in options.items() if value != defaults.get(name)},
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


def is_table(key: str, result: Result) -> bool:
    """Tells whether a null among the metrics stands for a table that could not be made."""
    if result.metrics[key] is not None or not (recipe := result.recipes.get(key)) or recipe.code:
        return False
    return any(one.candidates[0].is_table for one in parse_stored(recipe.metric or key))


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


@lru_cache(maxsize=4096)
def _defaults_of(text: str, task: str | None) -> Mapping[str, str]:
    """Gives today's defaults of a built-in. Those in a stored recipe may be older ones."""
    for request in parse_stored(text)[:1]:
        forms = [one for one in request.candidates if not one.tasks or task in one.tasks]
        own = {key: str(option.default) for form in forms for key, option in form.options.items()}
        return {**own, "column": str(request.column)}
    return {}
