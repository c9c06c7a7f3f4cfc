"""Pairs two evaluations by index: which is better, and do the data or the predictions differ?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from aggregator.analysis.better import Better, Contest
from aggregator.analysis.estimate import FEWEST_BATCHES, FairPart, can_be_estimated
from aggregator.analysis.intervals import Bootstrap, Subset, subtract
from aggregator.analysis.resampling import Values
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import Slice
from aggregator.analysis.worst import extras_for, score_classes, score_singly
from aggregator.metrics.groups import Keys
from aggregator.pipeline.dedup import order_codes
from aggregator.planning.plan import Planned
from aggregator.results.methods import method_of
from aggregator.settings import Execution, Settings
from writer.errors import EvaluationFailed, InputError
from writer.format.arrays import Array
from writer.format.columns import IGNORED_LABEL, Role, describes_data, head_of, roles_along
from writer.format.equality import IsPadding, differing
from writer.format.messages import some_of
from writer.format.recipes import owner_of
from writer.format.result import Result

_SHOWN = 10
_MOST_IDS = 1000
_OUTPUTS_CHANGED = (
    "So the model's outputs changed. Look for different weights, eval mode, precision or "
    "preprocessing, and for anything that depends on the batch."
)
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


class Side(NamedTuple):
    """One of the two evaluations, and where its rows of `changed_samples` are."""

    rescorer: Rescorer
    changed: Array


class Compared(NamedTuple):
    """A comparison, and what a page needs to show its samples."""

    comparison: Comparison
    sides: tuple[Side, Side]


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
    in_a, in_b = _pair_up(first, second)
    only_a, only_b = len(first.kept) - len(in_a), len(second.kept) - len(in_b)
    if early:
        is_early = np.isin(in_b, early.share.rows)
        findings = [f"B is unfinished, so this is an estimate. {early.describe()}"]
        findings += _describe_samples(second, in_b, "B", "A")
        in_a, in_b, only_a = in_a[is_early], in_b[is_early], 0
    else:
        findings = _describe_samples(first, in_a, "A", "B")
        findings += _describe_samples(second, in_b, "B", "A")
    disputed = _disputed_columns(first, second)
    shared = [n for n in first.layout.columns if n in second.layout.columns and n not in disputed]
    by_column = _differences(first, second, shared, in_a, in_b, 0)
    lone_columns = sorted(first.layout.columns.keys() ^ second.layout.columns.keys())
    verdicts = {
        n for side in (first, second) for one in side.evaluation.scored for n in one.columns
    }
    kinds = _by_kind(first, by_column, verdicts)
    targets, predictions, spare = (_any_of(group, len(in_a)) for group in kinds.values())
    any_column = targets | predictions | spare
    lone_logged = [name for name in lone_columns if name not in verdicts]
    same_data = not (only_a or only_b or targets.any() or any(map(describes_data, lone_logged)))

    again = [side.score(side.numeric_metrics).metrics for side in (first, second)]
    unlike = _unlike_published(a, b, again) | _unlike_metrics(first, second, disputed)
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
        loose = {} if gaps else _differences(first, second, shared, in_a, in_b, tolerance)
        passed = max(gaps, default=0) <= tolerance and not _any_of(loose, len(in_a)).any()

    findings = findings or [f"Both cover the same {a.samples:,} samples."]
    findings += _describe_columns(first, in_a, kinds)
    if lone_columns:
        findings.append(f"Only one of them has the columns {some_of(lone_columns)}.")
    changed = {name for name, differs in kinds["predictions"].items() if differs.any()}
    if same_data and changed:
        findings.append(
            _OUTPUTS_CHANGED if changed - verdicts or lone_logged else _VERDICTS_CHANGED
        )
    findings += [*dict.fromkeys([*disputed.values(), *unlike.values()]), *remarks]
    for label, result in (("A", a), ("B", b)):
        findings += [f"In {label}: {text}" for text in result.health.get("findings", [])]

    counts = len(in_a), only_a, only_b, int(targets.sum()), int(predictions.sum())
    comparison = Comparison(
        verdict, passed and not early, a.path, b.path, *counts, findings, metrics
    )
    comparison.not_compared, comparison.name = not_compared, a.name
    comparison.different_spare = int(spare.sum())
    valued = {key for key, row in metrics.items() if (row["a"], row["b"]) != (None, None)}
    contest = Contest.of(subsets[0], subsets[1], valued, settings)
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
    most = np.flatnonzero(predictions)
    if len(most):
        chosen, comparison.changed_samples = _changed_samples(
            first, second, in_a[most], in_b[most], is_measured=not disputed
        )
        most = most[chosen]
    if verdict != "identical" and not (disputed or early):
        comparison.changed_classes = _changed_classes(first, second)
    return Compared(comparison, (Side(first, in_a[most]), Side(second, in_b[most])))


def _drawn_in_batches(subsets: Sequence[Subset], early: FairPart) -> list[Subset]:
    """Gives each side's rows the batches in which B did them."""
    units, found = early.share.units.take(subsets[1].positions), []
    for side in subsets:
        codes = np.zeros(len(side.rescorer.kept), np.int64)
        codes[side.positions] = units.codes
        metrics = [*filter(can_be_estimated, side.metrics)]
        found.append(side._replace(metrics=metrics, batches=Keys(codes, units.count)))
    return found


