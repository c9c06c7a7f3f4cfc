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
from aggregator.metrics.definition import BadGrouping, Context, Directions, Undefined, as_directions
from aggregator.metrics.metric import Metric
from aggregator.metrics.registry import usual_metrics
from aggregator.metrics.standard_error import standard_error_of
from aggregator.planning.grouping import Pooling, grouping_in_force, key_column, plan_pooling
from aggregator.planning.requests import Request, parse_built_in
from writer.extras import install_command
from writer.format.column_types import ColumnType
from writer.format.columns import DRAW, head_of, join_name, split_name
from writer.format.layouts import varying_columns
from writer.format.messages import suggest
from writer.format.metric_names import without_options
from writer.format.recipes import Recipe
from writer.format.records import Layout, crc32

_Contexts = Mapping[str, Context]  # by head


@dataclass(frozen=True)
class Setup:
    """What a config file adds. `class_names` is by head, and those under None serve any head."""

    options: Mapping[str, Any] = field(default_factory=dict)
    class_names: Mapping[str | None, Mapping[int, str]] = field(default_factory=dict)
    ground_truth: Path | None = None
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)

    def directions_for(self, key: str, column: str | None) -> Directions:
        """Finds the config's directions for a metric and its parts, or for its column."""
        said, bare = self.higher_is_better, without_options(key)[0]
        names = [name for name in (key, bare, column) if name and name in said]
        own = {"": said[names[0]]} if names else {}
        parts = {n.removeprefix(f"{key}/"): v for n, v in said.items() if n.startswith(f"{key}/")}
        return own if column else own | parts

    def context(self, task: str | None, head: str, columns: Mapping[str, ColumnType]) -> Context:
        names = self.class_names.get(head) or self.class_names.get(None) or {}
        return Context(task, head, columns, None, self.options, names, self.ground_truth)


@dataclass(frozen=True)
class Planned:
    """One metric for one head. `key` names its value, and `columns` are the ones to read.

    `grouping` has the options as they were written, and `pooling` and `per` have them resolved.
    """

    key: str
    metric: Metric
    context: Context
    columns: Sequence[str]
    grouping: Mapping[str, str] = field(default_factory=dict)
    pooling: Pooling | None = None
    per: str | None = None
    is_optional: bool = False
    # The metric as it was written, if the user has renamed it to `key`.
    written: str | None = None
    # From a config, a scorer or an earlier result. These override the metric's own.
    directions: Directions = field(default_factory=dict)

    @property
    def ranked_column(self) -> str | None:
        """For a metric such as `mean:loss`, the column that decides whether higher is better."""
        if self.metric.is_users or self.metric.higher_is_better is not None:
            return None
        column = self.context.options.get("column")
        return join_name(self.context.head, column) if column else None

    @cached_property
    def statistics_key(self) -> Hashable:
        reduce_only = {key for key, option in self.metric.options.items() if option.reduce_only}
        options = {k: v for k, v in self.context.options.items() if k not in reduce_only}
        return (
            self.metric.statistics,
            self.context.head,
            repr(sorted(options.items())),
            self.pooling,
        )

    @property
    def all_columns(self) -> list[str]:
        """The columns that its value depends on, those that group the rows included."""
        keys = (self.pooling.group, self.pooling.by) if self.pooling else ()
        return [*self.columns, *filter(None, (*keys, self.per))]

    @property
    def samples_key(self) -> Hashable:
        return self.statistics_key, self.per, self.is_optional

    def with_directions(self, directions: Directions) -> Planned:
        """Adds `directions`. Those that it has already, such as the config's, win."""
        return dataclasses.replace(self, directions={**directions, **self.directions})

    def recipe(self) -> Recipe:
        """Describes how the value is made."""
        names, file = self.context.class_names, self.context.ground_truth
        libraries = ("gatherless", "numpy", *self.metric.libraries)
        declared = as_directions(self.metric.higher_is_better) if self.metric.is_users else {}
        return Recipe(
            task=self.context.task,
            metric=self.written,
            options={k: _as_json(v) for k, v in {**self.context.options, **self.grouping}.items()},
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
            higher_is_better={**declared, **self.directions},
        )


class _Unplanned(Undefined):
    """Why a request has no value. If it was renamed, `written` has the metric's own name."""

    written: str | None = None


