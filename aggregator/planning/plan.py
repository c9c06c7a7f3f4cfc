"""Decides what to compute: each requested metric, for each head that it applies to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from aggregator.metrics.column_totals import numeric_columns, usual_totals
from aggregator.metrics.definition import Context, Metric, Undefined
from aggregator.metrics.registry import usual_metrics
from aggregator.planning.requests import Request, parse_built_in, suggest
from writer.format.choices import varying_columns
from writer.format.column_types import ColumnType
from writer.format.columns import head_of, join_name, split_name
from writer.format.recipes import Recipe
from writer.format.records import Layout, crc32


@dataclass(frozen=True)
class Setup:
    """What a config file adds. `class_names` is by head, and those under None serve any head."""

    options: Mapping[str, Any] = field(default_factory=dict)
    class_names: Mapping[str | None, Mapping[int, str]] = field(default_factory=dict)
    ground_truth: Path | None = None

    def context(self, task: str | None, head: str, columns: Mapping[str, ColumnType]) -> Context:
        names = self.class_names.get(head) or self.class_names.get(None) or {}
        return Context(task, head, columns, None, self.options, names, self.ground_truth)


@dataclass(frozen=True)
class Planned:
    """One metric for one head. `key` names its value, and `columns` are the ones to read."""

    key: str
    metric: Metric
    context: Context
    columns: Sequence[str]

    @cached_property
    def statistics_key(self) -> Hashable:
        reduce_only = {key for key, option in self.metric.options.items() if option.reduce_only}
        options = {k: v for k, v in self.context.options.items() if k not in reduce_only}
        return self.metric.statistics, self.context.head, repr(sorted(options.items()))

    def recipe(self) -> Recipe:
        """Describes how the value is made."""
        names, file = self.context.class_names, self.context.ground_truth
        libraries = ("gatherless", "numpy", *self.metric.libraries)
        return Recipe(
            task=self.context.task,
            options={key: _as_json(value) for key, value in self.context.options.items()},
            at_default=[
                key
                for key, option in self.metric.options.items()
                if self.context.options.get(key) == option.default
            ],
            class_names=crc32(repr(names).encode()) if names else None,
            ground_truth=_checksum(file, file.stat().st_mtime_ns)
            if file and file.is_file()
            else None,
            code=self.metric.code,
            versions={name: _version(name) for name in libraries},
        )


@dataclass(frozen=True)
class Plan:
    """The metrics to compute, and the reasons for those that were asked for and cannot be."""

    metrics: Sequence[Planned] = ()
    inapplicable: Mapping[str, Undefined] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        return [*(planned.key for planned in self.metrics), *self.inapplicable]

    def recipes(self) -> dict[str, Recipe | None]:
        recipes = {planned.key: planned.recipe() for planned in self.metrics}
        return {**recipes, **dict.fromkeys(self.inapplicable)}

    def without(self, published: Mapping[str, Recipe | None], *, whatever_options: bool) -> Plan:
        """Leaves out what has been computed before in the same way, by whichever version."""

        def is_done(planned: Planned) -> bool:
            if (before := published.get(planned.key)) is None:
                return False
            if whatever_options:
                return before.code == planned.metric.code
            return before.same_method_as(planned.recipe())

        return Plan(
            [planned for planned in self.metrics if not is_done(planned)],
            {key: why for key, why in self.inapplicable.items() if key not in published},
        )


def plan_metrics(
    requests: Sequence[Request],
    layout: Layout,
    setup: Setup,
    refused: Mapping[str, str],
    earlier: Sequence[Request] = (),
) -> Plan:
    """Plans the requests, or with none each task's usual metrics.

    `refused` names are reported as null. `earlier` requests are not planned, but what they say of
    the data still holds.
    """
    heads = dict.fromkeys(["", *layout.tasks, *map(head_of, layout.columns)])
    contexts = {head: _context(layout, head, setup, [*earlier, *requests]) for head in heads}
    if not requests and not refused:
        requests = [
            dataclasses.replace(request, head=head)
            for head, context in contexts.items()
            for name in usual_metrics(context)
            for request in parse_built_in(name)
        ] + [request for name in usual_totals(layout) for request in parse_built_in(name)]
    planned: dict[str, Planned] = {}
    inapplicable = {name: Undefined(why) for name, why in refused.items()}
    for request in requests:
        try:
            found = _plan_total(request, layout) if request.column else _plan(request, contexts)
            planned.update({one.key: one for one in _named(request, list(found))})
        except Undefined as why:
            inapplicable[request.name or join_name(request.head or "", request.label)] = why
    return Plan(list(planned.values()), inapplicable)


def _named(request: Request, found: Sequence[Planned]) -> Sequence[Planned]:
    """Gives the request's name to its metric, under each head if it applies to several."""
    if request.name is None:
        return found
    heads = [one.context.head if len(found) > 1 else "" for one in found]
    return [
        dataclasses.replace(one, key=join_name(head, request.name))
        for one, head in zip(found, heads, strict=True)
    ]


