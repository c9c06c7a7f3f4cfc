"""Pairs two evaluations by index: which is better, and do the data or the predictions differ?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from aggregator.analysis.better import Better, Contest, fixed_and_broken
from aggregator.analysis.changes import changed_classes, changed_samples
from aggregator.analysis.estimate import FEWEST_BATCHES, FairPart
from aggregator.analysis.intervals import Bootstrap, Subset, subtract
from aggregator.analysis.pairing import any_of, differences, pair_up
from aggregator.analysis.resampling import Values
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import Slice
from aggregator.analysis.unlike import disputed_columns, unlike_metrics, unlike_published
from aggregator.analysis.worst import extras_for, leading_first
from aggregator.metrics.groups import Keys
from aggregator.settings import Execution, Settings
from writer.errors import EvaluationFailed, InputError
from writer.format.arrays import Array
from writer.format.columns import Role, describes_data, roles_along
from writer.format.messages import some_of
from writer.format.recipes import owner_of
from writer.format.result import Result

_MOST_IDS = 1000
_VERDICTS_CHANGED = (
    "The logged values are the same, so one version of a scorer gave different verdicts on equal "
    "rows. It samples, some of its calls failed, or something that it depends on has changed."
)

Outcome = Literal["identical", "different data", "same data, different predictions"]


@dataclass
class Comparison:
    """How two evaluations differ. docs/analysis.md describes each field."""

    verdict: Outcome
    passed: bool
    a: str
    b: str
    shared: int
    only_in_a: int
    only_in_b: int
    different_targets: int
    different_predictions: int
    findings: list[str]
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    changed_samples: list[dict[str, Any]] = field(default_factory=list)
    changed_classes: list[dict[str, Any]] = field(default_factory=list)
    not_compared: dict[str, str] = field(default_factory=dict)
    different_spare: int = 0
    name: str = ""
    answer: str = "Neither is called better, since they have no metric in common."
    leading: str | None = None
    better: Better = None
    p_value: float | None = None
    fixed: int | None = None
    broken: int | None = None
    fixed_ids: list[object] = field(default_factory=list)
    broken_ids: list[object] = field(default_factory=list)
    slices: dict[str, list[Slice]] = field(default_factory=dict)
    not_sliced: dict[str, str] = field(default_factory=dict)
    is_estimate: bool = False


class Side(NamedTuple):
    """One of the two evaluations, and where its rows of `changed_samples` are."""

    rescorer: Rescorer
    changed: Array


class Compared(NamedTuple):
    """A comparison, and what a page needs to show its samples. `paired` has the shared rows."""

    comparison: Comparison
    sides: tuple[Side, Side]
    paired: tuple[Subset, Subset]


def compare(
    a: Result,
    b: Result,
    settings: Settings,
    execution: Execution,
    bootstrap: Bootstrap,
    tolerance: float,
    by: Sequence[str] = (),
    early: FairPart | None = None,
) -> Compared:
    """With `early`, B is unfinished, and both are scored on the fair share of its samples."""
    if early and early.share.unit_count < FEWEST_BATCHES:
        raise EvaluationFailed(f"It is too soon to compare {b.path}. {early.describe()}")
    # Each is scored by every metric that either has.
    first, second = (
        Rescorer(one, settings, execution, extras_for(one.tasks), other, unfinished)
        for one, other, unfinished in (
            (a, b, None),
            (b, a, early.rescorer.evaluation if early else None),
        )
    )
    for one in (first, second):
        bootstrap.column_in(one)
    in_a, in_b = pair_up(first, second)
    only_a, only_b = len(first.kept) - len(in_a), len(second.kept) - len(in_b)
    if early:
        is_early = np.isin(in_b, early.share.rows)
        findings = [f"B is unfinished, so this is an estimate. {early.describe()}"]
        findings += _describe_samples(second, in_b, "B", "A")
        in_a, in_b, only_a = in_a[is_early], in_b[is_early], 0
    else:
        findings = _describe_samples(first, in_a, "A", "B")
        findings += _describe_samples(second, in_b, "B", "A")
    disputed = disputed_columns(first, second)
    shared = [n for n in first.layout.columns if n in second.layout.columns and n not in disputed]
    by_column = differences(first, second, shared, in_a, in_b, 0)
    lone_columns = sorted(first.layout.columns.keys() ^ second.layout.columns.keys())
    verdicts = {
        n for side in (first, second) for one in side.evaluation.scored for n in one.columns
    }
    kinds = _by_kind(first, by_column, verdicts)
    targets, predictions, spare = (any_of(group, len(in_a)) for group in kinds.values())
    any_column = targets | predictions | spare
    lone_logged = [name for name in lone_columns if name not in verdicts]
    same_data = not (only_a or only_b or targets.any() or any(map(describes_data, lone_logged)))

    again = [side.score(side.numeric_metrics).metrics for side in (first, second)]
    unlike = unlike_published(a, b, again) | unlike_metrics(first, second, disputed)
    resampling = bootstrap if any_column.any() else None
    may_differ = any_column | bool(lone_columns)
    subsets = [
        Subset(side, [one for one in side.numeric_metrics if one.key not in unlike], positions)
        for side, positions in ((first, in_a), (second, in_b))
    ]
    if early:
        subsets = _drawn_in_batches(subsets, early)
        again = [dict(side.score()) for side in subsets]
    metrics, remarks = _metric_differences(subsets, again, may_differ, resampling)
    if early:  # the others are of all that each side has
        metrics = {key: row for key, row in metrics.items() if all(key in one for one in again)}
    names = {*a.recipes, *(planned.key for planned in first.metrics)}
    not_compared = {k: unlike[owner] for k in metrics if (owner := owner_of(k, names)) in unlike}
    # Two nulls say nothing of how close the runs are.
    gaps = [
        _gap(m["a"], m["b"])
        for key, m in metrics.items()
        if (m["a"], m["b"]) != (None, None) and key not in not_compared
    ]
    verdict: Outcome = "different data"
    if same_data:
        # A Mean or Sum has no column to compare, and its rounding depends on the batches.
        differs = any_column.any() or lone_logged or max(gaps, default=0) > 1e-6
        verdict = "same data, different predictions" if differs else "identical"
    passed = verdict == "identical"
    # Nothing shows that a metric with no difference is within the tolerance.
    if same_data and not passed and tolerance and not not_compared:
        loose = {} if gaps else differences(first, second, shared, in_a, in_b, tolerance)
        passed = max(gaps, default=0) <= tolerance and not any_of(loose, len(in_a)).any()

    findings = findings or [f"Both cover the same {a.samples:,} samples."]
    findings += _describe_columns(first, in_a, kinds)
    if lone_columns:
        findings.append(f"Only one of them has the columns {some_of(lone_columns)}.")
    changed = {name for name, differs in kinds["predictions"].items() if differs.any()}
    if same_data and changed:
        findings += (
            _why_outputs_changed(a, b) if changed - verdicts or lone_logged else [_VERDICTS_CHANGED]
        )
    findings += [*dict.fromkeys([*disputed.values(), *unlike.values()]), *remarks]
    for label, result in (("A", a), ("B", b)):
        findings += [f"In {label}: {text}" for text in result.health.get("findings", [])]

    counts = len(in_a), only_a, only_b, int(targets.sum()), int(predictions.sum())
    comparison = Comparison(
        verdict, passed and not early, a.path, b.path, *counts, findings, metrics
    )
    comparison.not_compared, comparison.name = not_compared, a.name
    comparison.different_spare, comparison.is_estimate = int(spare.sum()), bool(early)
    valued = {key for key, row in metrics.items() if (row["a"], row["b"]) != (None, None)}
    contest = Contest.of(subsets[0], subsets[1], valued)
    if targets.any():
        comparison.answer = "Neither is called better, since their targets differ."
    elif contest:
        _add_answer(comparison, contest, resampling)
    for column in by:
        if not contest or targets.any() or metrics[contest.key]["difference"] is None:
            comparison.not_sliced[column] = f"Cannot slice by {column!r}. {comparison.answer}"
            continue
        try:
            comparison.slices[column] = contest.slices(column, bootstrap, may_differ)
        except InputError as error:
            comparison.not_sliced[column] = str(error)
    most = np.zeros(0, np.int64)
    if (predictions | spare).any():
        # Only what is computed alike on both sides can be subtracted.
        alike = {one.key for one in subsets[0].metrics} & {one.key for one in subsets[1].metrics}
        key = next((k for k in leading_first(first, second) if k in alike & valued), None)
        most, comparison.changed_samples = changed_samples(
            subsets[0], subsets[1], None if disputed else key, predictions
        )
    if verdict != "identical" and not (disputed or early):
        comparison.changed_classes = changed_classes(first, second)
    sides = Side(first, in_a[most]), Side(second, in_b[most])
    return Compared(comparison, sides, (subsets[0], subsets[1]))


def _why_outputs_changed(a: Result, b: Result) -> list[str]:
    """Gives advice only where both could be one model. Two checkpoints are meant to differ."""
    is_known = a.weights and b.weights
    if a.weights != b.weights if is_known else a.step != b.step:
        return ["They evaluated different weights."] if is_known else []
    # Equal fingerprints do not clear the weights, since they leave sharded parameters out.
    return [
        "If both should be the same model, look for different weights, eval mode, precision or "
        "preprocessing, and for anything that depends on the batch."
    ]


def _drawn_in_batches(subsets: Sequence[Subset], early: FairPart) -> list[Subset]:
    """Gives each side's rows the batches in which B did them."""
    units, found = early.share.units.take(subsets[1].positions), []
    refused = {one.key for one in subsets[1].metrics if early.why_not(one)}
    for side in subsets:
        codes = np.zeros(len(side.rescorer.kept), np.int64)
        codes[side.positions] = units.codes
        metrics = [one for one in side.metrics if one.key not in refused]
        found.append(side._replace(metrics=metrics, batches=Keys(codes, units.count)))
    return found


