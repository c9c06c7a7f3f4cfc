"""Metric names as people write them: `age/mae`, `accuracy@5`, `ece(bins=10)`, `mean:loss/box`."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from aggregator.custom.importing import Imported, Importer, entry_points, import_metric
from aggregator.custom.scorers.definition import ScorerMetric
from aggregator.custom.wrapping import as_metric
from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.definition import Option
from aggregator.metrics.metric import Metric
from aggregator.metrics.registry import all_metrics, metrics_named
from aggregator.planning.grouping import parse_grouping
from aggregator.planning.spelling import suggest_metric
from writer.errors import InputError
from writer.format.columns import join_name
from writer.format.messages import suggest
from writer.format.metric_names import (
    GROUPING_OPTIONS,
    NAME_OPTION,
    entries_of,
    repeated_options,
    with_options,
    without_options,
)
from writer.format.recipes import Recipe

_NAME = re.compile(
    r"(?:(?P<head>[^(]+)/)?(?P<name>[^/@()]+?)\s*"
    r"(?:(?:@|(?<=\^)(?=[^(]))(?P<k>[^()]*))?(?:\((?P<options>.*)\))?"
)


class UnknownMetric(InputError):
    """A metric's name or option is not one that exists."""


@dataclass(frozen=True)
class Request:
    """One metric that was asked for. `label` is its name as written, less the head.

    `source` is a built-in's name, or a user's metric. Names can be pickled, and functions may not.
    `name` is the one to report in place of the label, and `grouping` has `group`, `pool` and `per`.
    """

    label: str
    source: str | Imported | Metric
    head: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    column: str | None = None
    name: str | None = None
    grouping: Mapping[str, str | None] = field(default_factory=dict)
    # If so, a grouping that the data does not allow makes it null, and raises no error.
    is_optional: bool = False

    @property
    def text(self) -> str:
        """The request as a user would write it."""
        named = {NAME_OPTION: self.name} if self.name else {}
        return with_options(join_name(self.head or "", self.label), named)

    @property
    def reported_as(self) -> str:
        """The name of its value or scorer. It has a head only if the request names one."""
        if self.name or not isinstance(metric := self.candidates[0], ScorerMetric):
            return self.name or join_name(self.head or "", self.label)
        if isinstance(self.source, Imported) and not metric.is_named:
            return self.source.path.partition(":")[2]
        return metric.name

    @property
    def measured(self) -> list[Request]:
        """For `stderr:accuracy`, what `accuracy` asks for. A column of that name comes first."""
        is_error = self.column and self.source == "stderr"
        return parse_stored(self.label.partition(":")[2]) if is_error else []

    @property
    def candidates(self) -> Sequence[Metric]:
        """The metrics with this name. Each is for different tasks."""
        if not isinstance(self.source, str):
            return [self.source if isinstance(self.source, Metric) else self.source.metric]
        if self.column:
            return [COLUMN_METRICS[self.source]]
        return _built_ins(self.source, with_k="k" in self.options)


@cache
def _built_ins(name: str, *, with_k: bool) -> Sequence[Metric]:
    """Finds the forms of a name. `recall@5` and `accuracy@5` are not `recall` and `accuracy`."""
    return [one for one in metrics_named(name) if _takes_k(one, given=with_k)]


def parse_requests(
    metrics: Any, folder: Path | None = None, importer: Importer = import_metric
) -> tuple[Request, ...]:
    """Parses what the person running the aggregator named, importing their code from `folder`.

    `metrics` holds names, with or without commas between, and objects, or maps names to those.
    """
    requests: list[Request] = []
    by_name: dict[str, Any] = {}
    for one, options in entries_of(metrics):
        if isinstance(one, str):
            requests += _parse_trusted(with_options(one, options), folder or Path.cwd(), importer)
            continue
        requests.append(request := request_for(as_metric(one), options))
        if by_name.setdefault(name := request.name or request.label, one) is not one:
            raise InputError(
                f"Two metrics are called {name!r}. Name each, as in metrics={{name: metric}}."
            )
    _refuse_shared_names(requests)
    return tuple(requests)


