"""Whether higher is better for a metric.

The config comes first, then what the metric or its scorer declares, then the words of its name.
"""

from __future__ import annotations

import re
from functools import lru_cache

from aggregator.metrics.definition import Directions, as_directions
from aggregator.planning.plan import Planned, Setup
from aggregator.planning.requests import parse_stored
from aggregator.settings import Settings
from writer.format.metric_names import without_options
from writer.format.recipes import Recipe, owner_of
from writer.format.result import Result

_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
_HIGHER = re.compile(
    r"rewards?|correct|accuracy|acc|success|passed|solved|wins?|f1|iou|dice|recall|precision"
)
_LOWER = re.compile(
    r"loss(es)?|errors?|err|nll|perplexity|ppl|mse|rmse|mae|wer|cer|wrong|incorrect|failed"
    r"|failures?|latency"
)
# Beside one of these, a word above tells nothing: `no_error`, `reward_std`, `loss_scale`.
_UNCLEAR = re.compile(
    r"no|not|non|free|without|neg|negative|inverse|std|stderr|var|variance|scale|weight|coef"
    r"|threshold|length|len|tokens|mask|id|code|rejected|reduction|drop|gap|delta|diff"
)


def higher_is_better(planned: Planned, part: str = "") -> bool | None:
    """Gives the direction of a metric or of one of its parts, or None if it has none."""
    said = {**as_directions(planned.metric.higher_is_better), **planned.directions}
    return _direction(said, planned.key, planned.ranked_column, part)


def directions_of(result: Result, settings: Settings) -> dict[str, bool | None]:
    """Gives the direction of each of a result's values. It reads no file and runs no user code."""
    setup = settings.config.section(result.name).setup
    return {key: _of_published(key, result, setup) for key in result.metrics}


def as_published(planned: Planned, recipe: Recipe | None) -> Planned:
    """Gives a built-in metric the directions that it was published with."""
    if recipe is None or recipe.code or planned.metric.is_users:
        return planned
    return planned.with_directions(recipe.higher_is_better)


def names_for_directions(result: Result) -> set[str]:
    """Lists the names by which a config can give a direction to one of a result's values."""
    names = set[str]()
    for key in result.metrics:
        owner, _, column = _origin(key, result)
        names.update([owner, without_options(owner)[0], column or key])
        while not column and len(key := key.rpartition("/")[0]) > len(owner):
            names.add(key)
    return names


def _of_published(key: str, result: Result, setup: Setup) -> bool | None:
    owner, declared, column = _origin(key, result)
    said = {**declared, **setup.directions_for(owner, column)}
    return _direction(said, owner, column, key[len(owner) + 1 :])


def _origin(key: str, result: Result) -> tuple[str, Directions, str | None]:
    """Finds a value's metric, the directions that it was published with, and its column."""
    owner = owner_of(key, result.recipes) or key
    recipe = result.recipes.get(owner) or Recipe(task=None)
    declared, column = ({}, None) if recipe.code else _built_in(recipe.metric or owner)
    if column and owner != key:  # `mean:loss/box` is of another column, and no part of `mean:loss`
        owner, recipe = key, Recipe(task=None)
        declared, column = _built_in(key)
    return owner, {**declared, **recipe.higher_is_better}, column


@lru_cache(maxsize=4096)
def _built_in(text: str) -> tuple[Directions, str | None]:
    """Finds a built-in's directions. For one such as `mean:`, it finds the column instead."""
    for request in parse_stored(text)[:1]:
        declared = as_directions(request.candidates[0].higher_is_better)
        return declared, None if declared else request.column
    return {}, None


def _direction(said: Directions, key: str, column: str | None, part: str) -> bool | None:
    if (owner := owner_of(part, said) or "") in said:
        return said[owner]
    # In `module:function`, only the function's name counts.
    return _from_words(column or part or without_options(key)[0].rpartition(":")[2])


@lru_cache(maxsize=4096)
def _from_words(name: str) -> bool | None:
    words = [word.lower() for word in _WORD.findall(name)]
    higher, lower, unclear = (
        any(map(pattern.fullmatch, words)) for pattern in (_HIGHER, _LOWER, _UNCLEAR)
    )
    return None if unclear or higher == lower else higher