def _plan(request: Request, contexts: Mapping[str, Context]) -> list[Planned]:
    found = [
        _bind(request, metric, context)
        for metric in request.candidates
        for context in contexts.values()
        if _applies(metric, context, request.head)
    ]
    if usable := [one for one in found if _has_its_columns(one)]:
        _require_libraries(usable[0].metric)
        return usable
    if found:
        raise Undefined(f"It needs a column {' or '.join(found[0].metric.needs_one_of)}.")
    if request.head and request.head not in contexts:
        raise Undefined(f"There is no head {request.head!r}.{suggest(request.head, contexts)}")
    tasks = dict.fromkeys(task for metric in request.candidates for task in metric.tasks)
    logged = " and ".join(sorted({one.task for one in contexts.values() if one.task})) or "no task"
    raise Undefined(f"It is a metric for {', '.join(tasks)}, but the columns declare {logged}.")


def _applies(metric: Metric, context: Context, named_head: str | None) -> bool:
    if named_head not in (None, context.head):
        return False
    if metric.tasks:
        return context.task in metric.tasks
    return bool(metric.needs_one_of) or context.head == (named_head or "")


def _has_its_columns(planned: Planned) -> bool:
    needed = planned.metric.needs_one_of
    return not needed or any(name in planned.context.columns for name in needed)


def _require_libraries(metric: Metric) -> None:
    if absent := [library for library in metric.libraries if _version(library) is None]:
        install = f"'gatherless[{metric.extra}]'" if metric.extra else " ".join(absent)
        raise Undefined(
            f"It needs {' and '.join(absent)}. Run `pip install {install}`, then aggregate again."
        )


def _bind(request: Request, metric: Metric, context: Context) -> Planned:
    chosen = {**context.options, **request.options}
    options = {key: chosen.get(key, option.default) for key, option in metric.options.items()}
    reads = [name for name in context.columns if metric.reads is None or name in metric.reads]
    return Planned(
        join_name(context.head, request.label),
        metric,
        dataclasses.replace(context, options=options),
        [join_name(context.head, name) for name in reads],
    )


def _plan_total(request: Request, layout: Layout) -> Iterator[Planned]:
    (metric,), column = request.candidates, str(request.column)
    if column in layout.batch_values:
        if (kind := layout.batch_values[column]) != metric.name:
            raise Undefined(f"It was logged as a {kind.title()}, so ask for {kind}:{column}.")
        return  # those are always reported
    numeric = numeric_columns(layout)
    if column not in numeric:
        raise Undefined(f"There is no numeric column {column!r}.{suggest(column, numeric)}")
    head, name = split_name(column)
    # Only a task's head has weights of its own: `loss/weight` may be just another loss.
    head, name = (head, name) if head in layout.tasks else ("", column)
    context = Context(None, head, {}, options={"column": name})
    yield Planned(request.label, metric, context, [numeric[column]])


def _context(layout: Layout, head: str, setup: Setup, requests: Sequence[Request]) -> Context:
    prefix = join_name(head, "")
    columns = {n.removeprefix(prefix): t for n, t in layout.columns.items() if n.startswith(prefix)}
    scores = f"{prefix}logits" if f"{prefix}logits" in layout.classes else f"{prefix}probs"
    context = setup.context(layout.tasks.get(head), head, columns)
    said_of_data = {
        key: value
        for request in requests
        for metric in request.candidates
        if _applies(metric, context, request.head)
        for key, value in request.options.items()
        if value is not None and key in metric.options and metric.options[key].describes_data
    }
    return dataclasses.replace(
        context,
        classes=layout.classes.get(scores),
        choices_vary=scores in varying_columns(layout.classes),
        options={**said_of_data, **setup.options},
    )


def _as_json(option: Any) -> Any:
    is_finite = isinstance(option, float) and math.isfinite(option)
    return option if is_finite or option is None or isinstance(option, str | int) else str(option)


@lru_cache(maxsize=16)
def _checksum(file: Path, changed_at: int) -> str:
    return crc32(file.read_bytes())


@cache
def _version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
