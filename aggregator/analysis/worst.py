"""Ranks samples by their own value of a metric, and classes by a measure that suits the task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aggregator.analysis.means import own_values
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.planning.plan import Planned
from aggregator.results.directions import higher_is_better
from aggregator.results.leading import contenders_of
from writer.errors import InputError
from writer.format.arrays import Array, lengths_of, to_numpy
from writer.format.columns import join_name
from writer.format.messages import suggest

_OWN_CLASSES = "It is averaged over the classes that a frame has."


@dataclass(frozen=True)
class SampleScores:
    """One value for each of `positions`, NaN where it is undefined or was not computed.

    If `is_grouped`, rows that are scored together have one value, at the first of them.
    `places` are those that were scored.
    """

    planned: Planned
    positions: Array
    values: Array
    places: Array
    out_of: int
    is_grouped: bool
    remarks: Sequence[str] = ()

    @property
    def measure(self) -> str:
        return self.planned.key

    @property
    def scored(self) -> int:
        return len(self.places)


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


def leading_first(*sides: Rescorer) -> list[str]:
    """Orders the keys by which leads. What is asked for now comes before what the jobs named.

    An unnamed metric that is 0 on every side, as `exact_match` is for summaries, tells nothing.
    """
    settings, results = sides[0].settings, [side.result for side in sides]
    if settings.metrics:
        results = [replace(one, named=[]) for one in results]
    found = [one for result in results for one in contenders_of(result, settings)]
    telling = {one.key for one in found if one.is_named or one.value or not one.higher_is_better}
    found.sort(key=lambda one: (not one.is_named, one.key not in telling))
    rest = (*results[0].metrics, *(one.key for one in sides[0].metrics))
    return [*dict.fromkeys([*(one.key for one in found), *rest])]


def own_scores(rescorer: Rescorer, planned: Planned, positions: Array) -> SampleScores | None:
    """Reads `Metric.per_sample`, as if only these rows had been logged."""
    if not planned.metric.per_sample or (samples := _usable(rescorer, planned)) is None:
        return None
    is_all = np.array_equal(positions, rescorer.everything)
    chosen = samples if is_all else rescorer.select([planned], positions)(planned)
    if not isinstance(chosen, Samples) or not (own := own_values(planned, chosen)):
        return None
    values, places, remarks = own.values, np.arange(len(positions)), []
    if planned.pooling:
        groups = rescorer.key_columns[planned.pooling.group].take(positions)
        values = np.full(len(positions), np.nan)
        places = np.unique(groups.codes, return_index=True)[1]
        values[places] = own.values
        remarks = [f"The rows of one {planned.pooling.group} are pooled, and the first is shown."]
    elif own.is_grouped:
        places = _groups_holding(rescorer, positions)[0]
    is_grouped = bool(own.is_grouped or planned.pooling)
    return SampleScores(planned, positions, values, places, len(places), is_grouped, remarks)


def score_singly(
    rescorer: Rescorer, positions: Array, key: str | None = None, among: Array | None = None
) -> SampleScores | None:
    """Gives each sample's own value of the metric `key`, or of the leading one.

    If it has none, the task's measure stands in. Where each sample costs a call, only those that
    `among` flags are scored. Raises `InputError` for an unknown `key`.
    """
    return _by_first(rescorer, measures_for(rescorer, key), positions, among)


def measures_for(rescorer: Rescorer, key: str | None) -> list[Planned]:
    """Lists what `score_singly` tries, in order."""
    known = {one.key: one for one in rescorer.numeric_metrics}
    if key is not None and key not in known:
        raise InputError(f"Samples cannot be ranked by {key!r}.{suggest(key, known)}")
    planned = known.get(key or next((k for k in leading_first(rescorer) if k in known), ""))
    measures = _measures(rescorer, planned.context.head if planned else "")
    names = {one.metric.name for one in measures}
    if planned and (planned.metric.per_sample or not names or planned.metric.name in names):
        measures.insert(0, planned)
    return measures


def score_by_task(rescorer: Rescorer, positions: Array, head: str) -> SampleScores | None:
    """Gives each sample's value of the measure of the head's task."""
    return _by_first(rescorer, _measures(rescorer, head), positions, None)


def _measures(rescorer: Rescorer, head: str) -> list[Planned]:
    tasks = rescorer.layout.tasks
    head = head if head in tasks else next(iter(tasks), "")
    return [one for n in profile_of(tasks.get(head)).by_sample if (one := rescorer.extra(head, n))]


def _usable(rescorer: Rescorer, planned: Planned) -> Samples | None:
    found = rescorer.samples(planned)
    return found if isinstance(found, Samples) and not found.mistake(planned.metric.name) else None


def _by_first(
    rescorer: Rescorer, metrics: Sequence[Planned], positions: Array, among: Array | None
) -> SampleScores | None:
    for one in metrics:
        scores = own_scores(rescorer, one, positions) or _one_by_one(
            rescorer, one, positions, among
        )
        if scores and not np.isnan(scores.values).all():
            return scores
    return None


def _one_by_one(
    rescorer: Rescorer, planned: Planned, positions: Array, among: Array | None
) -> SampleScores | None:
    """Calls the metric on each sample, or on a seeded choice of them if there are too many."""
    if planned.pooling or (samples := _usable(rescorer, planned)) is None:
        return None
    values = np.full(len(positions), np.nan)
    places = np.arange(len(positions)) if among is None else np.flatnonzero(among)
    firsts, starts, ends = _groups_holding(rescorer, positions[places])
    most = profile_of(planned.context.task).max_singly
    chosen = np.random.default_rng(0).permutation(len(firsts))[:most]
    is_3d = not planned.metric.is_users and planned.metric.name == "nuscenes_map"
    for at in chosen:
        rows = np.arange(starts[at], ends[at])
        value = rescorer.score([planned], rows).metrics.get(planned.key)
        if is_3d and value is not None:
            # mAP counts an absent class as 0, so a frame with few classes would always look bad.
            present = samples["targets"][rows].any(axis=0)
            value = value * len(present) / present.sum() if present.any() else None
        values[places[firsts[at]]] = np.nan if value is None else value
    is_grouped, remarks = bool((ends - starts > 1).any()), [_OWN_CLASSES] * is_3d
    scored = np.sort(places[firsts[chosen]])
    return SampleScores(planned, positions, values, scored, len(firsts), is_grouped, remarks)


def _groups_holding(rescorer: Rescorer, positions: Array) -> tuple[Array, Array, Array]:
    """Finds each id or query with a row in `positions`: its first there, and its rows' range."""
    groups = rescorer.groups(rescorer.everything)
    if groups is None:
        return np.arange(len(positions)), positions, positions + 1
    found, firsts = np.unique(groups.holding(positions), return_index=True)
    return firsts, groups.starts[found], groups.ends[found]