def _refuse_shared_names(requests: Sequence[Request]) -> None:
    """Refuses a name for two metrics, of which only the last would be reported."""
    by_name: dict[str, str] = {}
    for request in requests:
        written = join_name(request.head or "", request.label)
        if (other := by_name.setdefault(name := request.name or written, written)) != written:
            raise InputError(
                f"Both {other} and {written} would be reported as {name!r}. Rename one."
            )


def request_for(metric: Metric, options: Mapping[str, str]) -> Request:
    """Asks for a user's metric, with the common options."""
    return _with_common(Request(metric.name, metric), with_options(metric.name, options))


def _parse_trusted(text: str, folder: Path, importer: Importer) -> list[Request]:
    _refuse_repeated(text, repeated_options(text))
    bare, _ = without_options(text)
    point = None if ":" in bare or metrics_named(bare) else entry_points().get(bare)
    in_folder = ":" in bare and os.path.isfile(folder / f"{bare.partition(':')[0]}.py")
    path = point.value if point else bare
    if not point:
        try:
            return parse_built_in(text)
        except UnknownMetric:
            if not (in_folder or _is_import_path(bare)):
                raise
    return [_with_common(Request(bare, Imported(path, folder, importer)), text)]


def _with_common(request: Request, text: str) -> Request:
    """Gives a request the name and the grouping in `text`. Its label keeps the grouping."""
    label, named = without_options(text, [NAME_OPTION])
    owner = f"Metric {label!r}"
    try:
        grouping = {k: parse_grouping(owner, k, v) for k, v in without_options(label)[1].items()}
    except InputError as error:
        raise UnknownMetric(str(error)) from None
    return dataclasses.replace(
        request,
        label=label.removeprefix(join_name(request.head or "", "")),
        name=named.get(NAME_OPTION) or None,
        grouping=grouping,
    )


def _is_import_path(text: str) -> bool:
    module, _, name = text.partition(":")
    is_misspelt_total = difflib.get_close_matches(module, ("mean", "sum"), cutoff=0.75)
    return bool(module and name) and not is_misspelt_total


def names_custom_metric(text: str) -> bool:
    """Tells whether a name is an import path or an entry point, without importing it."""
    bare, _ = without_options(text)
    return _is_import_path(bare) or bare in entry_points()


def parse_built_in(text: str) -> list[Request]:
    """Parses one name, or a family's. Raises `UnknownMetric`, with the nearest valid name."""
    _refuse_repeated(text, repeated_options(text))
    text, named = without_options(text, [NAME_OPTION])
    match = _NAME.fullmatch(text)
    name = match["name"] if match else ""
    members = [metric.name for metric in metrics_named(name) if metric.group == name]
    if match is None or not members:
        return [_with_common(_parse_one(without_options(text)[0]), with_options(text, named))]
    before, after = text[: match.start("name")], text[match.end("name") :]
    return [
        request
        for member in dict.fromkeys(members)
        for request in parse_built_in(
            with_options(f"{before}{member}{after}", {k: f"{v}/{member}" for k, v in named.items()})
        )
    ]


def _refuse_repeated(text: str, repeated: Sequence[str]) -> None:
    if repeated:
        raise UnknownMetric(f"Metric {text!r} gives the option {repeated[0]} twice. Give it once.")


def _parse_one(text: str) -> Request:
    kind, colon, column = text.partition(":")
    if colon and kind in COLUMN_METRICS and column:
        return Request(text, kind, column=column)
    match = _NAME.fullmatch(text)
    candidates = metrics_named(match["name"]) if match else []
    if match is None or not candidates:
        names = {name for metric in all_metrics() for name in (metric.name, metric.group) if name}
        names |= {f"{total}:{column}" for total in COLUMN_METRICS}
        hint = suggest_metric(text if colon or not match else match["name"], names)
        raise UnknownMetric(f"Unknown metric {text!r}.{hint} `aggregator metrics` lists them.")
    written = _split_options(text, match["options"] or "")
    if match["k"] is not None:
        _refuse_repeated(text, ["k"] if "k" in written else [])
        written["k"] = match["k"]
    fitting = _built_ins(match["name"], with_k="k" in written)
    known = {key: option for one in fitting or candidates for key, option in one.options.items()}
    if not fitting and "k" not in written:
        other = suggest(macro := f"{match['name']}_macro", {m.name for m in metrics_named(macro)})
        example = f"{match['name']}@10".replace("^@", "^")
        raise UnknownMetric(f"Metric {text!r} needs a number, as in {example}.{other}")
    options = {
        key: parse_option(f"Metric {text!r}", key, value, known) for key, value in written.items()
    }
    for key in (key for key in options if known[key].replaces in options):
        raise UnknownMetric(f"Metric {text!r} takes {key}= or {known[key].replaces}=, not both.")
    label = text[match.start("name") :]
    return Request(label, match["name"], match["head"], options)


