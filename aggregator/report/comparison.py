"""What a page shows of two evaluations: the comparison, with its samples side by side."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from aggregator.analysis.compare import Compared
from aggregator.analysis.intervals import Bootstrap
from aggregator.report.page import render
from aggregator.report.samples.cards import render_samples
from aggregator.results.directions import directions_of
from aggregator.settings import Settings

_IDENTITY = ("run", "name", "step", "samples", "path")


def describe_comparison(
    compared: Compared, settings: Settings, bootstrap: Bootstrap
) -> dict[str, Any]:
    """Builds what static/comparison.js draws."""
    found = dataclasses.asdict(compared.comparison)
    changed = found.pop("changed_samples")
    measure = changed[0]["measure"] if changed else None
    for label, (rescorer, positions) in zip("ab", compared.sides, strict=True):
        values = np.array([one[label] for one in changed]) if measure else None
        found[label] = {
            **{name: getattr(rescorer.result, name) for name in _IDENTITY},
            "changed": render_samples(rescorer, settings, positions, measure, values)
            if changed
            else None,
        }
    # A list, since JavaScript puts an object's numeric keys first.
    metrics = [{"key": key, **row} for key, row in found["metrics"].items()]
    return {**found, "metrics": metrics, "resamples": bootstrap.resamples, "by": bootstrap.by}


def build_comparison(compared: Compared, settings: Settings, bootstrap: Bootstrap) -> str:
    """Renders the comparison as one file."""
    directions: dict[str, bool] = {}
    for side in compared.sides:
        said = directions_of(side.rescorer.result, settings)
        directions |= {key: one for key, one in said.items() if one is not None}
    found = describe_comparison(compared, settings, bootstrap)
    return render({**found, "directions": directions}, "comparison_page.js")
