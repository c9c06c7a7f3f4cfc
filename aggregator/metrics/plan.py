"""Decides what to compute: each requested metric, for each head that it applies to."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from aggregator.metrics.column_totals import numeric_columns, usual_totals
from aggregator.metrics.definition import Context, Metric, Undefined
from aggregator.metrics.registry import usual_metrics
from aggregator.metrics.requests import Request, parse_request, suggest
from writer.format.records import Layout

_VERSIONS = " | "


@dataclass(frozen=True)
class Planned:
    """`key` names the value in the result, and `columns` are the logged ones to read."""

    key: str
    metric: Metric
    context: Context
    columns: Sequence[str]

    @cached_property
    def statistics_key(self) -> Hashable:
        reduce_only = {key for key, option in self.metric.options.items() if option.reduce_only}
        options = {k: v for k, v in self.context.options.items() if k not in reduce_only}
        return self.metric.statistics, self.context.head, repr(sorted(options.items()))

    def signature(self) -> str:
        """How the value was made: the task and options, then the versions."""
        options = [f"{key}={value}" for key, value in sorted(self.context.options.items())]
        versions = [f"{n}={_version(n)}" for n in ("gatherless", "numpy", *self.metric.libraries)]
        return " ".join([f"task={self.context.task}", *options]) + _VERSIONS + " ".join(versions)


@dataclass(frozen=True)
class Plan:
    metrics: Sequence[Planned]
    inapplicable: Mapping[str, Undefined]

    def signatures(self) -> dict[str, str]:
        signatures = {planned.key: planned.signature() for planned in self.metrics}
        return {**signatures, **dict.fromkeys(self.inapplicable, "not computed")}

    def without(self, published: Mapping[str, str]) -> Plan:
        """Less what has been computed before in the same way, by whichever version."""
        done = {
            key
            for key, signature in self.signatures().items()
            if published.get(key, "").partition(_VERSIONS)[0] == signature.partition(_VERSIONS)[0]
        }
        return Plan(
            [planned for planned in self.metrics if planned.key not in done],
            {key: why for key, why in self.inapplicable.items() if key not in published},
        )


def plan_metrics(requests: Sequence[Request], layout: Layout, unknown: Mapping[str, str]) -> Plan:
    """With no requests, each task's usual metrics. `unknown` names are reported as null."""
    contexts = {head: _context(layout, head, task) for head, task in layout.tasks.items()}
    if not requests and not unknown:
        requests = [
            dataclasses.replace(parse_request(name), head=head)
            for head, context in contexts.items()
            for name in usual_metrics(context)
        ] + [parse_request(name) for name in usual_totals(layout)]
    planned: dict[str, Planned] = {}
    inapplicable = {name: Undefined(why) for name, why in unknown.items()}
    for request in requests:
        try:
            found = (
                _plan_total(request, layout) if request.column else _plan(request, contexts, layout)
            )
            planned.update({one.key: one for one in found})
        except Undefined as why:
            inapplicable[_key(request.head or "", request.label)] = why
    return Plan(list(planned.values()), inapplicable)


def _plan(request: Request, contexts: Mapping[str, Context], layout: Layout) -> list[Planned]:
    found = []
    for metric in request.candidates:
        anywhere = {"": contexts.get("") or _context(layout, "", None)}
        heads = contexts if metric.tasks or request.head else anywhere
        for head, context in heads.items():
            if request.head in (None, head) and (not metric.tasks or context.task in metric.tasks):
                found.append(_bind(request, metric, context))
    usable = [one for one in found if _has_its_columns(one)]
    if usable:
        return usable
    if found:
        raise Undefined(f"It needs a column {' or '.join(found[0].metric.needs_one_of)}.")
    if request.head and request.head not in contexts:
        raise Undefined(f"There is no head {request.head!r}.{suggest(request.head, contexts)}")
    tasks = dict.fromkeys(task for metric in request.candidates for task in metric.tasks)
    logged = " and ".join(sorted(set(layout.tasks.values()))) or "no task"
    raise Undefined(f"It is a metric for {', '.join(tasks)}, but the columns declare {logged}.")


def _has_its_columns(planned: Planned) -> bool:
    needed = planned.metric.needs_one_of
    return not needed or any(name in planned.context.columns for name in needed)


def _bind(request: Request, metric: Metric, context: Context) -> Planned:
    options = {key: request.options.get(key, one.default) for key, one in metric.options.items()}
    reads = [name for name in context.columns if metric.reads is None or name in metric.reads]
    return Planned(
        _key(context.head, request.label),
        metric,
        dataclasses.replace(context, options=options),
        [_key(context.head, name) for name in reads],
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
    head, _, name = column.rpartition("/")
    # Only a task's head has weights of its own: `loss/weight` may be just another loss.
    head, name = (head, name) if head in layout.tasks else ("", column)
    context = Context(None, head, {}, options={"column": name})
    yield Planned(request.label, metric, context, [numeric[column]])


def _context(layout: Layout, head: str, task: str | None) -> Context:
    prefix = _key(head, "")
    columns = {n.removeprefix(prefix): t for n, t in layout.columns.items() if n.startswith(prefix)}
    classes = layout.classes.get(f"{prefix}logits") or layout.classes.get(f"{prefix}probs")
    return Context(task, head, columns, classes)


def _key(head: str, name: str) -> str:
    return f"{head}/{name}" if head else name


@cache
def _version(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "absent"
