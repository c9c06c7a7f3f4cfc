"""Which samples and classes do worst, by a measure that suits each task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.classification.class_counts import number_names
from aggregator.metrics.classification.ignoring import ignored_among
from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from writer.format import arrays
from writer.format.arrays import Array, sum_by_row
from writer.format.columns import join_name

_LOWER_IS_BETTER = ("log_loss", "mae", "perplexity", "mean:")


@dataclass(frozen=True)
class SampleScores:
    """One value for each position, NaN where it is undefined or was not computed.

    An id's draws, or a query's documents, are scored together, at the first of them.
    """

    measure: str
    values: Array
    scored: int
    out_of: int

    @property
    def badness(self) -> Array:
        lower_is_better = any(name in self.measure for name in _LOWER_IS_BETTER)
        return self.values if lower_is_better else -self.values


def extras_for(tasks: Mapping[str, str]) -> list[str]:
    """The metrics that a `Rescorer` needs for the functions below."""
    return [
        join_name(head, name)
        for head, task in tasks.items()
        for name in (*profile_of(task).by_sample, profile_of(task).by_class)
        if name
    ]


def score_classes(
    rescorer: Rescorer, head: str, positions: Array | None = None
) -> tuple[str, dict[str, float]]:
    """The measure's name, and its value for each class on which it is defined."""
    name = profile_of(rescorer.layout.tasks[head]).by_class
    planned = rescorer.extra(head, name) if name else None
    if planned is None:
        return "", {}
    parts = rescorer.score([planned], positions).metrics
    found = {key.removeprefix(f"{planned.key}/"): v for key, v in parts.items() if v is not None}
    if name == "nuscenes_ap":  # it also has a part for each class and distance
        found = {key: value for key, value in found.items() if "/" not in key}
    return planned.key, found


def score_singly(rescorer: Rescorer, positions: Array) -> SampleScores | None:
    """Scores each sample alone, by the first head's measure or else by the first metric."""
    candidates = [
        (planned, profile_of(task).max_singly)
        for head, task in list(rescorer.layout.tasks.items())[:1]
        for planned in (rescorer.extra(head, name) for name in profile_of(task).by_sample)
        if planned
    ]
    for planned, most in (
        candidates
        or [(one, profile_of(None).max_singly) for one in rescorer.metrics if not one.pooling][:1]
    ):
        samples = rescorer.samples(planned)
        if isinstance(samples, Undefined):
            continue
        if (values := _at_once(planned.metric.name, samples)) is not None:
            if (ignored := ignored_among(samples)) is not None:
                values = np.where(ignored, np.nan, values)
            return SampleScores(planned.key, values[positions], len(positions), len(positions))
        values = np.full(len(positions), np.nan)
        firsts, starts, ends = _groups_holding(rescorer, positions)
        chosen = np.random.default_rng(0).permutation(len(firsts))[:most]
        for at in chosen:
            value = rescorer.score([planned], np.arange(starts[at], ends[at])).metrics.get(
                planned.key
            )
            values[firsts[at]] = np.nan if value is None else value
        if not np.isnan(values).all():
            return SampleScores(planned.key, values, len(chosen), len(firsts))
    return None


def _groups_holding(rescorer: Rescorer, positions: Array) -> tuple[Array, Array, Array]:
    """Finds each id or query with a row in `positions`: its first there, and its rows' range."""
    groups = rescorer.groups(rescorer.everything)
    if groups is None:
        return np.arange(len(positions)), positions, positions + 1
    found, firsts = np.unique(groups.holding(positions), return_index=True)
    return firsts, groups.starts[found], groups.ends[found]


def _at_once(metric: str, samples: Samples) -> Array | None:
    """Reads each sample's value straight from the statistics, for the metrics that allow it."""
    fractions = {"log_loss": ("value", "items"), "mae": ("absolute", "count")}
    fractions |= {"mean": ("total", "count"), "perplexity": ("nll", "tokens")}
    with np.errstate(all="ignore"):
        if metric in fractions:
            total, count = fractions[metric]
            mean = samples[total]
            for divisor in (count, "known"):
                if divisor in samples:
                    mean = mean / samples[divisor]
            return np.asarray(np.exp(mean) if metric == "perplexity" else mean)
        if metric != "accuracy":
            return None
        target = samples["target"]
        if isinstance(target, np.ndarray):
            right = samples["pred"] == target
            if target.ndim == 1:
                return np.asarray(right, np.float64)
            return np.asarray(right.sum(axis=1) / (target != UNKNOWN).sum(axis=1))
        if not pa.types.is_list(target.type):
            return np.asarray(np.equal(*number_names(samples)[1:]), np.float64)
        right = samples.items("pred")[0] == samples.items("target")[0]
        lengths = arrays.lengths_of(samples["target"])
        return np.asarray(sum_by_row(right, lengths) / lengths)
