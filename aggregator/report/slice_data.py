"""The slices that a page shows: those of `--by`, or else some that the columns suggest."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import (
    RowGroups,
    Slice,
    add_intervals,
    group_rows,
    score_slices,
    sliceable,
)
from aggregator.metrics.classification.ranking import positive_scores
from aggregator.metrics.definition import Undefined
from aggregator.planning.plan import Planned
from aggregator.report.selection import slice_texts
from writer.errors import InputError
from writer.format.column_types import FLOATS, is_leaf
from writer.format.columns import Role, roles_along

_SUGGESTED_SLICINGS, _SUGGESTED_METRICS, _COLUMNS_TRIED = 3, 4, 12
_MOST_METRICS = 12  # past the first few, only the quick ones
_ROLES_TO_SLICE_BY = {Role.SPARE, Role.RANKING}
# Past a few values, a column needs several rows for each, or it is more likely an id.
_FEW_VALUES, _MOST_VALUES, _ROWS_PER_VALUE = 12, 50, 5

# Without --ci, intervals get a fixed amount of work. It is counted in bytes of statistics and not
# in seconds, so that one evaluation always gives one page.
_QUICK = Bootstrap(resamples=200)
_WORK_PER_RESAMPLE = 3_600_000
_WORK_PER_SLICE, _WORK_PER_VALUE = 60_000, 1000
_FEWEST_TO_RESAMPLE = 10
MATCHED_TASKS = ("detection", "detection3d")


def slicings_of(
    rescorer: Rescorer,
    breakdown: Breakdown,
    asked_for: Mapping[str, list[Slice]],
    shown: Container[str],
) -> tuple[list[dict[str, Any]], list[str]]:
    """Gives each column's slices for the metrics in `shown`, and the columns with no room.

    `asked_for` are the slices of `--by`.
    """
    metrics, slices, unsliced = rescorer.numeric_metrics, dict(asked_for), list[str]()
    if breakdown.by:
        groups = {} if breakdown.bootstrap else {by: group_rows(rescorer, by) for by in slices}
    else:
        first, later = metrics[:_SUGGESTED_METRICS], metrics[_SUGGESTED_METRICS:_MOST_METRICS]
        metrics = [*first, *filter(is_arithmetic, later)]
        groups, unsliced = suggest_groups(rescorer) if metrics else ({}, [])
        slices = {by: score_slices(rescorer, metrics, found) for by, found in groups.items()}
    bootstrap = breakdown.bootstrap or _QUICK
    for by, affordable in _affordable(rescorer, metrics, groups).items():
        for one, (_, positions) in zip(slices[by], groups[by], strict=True):
            with suppress(InputError):  # the result's notes say what is wrong with --resample-by
                if one["samples"] >= _FEWEST_TO_RESAMPLE:
                    add_intervals(one, bootstrap, Subset(rescorer, affordable, positions))
    return [
        {
            "column": by,
            "resamples": bootstrap.resamples,
            "fewest_resampled": _FEWEST_TO_RESAMPLE if by in groups else 0,
            "totals": [one.key for one in metrics if _grows_with_size(one)],
            "slices": _for_page(found, shown, rescorer.result.notes.values()),
        }
        for by, found in slices.items()
        if found
    ], unsliced


def suggest_groups(rescorer: Rescorer) -> tuple[dict[str, RowGroups], list[str]]:
    """Groups the rows by spare columns that have few values, such as a language or a site.

    It also names the columns that it had no room for, or did not try.
    """
    layout, found = rescorer.layout, {}
    limit = min(_MOST_VALUES, max(_FEW_VALUES, len(rescorer.kept) // _ROWS_PER_VALUE))
    paths = [
        path
        for path in sliceable(layout)
        if roles_along(path) <= _ROLES_TO_SLICE_BY
        and not is_leaf(layout.columns.get(path, ""), FLOATS)
    ]
    for path in paths[:_COLUMNS_TRIED]:
        with suppress(InputError):
            if len(groups := group_rows(rescorer, path, limit)) > 1:
                found[path] = groups

    def may_be_a_quantity(path: str) -> bool:
        return len(found[path]) > _FEW_VALUES and isinstance(found[path][0][0], int)

    order = sorted(found, key=may_be_a_quantity)
    chosen = {path: found[path] for path in order[:_SUGGESTED_SLICINGS]}
    return chosen, order[_SUGGESTED_SLICINGS:] + paths[_COLUMNS_TRIED:]


def _affordable(
    rescorer: Rescorer, metrics: Sequence[Planned], groups: Mapping[str, RowGroups]
) -> dict[str, list[Planned]]:
    """Chooses the metrics to resample for each column, in order, until the budget is spent."""
    chosen: dict[str, list[Planned]] = {}
    work = _WORK_PER_RESAMPLE
    for planned in filter(is_arithmetic, metrics):
        if isinstance(samples := rescorer.samples(planned), Undefined):
            continue
        statistics = samples.source.statistics.values()
        lists = sum(isinstance(one, pa.ListArray) for one in statistics)  # slow to take rows of
        values = sum(key.startswith(planned.key) for key in rescorer.result.metrics)
        per_slice = _WORK_PER_SLICE * (1 + lists) + values * _WORK_PER_VALUE
        for by, found in groups.items():
            if (needed := len(found) * per_slice + sum(one.nbytes for one in statistics)) <= work:
                chosen.setdefault(by, []).append(planned)
                work -= needed
    return chosen


def is_arithmetic(planned: Planned) -> bool:
    """Tells whether a resample needs no user's code, no matching of boxes and no shard."""
    context = planned.context
    ranks_many_classes = planned.metric.statistics is positive_scores and (
        context.task == "multilabel" or (context.classes or 2) > 2
    )
    return not (planned.metric.is_users or context.task in MATCHED_TASKS or ranks_many_classes)


def _grows_with_size(planned: Planned) -> bool:
    return not planned.metric.is_users and planned.metric.name == "sum"


def _for_page(slices: Sequence[Slice], shown: Container[str], told: Collection[str]) -> list[Slice]:
    def of_shown(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in by_key.items() if k.removeprefix("intervals:") in shown}

    return [
        {
            **one,
            "text": text,
            **{name: of_shown(one[name]) for name in ("metrics", "intervals")},
            "notes": {k: note for k, note in of_shown(one["notes"]).items() if note not in told},
        }
        for one, text in zip(slices, slice_texts([one["value"] for one in slices]), strict=True)
    ]