class _NoSuchName(Undefined):
    """A request needs a head, a column or a task that is not there."""


@dataclass(frozen=True)
class Plan:
    """The metrics to compute, and the reasons for those that were asked for and cannot be."""

    metrics: Sequence[Planned] = ()
    inapplicable: Mapping[str, Undefined] = field(default_factory=dict)
    # Further names for the values that were logged for whole batches, such as `mean:loss`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What the user named, in the user's order, whether or not it is still to be computed.
    named: Sequence[str] = ()
    # Why some names match nothing that was logged. These are told to the caller, and not stored.
    mistyped: Mapping[str, str] = field(default_factory=dict)
    # Those of `named` that the Writer or the config gives. They go before names stored earlier.
    leading: Sequence[str] = ()

    @property
    def keys(self) -> list[str]:
        return [*(planned.key for planned in self.metrics), *self.inapplicable, *self.aliases]

    def recipes(self) -> dict[str, Recipe | None]:
        recipes = {planned.key: planned.recipe() for planned in self.metrics}
        recipes |= {name: Recipe(task=None, metric=key) for name, key in self.aliases.items()}
        return {**recipes, **dict.fromkeys(self.inapplicable)}

    def without(self, published: Mapping[str, Recipe | None], *, whatever_options: bool) -> Plan:
        """Leaves out the metrics that any version has published with the same recipe."""

        def is_done(planned: Planned) -> bool:
            if (before := published.get(planned.key)) is None:
                return False
            if whatever_options:
                return (before.code, before.metric) == (planned.metric.code, planned.written)
            return before.serves_for(planned.recipe())

        def written(name: str) -> str | None:
            return before.metric if (before := published.get(name)) else None

        def is_another(name: str) -> bool:
            return isinstance(why := self.inapplicable[name], _Unplanned) and (
                published[name] is not None and written(name) != why.written
            )

        return Plan(
            [planned for planned in self.metrics if not is_done(planned)],
            {
                key: why
                for key, why in self.inapplicable.items()
                if key not in published or is_another(key)
            },
            {name: key for name, key in self.aliases.items() if written(name) != key},
            self.named,
            self.mistyped,
            self.leading,
        )


def plan_metrics(
    requests: Sequence[Request],
    layout: Layout,
    setup: Setup,
    refused: Mapping[str, str],
    earlier: Sequence[Request] = (),
) -> Plan:
    """Plans the requests, or with none each task's usual metrics.

    `refused` names are reported as null. `earlier` requests are not planned, but their options that
    describe the data, such as `box_format`, still apply.
    """
    contexts, numeric = _contexts(layout, setup, [*earlier, *requests]), numeric_columns(layout)
    if not requests and not refused:
        requests = [
            dataclasses.replace(request, head=head)
            for head, context in contexts.items()
            for name in usual_metrics(context)
            for request in parse_built_in(name)
        ] + [request for name in usual_totals(layout) for request in parse_built_in(name)]
    planned: dict[str, Planned] = {}
    inapplicable = {name: Undefined(why) for name, why in refused.items()}
    aliases, mistyped = {}, {}
    for request in (_as_column_name(one, layout, numeric) for one in requests):
        written = join_name(request.head or "", request.label)
        try:
            found = _plan_request(request, layout, contexts, numeric, setup)
            if not found and request.name:
                aliases[request.name] = written
            for one in _named(request, found):
                directions = setup.directions_for(one.key, one.ranked_column)
                planned[one.key] = one.with_directions(directions)
        except (Undefined, BadGrouping) as why:
            if isinstance(why, BadGrouping) and layout.columns and not request.is_optional:
                raise BadGrouping(f"{written}: {why}") from None
            inapplicable[request.name or written] = unplanned = _Unplanned(str(why))
            unplanned.written = written if request.name else None
            if isinstance(why, _NoSuchName):
                mistyped[request.name or written] = str(why)
    return Plan(list(planned.values()), inapplicable, aliases, mistyped=mistyped)


