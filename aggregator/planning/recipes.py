"""Turns the recipes of a published result back into requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from aggregator.planning.requests import Request, UnknownMetric, parse_built_in, parse_option
from writer.format.metric_names import GROUPING_OPTIONS, NAME_OPTION, with_options
from writer.format.recipes import Recipe


def options_in(recipes: Iterable[Recipe | None]) -> dict[str, Any]:
    """Collects the options that published metrics were computed with. The last one wins."""
    return {key: value for recipe in recipes if recipe for key, value in recipe.options.items()}


def requests_for(
    recipes: Mapping[str, Recipe | None], *, same_options: bool = True
) -> list[Request]:
    """Asks for the built-in metrics again, with their options. A user's must be named anew."""
    requests = []
    for name, recipe in recipes.items():
        # With no recipe, nothing says that a name such as `accuracy` stood for the built-in.
        if recipe and not recipe.code:
            text = with_options(recipe.metric, {NAME_OPTION: name}) if recipe.metric else name
            requests += requests_with(text, recipe.options) if same_options else _parsed(text)
    return requests


def requests_with(name: str, options: Mapping[str, Any]) -> list[Request]:
    """Parses a built-in's name, and gives it those of `options` that it takes and lacks.

    It is grouped as they say, whatever the config does.
    """
    with suppress(UnknownMetric):
        return [_with_options(request, options) for request in _parsed(name)]
    return []


def _parsed(name: str) -> list[Request]:
    with suppress(UnknownMetric):
        return [dataclasses.replace(one, is_optional=True) for one in parse_built_in(name)]
    return []


def _with_options(request: Request, given: Mapping[str, Any]) -> Request:
    known = {key: one for metric in request.candidates for key, one in metric.options.items()}
    options = {
        key: None if value is None else parse_option(request.label, key, str(value), known)
        for key, value in given.items()
        if key in known and (value is not None or known[key].default is None)
    }
    grouping = {key: given.get(key) for key in GROUPING_OPTIONS}
    return dataclasses.replace(
        request, options={**options, **request.options}, grouping={**grouping, **request.grouping}
    )