def _add_answer(comparison: Comparison, contest: Contest, bootstrap: Bootstrap | None) -> None:
    row = comparison.metrics[contest.key]
    if bootstrap and row["interval"]:
        comparison.p_value = bootstrap.p_value(contest.a, contest.b, contest.key)
    comparison.leading, comparison.better = contest.key, contest.better(row["interval"])
    comparison.answer = contest.answer(row, comparison.p_value)
    if row["difference"] is not None and (changed := contest.fixed_and_broken()):
        comparison.fixed, comparison.broken = map(len, changed)
        comparison.fixed_ids, comparison.broken_ids = (
            contest.a.rescorer.ids(positions[:_MOST_IDS]) for positions in changed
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


def _any_of(by_column: dict[str, Array], rows: int) -> Array:
    return np.asarray(np.any([np.zeros(rows, bool), *by_column.values()], axis=0))


def _gap(a: float | None, b: float | None) -> float:
    return np.inf if a is None or b is None else abs(b - a)


def _pair_up(first: Rescorer, second: Rescorer) -> tuple[Array, Array]:
    """The positions of the shared rows in each."""
    keys = [
        pa.StructArray.from_arrays([*one.keys.values()], [*one.keys]) for one in (first, second)
    ]
    alike = first.layout.index == second.layout.index and first.keys.keys() == second.keys.keys()
    if not (alike and len(keys[0]) and len(keys[1])):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    codes = order_codes(pa.concat_arrays([keys[0], keys[1].cast(keys[0].type)]))
    _, in_a, in_b = np.intersect1d(codes[: len(keys[0])], codes[len(keys[0]) :], True, True)
    return in_a, in_b


def _differences(
    first: Rescorer,
    second: Rescorer,
    names: Sequence[str],
    in_a: Array,
    in_b: Array,
    tolerance: float,
) -> dict[str, Array]:
    rows = min(first.rows_per_chunk, second.rows_per_chunk)
    found: dict[str, list[Array]] = {name: [] for name in names}
    for left, right in zip(
        first.read(names, in_a, rows), second.read(names, in_b, rows), strict=True
    ):
        for name in names:
            found[name].append(
                differing(left[name], right[name], tolerance, _padding_rule(first, name))
            )
    return {name: np.concatenate([np.zeros(0, bool), *parts]) for name, parts in found.items()}


def _padding_rule(rescorer: Rescorer, name: str) -> IsPadding:
    """Returns the test for padding, which is only what no metric counts."""
    if rescorer.layout.tasks.get(head_of(name)) == "tokens" and not describes_data(name):
        return lambda excess: True  # the targets say which positions count
    return lambda excess: bool((excess == IGNORED_LABEL).all())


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
        rows = _any_of(group, len(shared))
        if count := int(rows.sum()):
            ids = some_of(rescorer.ids(shared[rows][:8]), count)
            columns = some_of([name for name, differs in group.items() if differs.any()])
            yield f"The {what} differ on {count:,} shared rows, in {columns}: ids {ids}."
        elif group and len(shared):
            yield f"The {what} are the same on the shared rows."


def _disputed_columns(first: Rescorer, second: Rescorer) -> dict[str, str]:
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


def _unlike_published(a: Result, b: Result, again: Sequence[Values]) -> dict[str, str]:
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


def _unlike_metrics(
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


def _changed_samples(
    first: Rescorer, second: Rescorer, in_a: Array, in_b: Array, *, is_measured: bool
) -> tuple[Array, list[dict[str, Any]]]:
    """Chooses among the pairs of rows those that changed most, and describes each."""
    a, b = score_singly(first, in_a), score_singly(second, in_b)
    if a is None or b is None or not is_measured or a.measure != b.measure:
        ids = first.ids(in_a[:_SHOWN])
        firsts = [at for at, one in enumerate(ids) if one not in ids[:at]]
        rows = [{"id": ids[at], "measure": None, "a": None, "b": None} for at in firsts]
        return np.array(firsts), rows
    with np.errstate(invalid="ignore"):
        changes = np.abs(b.values - a.values)
    # A value on one side only, as when an empty image gets false boxes, ties with the largest.
    is_finite = np.isfinite(a.values), np.isfinite(b.values)
    changes[is_finite[0] != is_finite[1]] = changes[np.logical_and(*is_finite)].max(initial=0) or 1
    changes[[*a.passed_over, *b.passed_over]] = np.nan
    known = np.flatnonzero(np.isfinite(changes) & (changes > 0))
    most = known[np.argsort(-changes[known], kind="stable")[:_SHOWN]]

    def finite(value: float) -> float | None:
        return float(value) if np.isfinite(value) else None

    return most, [
        {"id": one, "measure": a.measure, "a": finite(a.values[at]), "b": finite(b.values[at])}
        for one, at in zip(first.ids(in_a[most]), most, strict=True)
    ]


def _changed_classes(first: Rescorer, second: Rescorer) -> list[dict[str, Any]]:
    changes: list[dict[str, Any]] = []
    for head in first.layout.tasks.keys() & second.layout.tasks.keys():
        (measure, a), (_, b) = score_classes(first, head), score_classes(second, head)
        changed = [name for name in a if name in b and a[name] != b[name]]
        changes += [{"class": n, "measure": measure, "a": a[n], "b": b[n]} for n in changed]
    return sorted(changes, key=lambda one: (-abs(one["b"] - one["a"]), one["measure"]))[:_SHOWN]