def _add_answer(comparison: Comparison, contest: Contest, bootstrap: Bootstrap | None) -> None:
    row = comparison.metrics[contest.key]
    if bootstrap and row["interval"]:
        comparison.p_value = bootstrap.p_value(contest.a, contest.b, contest.key)
    comparison.leading, comparison.better = contest.key, contest.better(row["interval"])
    comparison.answer = contest.answer(row, comparison.p_value)
    if row["difference"] is not None and (changed := fixed_and_broken(contest)):
        comparison.fixed, comparison.broken = map(len, changed)
        comparison.fixed_ids, comparison.broken_ids = (
            contest.a.rescorer.ids(contest.a.positions[places[:_MOST_IDS]]) for places in changed
        )


def _by_kind(
    rescorer: Rescorer, by_column: dict[str, Array], verdicts: set[str]
) -> dict[str, dict[str, Array]]:
    """Sorts the columns. Where the model has no other output, the spare ones are all it gave."""
    targets = {name: one for name, one in by_column.items() if describes_data(name)}
    rest = {name: one for name, one in by_column.items() if name not in targets}
    of_tasks = [one for one in rescorer.metrics if one.metric.tasks and not one.metric.is_users]
    read = {name for one in of_tasks for name in one.columns}
    outputs = {name for name in rest if name in read or roles_along(name) != {Role.SPARE}}
    outputs = outputs | verdicts if outputs else {*rest}
    return {
        "targets": targets,
        "predictions": {name: one for name, one in rest.items() if name in outputs},
        "spare columns": {name: one for name, one in rest.items() if name not in outputs},
    }


