"""The nuScenes detection benchmark, equal to nuscenes-devkit, which pins an old NumPy."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from aggregator.metrics.definition import Context, Outcome
from aggregator.metrics.flags import AS_LOGGED
from aggregator.metrics.metric import Metric
from aggregator.metrics.nuscenes.curves import Figures, compute_figures
from aggregator.metrics.nuscenes.ground_truth import COLUMNS, ground_truth_for
from aggregator.metrics.nuscenes.notes import facts
from aggregator.metrics.nuscenes.rules import CLASSES, ERRORS, ERRORS_AT, MATCH_METRES
from aggregator.metrics.nuscenes.statistics import statistics
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array, lengths_of, sum_by_row

__all__ = ["METRICS", "usual"]

_TASK, _GROUP = "detection3d", "nuscenes"


def _summarise(samples: Samples, context: Context) -> tuple[Figures, str | None]:
    if context.ground_truth and samples.is_whole:
        ground_truth_for(context).require_samples(samples.ids())
    return compute_figures(samples), " ".join(facts(samples, context)) or None


def _unmatched(samples: Samples, context: Context) -> Array:
    found = lengths_of(samples["score"])
    hits = sum_by_row((samples.items("matched")[0] >> ERRORS_AT & 1).astype(np.int64), found)
    return np.asarray(found + samples["targets"].sum(axis=1) - 2 * hits)


def _metric(
    name: str,
    pick: Callable[[Figures], float | dict[str, float]],
    summary: str,
    *,
    is_error: bool = False,
) -> Metric:
    def reduce(samples: Samples, context: Context) -> Outcome:
        figures, note = samples.shared(_GROUP, lambda: _summarise(samples, context))
        if isinstance(picked := pick(figures), dict):
            return Outcome(parts=picked, note=note)
        return Outcome(picked, note=note)

    reads = ("pred", *COLUMNS)
    return Metric(
        name,
        statistics,
        reduce,
        (_TASK,),
        reads,
        options=AS_LOGGED,
        weighted=False,
        summary=summary,
        group=_GROUP,
        higher_is_better=not is_error,
        errors=_unmatched,
    )


def _error_metric(position: int, error: str) -> Metric:
    return _metric(
        f"nuscenes_a{error[0]}e",
        lambda figures: float(figures.mean_errors[position]),
        f"Average {error} error of the matches, over the classes",
        is_error=True,
    )


def _ap_by_class(figures: Figures) -> dict[str, float]:
    parts = {}
    for name, row in zip(CLASSES, figures.ap, strict=True):
        parts[name] = float(row.mean())
        parts.update({f"{name}/{m:g}": float(ap) for m, ap in zip(MATCH_METRES, row, strict=True)})
    return parts


METRICS = [
    _metric("nds", lambda figures: figures.nds, "nuScenes detection score"),
    _metric("nuscenes_map", lambda figures: figures.mean_ap, "Mean AP over classes and distances"),
    *(_error_metric(position, error) for position, error in enumerate(ERRORS)),
    _metric("nuscenes_ap", _ap_by_class, "AP of each class, at 0.5, 1, 2 and 4 m"),
]


def usual(context: Context) -> list[str]:
    return [_GROUP]
