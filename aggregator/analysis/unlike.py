"""Finds the columns and metrics that two evaluations made in different ways, and says how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from aggregator.analysis.resampling import Values
from aggregator.analysis.rescore import Rescorer
from aggregator.planning.plan import Planned
from aggregator.results.methods import method_of
from writer.format.recipes import owner_of
from writer.format.result import Result


def disputed_columns(first: Rescorer, second: Rescorer) -> dict[str, str]:
    """Finds the shared columns that another scorer, or version, gave on each side, and says so."""

    def maker(side: Rescorer, column: str) -> str:
        found = side.evaluation.scored_in([column])
        return (
            f"version {found[0].version} of the scorer {found[0].scorer!r}" if found else "the job"
        )

    return {
        name: f"A was judged by {a} and B by {b}, so those verdicts are not compared, and the "
        "metrics that read them have no difference. Score both with one scorer, by naming it to "
        "`aggregator run`."
        for name in first.layout.columns
        if name in second.layout.columns and (a := maker(first, name)) != (b := maker(second, name))
    }


def unlike_published(a: Result, b: Result, again: Sequence[Values]) -> dict[str, str]:
    """Finds the metrics that cannot be computed again here, and were published by two recipes."""
    return {
        (name := owner_of(key, a.recipes) or key): _explain_recipes(name, in_a, in_b)
        for key, value in a.metrics.items()
        if None not in (value, b.metrics.get(key))
        and any(one.get(key) is None for one in again)
        and (in_a := method_of(key, a)) != (in_b := method_of(key, b))
    }


def _explain_recipes(key: str, in_a: str, in_b: str) -> str:
    return (
        f"{key!r} is {in_a} in A and {in_b} in B, so it has no difference. "
        "Name one metric for both with --metrics or --config."
    )


def unlike_metrics(
    first: Rescorer, second: Rescorer, disputed: Mapping[str, str]
) -> dict[str, str]:
    """Finds the metrics that are computed another way on each side, with a sentence for each."""

    def is_alike(a: Planned, b: Planned) -> bool:
        ours, theirs = (replace(one.recipe(), metric=None) for one in (a, b))
        is_one = (a.metric.name, a.context.head) == (b.metric.name, b.context.head)
        return is_one and ours.same_method_as(theirs)

    def describe(one: Planned, other: Planned) -> str:
        text, theirs = one.written or one.key, _settings_of(other)
        said = [
            f"{k}={v}"
            for k, v in _settings_of(one).items()
            if f"{k}=" not in text and (v != theirs.get(k) or k in one.grouping)
        ]
        return f"{text} with {', '.join(said)}" if said else text

    in_b, found = {planned.key: planned for planned in second.metrics}, {}
    for a, b in ((one, in_b[one.key]) for one in first.metrics if one.key in in_b):
        if judged := [disputed[n] for n in (*a.all_columns, *b.all_columns) if n in disputed]:
            found[a.key] = judged[0]
        elif not is_alike(a, b):
            found[a.key] = _explain_recipes(a.key, describe(a, b), describe(b, a))
    return found


def _settings_of(planned: Planned) -> dict[str, Any]:
    recipe = planned.recipe()
    files = {"class_names": recipe.class_names, "ground_truth": recipe.ground_truth}
    options = {k: v for k, v in recipe.options.items() if k not in recipe.at_default}
    return {k: v for k, v in {"task": recipe.task, **options, **files}.items() if v is not None}
