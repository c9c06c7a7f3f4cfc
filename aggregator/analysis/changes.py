"""Finds the samples and classes that changed most between two evaluations."""

from __future__ import annotations

from typing import Any

import numpy as np

from aggregator.analysis.better import over_draws
from aggregator.analysis.intervals import Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import score_classes, score_singly
from writer.format.arrays import Array

_SHOWN = 10


def changed_samples(
    first: Subset, second: Subset, key: str | None, differs: Array
) -> tuple[Array, list[dict[str, Any]]]:
    """Finds the places of the pairs whose own value of `key` changed most, and describes each.

    With no `key`, or no such values, it takes the first rows that `differs` flags.
    """
    a, b = (key and score_singly(s.rescorer, s.positions, key, differs) for s in (first, second))
    if not (a and b and a.measure == b.measure):
        places = np.flatnonzero(differs)[:_SHOWN]
        ids = first.rescorer.ids(first.positions[places])
        firsts = [at for at, one in enumerate(ids) if one not in ids[:at]]
        return places[firsts], [
            {"id": ids[n], "measure": None, "a": None, "b": None} for n in firsts
        ]
    a, b = over_draws(first, a, b)
    with np.errstate(invalid="ignore"):
        changes, rose = np.abs(b.values - a.values), b.values > a.values
    # A value on one side only, as when a sentence gets a false entity, ties with the largest.
    is_finite = np.isfinite(a.values), np.isfinite(b.values)
    changes[is_finite[0] != is_finite[1]] = changes[np.logical_and(*is_finite)].max(initial=0) or 1
    known = np.flatnonzero(np.isfinite(changes) & (changes > 0))
    # Of equal changes, rises and falls take turns, so that many of one kind cannot hide the other.
    turns = np.where(rose[known], np.cumsum(rose[known]), np.cumsum(~rose[known]))
    most = known[np.lexsort((turns, -changes[known]))[:_SHOWN]]

    def finite(value: float) -> float | None:
        return float(value) if np.isfinite(value) else None

    return most, [
        {"id": one, "measure": a.measure, "a": finite(a.values[at]), "b": finite(b.values[at])}
        for one, at in zip(first.rescorer.ids(first.positions[most]), most, strict=True)
    ]


def changed_classes(first: Rescorer, second: Rescorer) -> list[dict[str, Any]]:
    changes: list[dict[str, Any]] = []
    for head in first.layout.tasks.keys() & second.layout.tasks.keys():
        (measure, a), (_, b) = score_classes(first, head), score_classes(second, head)
        changed = [name for name in a if name in b and a[name] != b[name]]
        changes += [{"class": n, "measure": measure, "a": a[n], "b": b[n]} for n in changed]
    return sorted(changes, key=lambda one: (-abs(one["b"] - one["a"]), one["measure"]))[:_SHOWN]
