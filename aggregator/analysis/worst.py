"""Finds the samples and classes that do worst, by a measure that suits each task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aggregator.analysis.means import own_values
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.sample_errors import errors_of, has_only_false
from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.planning.plan import Planned
from aggregator.results.directions import higher_is_better
from writer.format.arrays import Array
from writer.format.columns import join_name

_AS_ZERO = "A sample with predictions but nothing to find counts as 0, and there {} {:,}."
_OWN_CLASSES = "It is averaged over the classes that a frame has."


@dataclass(frozen=True)
class SampleScores:
    """One value for each of `positions`, NaN where it is undefined or was not computed.

    If `is_grouped`, an id's draws or a query's documents were scored together, at the first.
    """

    planned: Planned
    positions: Array
    values: Array
    scored: int
    out_of: int
    undefined: int
    is_grouped: bool = False
    remarks: Sequence[str] = ()
    # The places that were not among those drawn to be scored.
    passed_over: Array | tuple[()] = ()

    @property
    def measure(self) -> str:
        return self.planned.key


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


def score_singly(
    rescorer: Rescorer, positions: Array, head: str | None = None
) -> SampleScores | None:
    """Scores each sample alone, by the measure of `head` or of the first head.

    With no task, it takes the first metric, preferring those whose direction is known.
    """
    tasks = rescorer.layout.tasks
    head = next(iter(tasks), "") if head is None else head
    profile = profile_of(tasks.get(head))
    asked = [one for one in rescorer.metrics if not (one.pooling or one.metric.is_table)]
    candidates = [planned for name in profile.by_sample if (planned := rescorer.extra(head, name))]
    for planned in candidates or sorted(asked, key=lambda one: higher_is_better(one) is None)[:1]:
        samples = rescorer.samples(planned)
        if isinstance(samples, Undefined) or samples.mistake(planned.metric.name):
            continue
        if (own := own_values(planned, samples)) and not own.is_grouped:
            values = own.values[positions]
            count, undefined = len(positions), np.count_nonzero(np.isnan(values))
            scores = SampleScores(planned, positions, values, count, count, int(undefined))
        else:
            scores = _one_by_one(rescorer, planned, samples, positions, profile.max_singly)
        if not np.isnan(scores.values).all():
            return scores
    return None


def _one_by_one(
    rescorer: Rescorer, planned: Planned, samples: Samples, positions: Array, most: int
) -> SampleScores:
    """Scores a seeded `most` samples. Those with only false predictions are 0, drawn or not."""
    values = np.full(len(positions), np.nan)
    firsts, starts, ends = _groups_holding(rescorer, positions)
    chosen = np.random.default_rng(0).permutation(len(firsts))[:most]
    is_built_in, is_grouped = not planned.metric.is_users, bool((ends - starts > 1).any())
    is_3d = is_built_in and planned.metric.name == "nuscenes_map"
    for at in chosen:
        rows = np.arange(starts[at], ends[at])
        value = rescorer.score([planned], rows).metrics.get(planned.key)
        if is_3d and value is not None:
            # mAP counts an absent class as 0, so a frame with few classes would always look bad.
            present = samples["targets"][rows].any(axis=0)
            value = value * len(present) / present.sum() if present.any() else None
        values[firsts[at]] = np.nan if value is None else value
    remarks = [_OWN_CLASSES] * is_3d
    if is_built_in and not is_grouped and samples.weight is None:
        only_false = firsts[has_only_false(planned, samples)[starts]]
        values[only_false] = 0
        if count := len(only_false):
            remarks.append(_AS_ZERO.format("is" if count == 1 else "are", count))
    undefined = int(np.count_nonzero(np.isnan(values[firsts[chosen]])))
    counts = len(chosen), len(firsts), undefined
    others = np.delete(firsts, chosen)
    passed_over = others[np.isnan(values[others])]
    return SampleScores(planned, positions, values, *counts, is_grouped, remarks, passed_over)


def _groups_holding(rescorer: Rescorer, positions: Array) -> tuple[Array, Array, Array]:
    """Finds each id or query with a row in `positions`: its first there, and its rows' range."""
    groups = rescorer.groups(rescorer.everything)
    if groups is None:
        return np.arange(len(positions)), positions, positions + 1
    found, firsts = np.unique(groups.holding(positions), return_index=True)
    return firsts, groups.starts[found], groups.ends[found]


class Order(NamedTuple):
    """The first few places in `SampleScores.values`.

    `tied` samples have the last one's value, shown or not. `errors` names what broke the ties.
    """

    places: Array
    tied: int = 0
    errors: str | None = None


def first_of(rescorer: Rescorer, scores: SampleScores, count: int, *, highest: bool) -> Order:
    """Finds the highest or lowest samples. Of equal ones, those with more errors come first."""
    defined = np.flatnonzero(~np.isnan(scores.values))
    keys = -scores.values[defined] if highest else scores.values[defined]
    if not (count := min(count, len(keys))):
        return Order(defined)
    cut = np.partition(keys, count - 1)[count - 1]
    places, keys = defined[keys <= cut], keys[keys <= cut]
    _, value_of, sharing = np.unique(keys, return_inverse=True, return_counts=True)
    counts, errors, is_tied = np.zeros(len(places)), None, sharing[value_of] > 1
    samples, rows = rescorer.samples(scores.planned), scores.positions[places[is_tied]]
    if (
        len(rows)
        and not scores.is_grouped
        and not scores.planned.metric.is_users
        and isinstance(samples, Samples)
        and (errors := errors_of(scores.planned, samples))
    ):
        counts[is_tied] = errors.in_each(samples.take(rows), scores.planned.context)
    order = np.lexsort((-counts, keys))[:count]
    return Order(places[order], int(sharing[-1]), errors.noun if errors else None)