def _plan_request(
    request: Request, layout: Layout, contexts: _Contexts, numeric: Mapping[str, str], setup: Setup
) -> list[Planned]:
    if not request.column:
        found = _plan(request, contexts)
    elif request.column not in numeric and request.measured:
        return _plan_error(request, layout, contexts, numeric, setup)
    else:
        found = list(_plan_total(request, layout, numeric))
    return [_grouped(one, request, layout, setup) for one in found]


def _plan_error(
    request: Request, layout: Layout, contexts: _Contexts, numeric: Mapping[str, str], setup: Setup
) -> list[Planned]:
    """Plans `stderr:<metric>` as the metric itself, with another way to reduce it."""
    measured, *others = request.measured
    if others:
        raise Undefined(f"It names several metrics. Name one, as in stderr:{measured.text}.")
    grouping_in_force(request.candidates[0], request.grouping, setup.options)  # refuses per=
    options = {**request.options, **measured.options}
    measured = dataclasses.replace(
        measured, options=options, grouping=request.grouping, is_optional=request.is_optional
    )
    if not (found := _plan_request(measured, layout, contexts, numeric, setup)):
        raise Undefined("It was logged for whole batches. Log one value for each sample.")
    return [
        dataclasses.replace(one, key=f"stderr:{one.key}", metric=standard_error_of(one.metric))
        for one in found
    ]


def _as_column_name(request: Request, layout: Layout, numeric: Mapping[str, str]) -> Request:
    """Reads `mean:loss(per=x)` as a column's whole name, if there is such a column."""
    whole = request.label.partition(":")[2]
    if not (request.column and request.grouping):
        return request
    if whole in layout.batch_values or whole in numeric:
        return dataclasses.replace(request, column=whole, grouping={})
    return request


def _grouped(planned: Planned, request: Request, layout: Layout, setup: Setup) -> Planned:
    """Applies `group`, `pool` and `per`. Raises `Undefined` or `BadGrouping`."""
    metric, context = planned.metric, planned.context
    grouping = grouping_in_force(metric, request.grouping, setup.options)
    if not grouping:
        return planned
    pooling, per = None, grouping.get("per")
    if "group" in grouping:
        columns = [request.column] if request.column else list(planned.columns)
        pooling = plan_pooling(metric, context.head, columns, layout, grouping)
        if pooling.how == "vote" and context.options.get("extract") and not metric.is_users:
            extraction = tuple(context.options[n] for n in ("extract", "pattern", "timeout"))
            pooling = dataclasses.replace(pooling, extraction=extraction)
        kept = dict(pooling.rules)
        left = {n: t for n, t in context.columns.items() if join_name(context.head, n) in kept}
        context = dataclasses.replace(context, columns=left)
    return dataclasses.replace(
        planned,
        context=context,
        grouping=grouping,
        pooling=pooling,
        per=per and key_column(layout, "per=", per, context.head),
        is_optional=request.is_optional,
    )


def _named(request: Request, found: Sequence[Planned]) -> Sequence[Planned]:
    """Gives the request's name to its metric, under each head if it applies to several."""
    if request.name is None:
        return found
    heads = [one.context.head if len(found) > 1 else "" for one in found]
    return [
        dataclasses.replace(one, key=join_name(head, request.name), written=one.key)
        for one, head in zip(found, heads, strict=True)
    ]


def _plan(request: Request, contexts: _Contexts) -> list[Planned]:
    found = [
        _bind(request, metric, context)
        for metric in request.candidates
        for context in _meant(request, contexts)
        if _applies(metric, context, request.head)
    ]
    if usable := [one for one in found if _has_its_columns(one)]:
        _require_libraries(usable[0].metric)
        return usable
    if found:
        raise _NoSuchName(f"It needs a column {' or '.join(found[0].metric.needs_one_of)}.")
    if request.head and request.head not in contexts:
        raise _NoSuchName(f"There is no head {request.head!r}.{suggest(request.head, contexts)}")
    tasks = dict.fromkeys(task for metric in request.candidates for task in metric.tasks)
    logged = " and ".join(sorted({one.task for one in contexts.values() if one.task})) or "no task"
    raise _NoSuchName(f"It is a metric for {', '.join(tasks)}, but the columns declare {logged}.")


def _meant(request: Request, contexts: _Contexts) -> list[Context]:
    """Finds the head that a request names, or all of them if it names none."""
    if request.head is None:
        return list(contexts.values())
    return [contexts[request.head]] if request.head in contexts else []


