"""Builds the content of `metrics.json` from computed scores. Nothing here touches a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from aggregator.pipeline.run import Evaluated
from aggregator.planning.plan import Plan
from aggregator.results.rank_health import rank_health
from aggregator.verdicts.reporting import stamps_of
from writer.format.recipes import owner_of
from writer.format.result import Published, identity_of

Value = TypeVar("Value")


def score_as_record(evaluated: Evaluated) -> Published:
    """Computes the plan's metrics, and describes them as a complete result."""
    evaluation, counts, scores = evaluated.evaluation, evaluated.rows.counts, evaluated.scores()
    name, step, attempt = identity_of(evaluation.folder)
    recipes = {**evaluated.plan.recipes(), **dict.fromkeys(scores.raised)}
    for planned in evaluated.plan.metrics:
        if recipe := recipes[planned.key]:
            versions = {**recipe.versions, **stamps_of(evaluation, planned)}
            if signature := scores.signatures.get(planned.key):
                versions["signature"] = signature
            recipes[planned.key] = replace(recipe, versions=versions)
    for key in scores.stopped:
        recipes[key] = (recipe := recipes[key]) and replace(recipe, stopped=True)
    return Published(
        name=name,
        step=step,
        attempt=attempt,
        state="complete",
        world_size=evaluation.world_size,
        samples=counts.samples,
        duplicates=counts.dropped,
        coverage="unverified" if evaluation.size is None else "verified",
        metrics=scores.metrics,
        notes=scores.notes,
        meta=evaluation.meta,
        launch=evaluation.launch,
        weights=evaluation.weights,
        resume=evaluation.resume,
        tasks=evaluation.layout.tasks,
        named=[*evaluated.plan.named],
        recipes=recipes,
        tables=scores.tables,
        health=rank_health(
            evaluation.segments,
            counts.samples,
            counts.kept,
            counts.dropped,
            are_ranks=evaluation.has_ranks,
        ),
        markers_digest=evaluation.digest,
        nonces=evaluation.nonces,
        workers=evaluation.workers,
        redone=evaluation.redone,
    )


def add_to(before: Published, new: Published) -> Published:
    """Puts newly computed metrics beside, or in place of, an earlier result's."""
    overlay = partial(_overlay, recomputed=new.recipes, names={*before.recipes, *new.recipes})
    return replace(
        new,
        metrics=overlay(before.metrics, new.metrics),
        notes=overlay(before.notes, new.notes),
        tables=overlay(before.tables, new.tables),
        named=[*dict.fromkeys([*new.named, *before.named])],
        recipes={**before.recipes, **new.recipes},
        predictions_file=before.predictions_file,
        cleaned=before.cleaned,
        left_to_job=[name for name in new.left_to_job if name in before.left_to_job],
    )


def with_removed_samples(cleaned: Published, keys: Iterable[str]) -> Published:
    """Adds a null for each metric that `clean` has made impossible to compute."""
    why = dict.fromkeys(keys, "The samples were removed, so it cannot be computed now.")
    return replace(
        cleaned, metrics={**dict.fromkeys(why), **cleaned.metrics}, notes={**cleaned.notes, **why}
    )


def without_mistyped(plan: Plan) -> Plan:
    """Leaves out the names that match nothing, so that a typo is never stored."""
    return dataclasses.replace(
        plan,
        inapplicable={k: why for k, why in plan.inapplicable.items() if k not in plan.mistyped},
        named=[name for name in plan.named if name not in plan.mistyped],
    )


def with_mistyped(record: Published, plan: Plan) -> Published:
    """Adds those names to the record that the caller sees."""
    nulls = dict.fromkeys(key for key in plan.mistyped if key in plan.inapplicable)
    return replace(
        record, metrics={**record.metrics, **nulls}, notes={**record.notes, **plan.mistyped}
    )


def _overlay(
    old: Mapping[str, Value],
    new: Mapping[str, Value],
    recomputed: Container[str],
    names: Container[str],
) -> dict[str, Value]:
    """Lays `new` over `old`, less what is left of a recomputed metric's earlier parts and notes."""
    still_good = {k: v for k, v in old.items() if k in new or owner_of(k, names) not in recomputed}
    return {**still_good, **new}