def _gap(a: float | None, b: float | None) -> float:
    return np.inf if a is None or b is None else abs(b - a)


def _describe_samples(rescorer: Rescorer, shared: Array, label: str, other: str) -> list[str]:
    alone = np.setdiff1d(rescorer.everything, shared)
    if not len(alone):
        return []
    return [
        f"{len(alone):,} of {label}'s {len(rescorer.kept):,} samples are not in {other}: ids "
        f"{some_of(rescorer.ids(alone[:8]), len(alone))}. If they should be, {other} dropped them: "
        "look for drop_last, a limit on batches, or ranks that did not log."
    ]


def _describe_columns(
    rescorer: Rescorer, shared: Array, kinds: dict[str, dict[str, Array]]
) -> Iterator[str]:
    for what, group in kinds.items():
        rows = any_of(group, len(shared))
        if count := int(rows.sum()):
            ids = some_of(rescorer.ids(shared[rows][:8]), count)
            columns = some_of([name for name, differs in group.items() if differs.any()])
            yield f"The {what} differ on {count:,} shared rows, in {columns}: ids {ids}."
        elif group and len(shared):
            yield f"The {what} are the same on the shared rows."


def _metric_differences(
    subsets: Sequence[Subset],
    again: Sequence[Values],
    may_differ: Array,
    bootstrap: Bootstrap | None,
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Gives each side's value on its own samples, and scores their difference on the shared ones.

    The sentences say which intervals are absent, or were extended to 0.
    """
    a, b = subsets
    own = _own_metrics(a.rescorer.result, again[0]), _own_metrics(b.rescorer.result, again[1])
    paired, remarks = subtract(a.score(), b.score()) if len(a.positions) else {}, list[str]()
    intervals = {key: [0.0, 0.0] if value == 0 else None for key, value in paired.items()}
    if bootstrap:
        intervals, remarks = bootstrap.of_differences(a, b, may_differ)
    rows = {
        key: {
            "a": value,
            "b": own[1][key],
            "difference": paired.get(key),
            "interval": intervals.get(key),
        }
        for key, value in own[0].items()
        if key in own[1]
    }
    return dict(sorted(rows.items(), key=lambda item: _order_of(item[1]))), remarks


def _order_of(row: dict[str, Any]) -> int:
    """Orders the metrics: clear changes, other changes, no change, and no value on either side."""
    if row["a"] == row["b"] and not row["difference"]:
        return 3 if row["a"] is None else 2
    return 0 if row["interval"] and not row["interval"][0] <= 0 <= row["interval"][1] else 1


def _own_metrics(result: Result, again: Values) -> dict[str, float | None]:
    """Keeps the published value of what cannot be computed again here."""
    published = result.metrics
    return {**published, **{k: published.get(k) if v is None else v for k, v in again.items()}}