def in_order(
    rescorer: Rescorer, scores: SampleScores, *, highest: bool
) -> tuple[Array, str | None]:
    """Orders the places that have a value, and names what put the worse of equal ones first."""
    places = np.flatnonzero(~np.isnan(scores.values))
    keys = -scores.values[places] if highest else scores.values[places]
    _, value_of, sharing = np.unique(keys, return_inverse=True, return_counts=True)
    badness, ties_by, is_tied = np.zeros(len(places)), None, sharing[value_of] > 1
    if is_tied.any() and not scores.is_grouped:
        rows = scores.positions[places[is_tied]]
        ties_by, badness[is_tied] = _break_ties(rescorer, scores.planned, rows)
    return places[np.lexsort((-badness, keys))], ties_by


def without_value(rescorer: Rescorer, scores: SampleScores) -> tuple[Array, str | None]:
    """Orders the places that were scored and have no value, and names what put the worse first."""
    places = scores.places[np.isnan(scores.values[scores.places])]
    if scores.is_grouped or not len(places):
        return places, None
    rows, samples = scores.positions[places], _usable(rescorer, scores.planned)
    ties_by: str | None
    task = None if scores.planned.metric.is_users else scores.planned.context.task
    # An image with nothing to find has only false boxes, and faint ones hardly matter.
    if samples is not None and scores.planned.metric.tasks and task in ("detection", "detection3d"):
        lists = samples.take(rows)["pred" if task == "detection" else "score"]
        sure = lists.flatten().field("scores") if task == "detection" else lists.flatten()
        ties_by, badness = "most confident box", np.full(len(rows), -np.inf)
        np.maximum.at(badness, np.repeat(np.arange(len(rows)), lengths_of(lists)), to_numpy(sure))
    else:
        ties_by, badness = _break_ties(rescorer, scores.planned, rows)
    return places[np.argsort(-badness, kind="stable")], ties_by


def _break_ties(rescorer: Rescorer, planned: Planned, rows: Array) -> tuple[str | None, Array]:
    """Says how bad each row is, and by what: the task's measure, or else the metric's errors."""
    for other in _measures(rescorer, planned.context.head):
        if other.metric.name == planned.metric.name:
            break
        if (own := own_scores(rescorer, other, rows)) and not own.is_grouped:
            return f"worst {other.key}", -own.values if higher_is_better(other) else own.values
    if planned.metric.errors and (samples := _usable(rescorer, planned)) is not None:
        with np.errstate(all="ignore"):
            return "most errors", planned.metric.errors(samples.take(rows), planned.context)
    return None, np.zeros(len(rows))