def _takes_k(metric: Metric, *, given: bool) -> bool:
    option = metric.options.get("k")
    return option is not None if given else option is None or option.default is not None


def _split_options(text: str, options: str) -> dict[str, str]:
    written = {}
    for part in filter(str.strip, options.split(",")):
        key, equals, value = part.partition("=")
        if not equals:
            raise UnknownMetric(f"In metric {text!r}, write each option as name=value.")
        written[key.strip()] = value.strip().strip("'\"")
    return written


def parse_option(owner: str, key: str, written: str, known: Mapping[str, Option]) -> Any:
    if key not in known:
        known = {**known, **dict.fromkeys(GROUPING_OPTIONS, Option(str))}
        listed = f"Its options are {', '.join(known)}."
        raise UnknownMetric(f"{owner} has no option {key!r}.{suggest(key, known)} {listed}")
    option = known[key]
    try:
        value = (
            {"true": True, "false": False}[written.lower()]
            if option.kind is bool
            else option.kind(written)
        )
        too_small = option.minimum is not None and value < option.minimum
        too_large = option.maximum is not None and value > option.maximum
        not_finite = isinstance(value, float) and not math.isfinite(value)
        if too_small or too_large or not_finite or (option.choices and value not in option.choices):
            raise ValueError(written)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "an integer", float: "a number"}.get(option.kind, "")
        if option.choices:
            wanted = f"one of {', '.join(map(str, option.choices))}"
        least = "" if option.minimum is None else f" of at least {option.minimum}"
        most = "" if option.maximum is None else f" and at most {option.maximum}"
        raise UnknownMetric(
            f"{owner}: {key} must be {wanted}{least}{most}, but is {written!r}."
        ) from None
    return value


def options_in(recipes: Iterable[Recipe | None]) -> dict[str, Any]:
    """Collects the options that published metrics were computed with. The last one wins."""
    return {key: value for recipe in recipes if recipe for key, value in recipe.options.items()}


def requests_for(
    recipes: Mapping[str, Recipe | None], *, same_options: bool = True
) -> list[Request]:
    """Turns a result's recipes back into requests. Users' own metrics are left out."""
    requests = []
    for name, recipe in recipes.items():
        # With no recipe, nothing says that a name such as `accuracy` stood for the built-in.
        if recipe and not recipe.code:
            text = with_options(recipe.metric, {NAME_OPTION: name}) if recipe.metric else name
            requests += requests_with(text, recipe.options) if same_options else parse_stored(text)
    return requests


def requests_with(name: str, options: Mapping[str, Any]) -> list[Request]:
    """Parses a built-in's name, and fills in from `options` what the name leaves unset.

    The grouping also comes from `options`, and never from the config.
    """
    with suppress(UnknownMetric):
        return [_with_options(request, options) for request in parse_stored(name)]
    return []


def parse_stored(name: str) -> list[Request]:
    """Parses a name from a published result. Returns nothing unless it is a built-in's."""
    with suppress(UnknownMetric):
        return [dataclasses.replace(one, is_optional=True) for one in parse_built_in(name)]
    return []


def _with_options(request: Request, given: Mapping[str, Any]) -> Request:
    metrics = [metric for one in (request, *request.measured) for metric in one.candidates]
    known = {key: one for metric in metrics for key, one in metric.options.items()}
    options = {
        key: None if value is None else parse_option(request.label, key, str(value), known)
        for key, value in given.items()
        if key in known and (value is not None or known[key].default is None)
    }
    grouping = {key: given.get(key) for key in GROUPING_OPTIONS}
    return dataclasses.replace(
        request, options={**options, **request.options}, grouping={**grouping, **request.grouping}
    )