def _applies(metric: Metric, context: Context, named_head: str | None) -> bool:
    if metric.tasks:
        return context.task in metric.tasks
    return bool(metric.needs_one_of) or context.head == (named_head or "")


def _has_its_columns(planned: Planned) -> bool:
    needed = planned.metric.needs_one_of
    return not needed or any(name in planned.context.columns for name in needed)


def _require_libraries(metric: Metric) -> None:
    if absent := [library for library in metric.libraries if _version(library) is None]:
        install = (
            install_command(metric.extra) if metric.extra else f"pip install {' '.join(absent)}"
        )
        raise Undefined(f"It needs {' and '.join(absent)}. Run `{install}`, then aggregate again.")


def _bind(request: Request, metric: Metric, context: Context) -> Planned:
    chosen = {**context.options, **request.options}
    options = {key: chosen.get(key, option.default) for key, option in metric.options.items()}
    for key, option in metric.options.items():
        if option.only_with and option.only_with not in options.items():
            options[key] = option.default  # or equal values would have different recipes
        if option.libraries and (library := option.libraries.get(options[key])):
            metric = dataclasses.replace(metric, libraries=[library], extra=options[key])
    reads = [name for name in context.columns if metric.reads is None or name in metric.reads]
    return Planned(
        join_name(context.head, request.label),
        metric,
        dataclasses.replace(context, options=options),
        [join_name(context.head, name) for name in reads],
    )


def _plan_total(request: Request, layout: Layout, numeric: Mapping[str, str]) -> Iterator[Planned]:
    (metric,), column = request.candidates, str(request.column)
    if column in layout.batch_values:
        if (kind := layout.batch_values[column]) != metric.name:
            raise Undefined(f"It was logged as a {kind.title()}, so ask for {kind}:{column}.")
        if any(request.grouping.values()):
            raise Undefined("It was logged for whole batches. Log one value for each sample.")
        return  # those are always reported
    if column not in numeric:
        raise _NoSuchName(f"There is no numeric column {column!r}.{suggest(column, numeric)}")
    head, name = split_name(column)
    # Only a task's head has weights of its own: `loss/weight` may be just another loss.
    head, name = (head, name) if head in layout.tasks else ("", column)
    draws = {DRAW: layout.columns[DRAW]} if DRAW in layout.columns else {}
    context = Context(None, head, draws, options={"column": name})
    yield Planned(request.label, metric, context, [numeric[column]])


def _contexts(layout: Layout, setup: Setup, requests: Sequence[Request]) -> dict[str, Context]:
    """Describes each head, with the requests' options that describe its data.

    Where requests disagree the last one holds, and the config comes before them all.
    """
    contexts, varying = {}, set(varying_columns(layout.classes))
    for head, columns in _columns_by_head(layout).items():
        logits = join_name(head, "logits")
        scores = logits if logits in layout.classes else join_name(head, "probs")
        contexts[head] = dataclasses.replace(
            setup.context(layout.tasks.get(head), head, columns),
            classes=layout.classes.get(scores),
            choices_vary=scores in varying,
        )
    said_of_data: dict[str, dict[str, Any]] = {head: {} for head in contexts}
    for request in requests:
        for metric in request.candidates:
            of_data = {key for key, option in metric.options.items() if option.describes_data}
            said = {k: v for k, v in request.options.items() if v is not None and k in of_data}
            for context in _meant(request, contexts) if said else ():
                if _applies(metric, context, request.head):
                    said_of_data[context.head] |= said
    return {
        head: dataclasses.replace(context, options={**said_of_data[head], **setup.options})
        for head, context in contexts.items()
    }


def _columns_by_head(layout: Layout) -> dict[str, dict[str, ColumnType]]:
    """Lists each column under every head above it, by its name from there."""
    heads = ["", *layout.tasks, *map(head_of, layout.columns)]
    found: dict[str, dict[str, ColumnType]] = {head: {} for head in heads}
    for name, column_type in layout.columns.items():
        parts = name.split("/")
        for head in {"/".join(parts[:depth]) for depth in range(len(parts))} & found.keys():
            found[head][name.removeprefix(join_name(head, ""))] = column_type
    return found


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
