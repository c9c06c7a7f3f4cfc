"""Metric names as people write them: `age/mae`, `accuracy@5`, `ece(bins=10)`, `mean:loss/box`."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.definition import Metric, Option
from aggregator.metrics.registry import METRICS
from aggregator.user_metrics.importing import Imported, Importer, entry_points, import_metric
from aggregator.user_metrics.wrapping import as_metric
from writer.errors import InputError
from writer.format.metric_names import refuse_named_objects

_NAME = re.compile(
    r"(?:(?P<head>[^(]+)/)?(?P<name>[^/@()]+?)\s*(?:@(?P<k>[^()]*))?(?:\((?P<options>.*)\))?"
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")
_LONG_NAME = 7


class UnknownMetric(InputError):
    """A metric's name or option is not one that exists."""


@dataclass(frozen=True)
class Request:
    """One metric that was asked for. `label` is its name as written, less the head.

    `source` is a built-in's name, or a user's metric. Names can be pickled, and functions may not.
    """

    label: str
    source: str | Imported | Metric
    head: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    column: str | None = None

    @property
    def candidates(self) -> Sequence[Metric]:
        """The metric's forms, of which each serves some tasks."""
        if not isinstance(self.source, str):
            return [self.source if isinstance(self.source, Metric) else self.source.metric]
        if self.column:
            return [COLUMN_METRICS[self.source]]
        return _built_ins(self.source, with_k="k" in self.options)


@cache
def _built_ins(name: str, *, with_k: bool) -> Sequence[Metric]:
    """Finds the forms of a name. `recall@5` and `accuracy@5` are not `recall` and `accuracy`."""
    return [one for one in METRICS if one.name == name and _takes_k(one, given=with_k)]


def split_names(texts: Iterable[str]) -> list[str]:
    parts = (part.strip() for text in texts for part in _COMMA_OUTSIDE_BRACKETS.split(text))
    return [part for part in parts if part]


def parse_requests(
    metrics: Any, folder: Path | None = None, importer: Importer = import_metric
) -> tuple[Request, ...]:
    """Parses what the person running the aggregator named, importing their code from `folder`.

    `metrics` holds names, with or without commas between, functions and `Metric`s.
    """
    refuse_named_objects(metrics)
    several = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    requests: list[Request] = []
    by_name: dict[str, Any] = {}
    for one in metrics if several else filter(None, [metrics]):
        if isinstance(one, str):
            for text in split_names([one]):
                requests += _parse_trusted(text, folder or Path.cwd(), importer)
        else:
            metric = as_metric(one)
            if by_name.setdefault(metric.name, one) is not one:
                raise InputError(f"Two metrics are called {metric.name!r}. Give each its own name.")
            requests.append(Request(metric.name, metric))
    return tuple(requests)


def _parse_trusted(text: str, folder: Path, importer: Importer) -> list[Request]:
    try:
        return parse_built_in(text)
    except UnknownMetric:
        in_folder = ":" in text and os.path.isfile(folder / f"{text.partition(':')[0]}.py")
        path = text if in_folder or _is_import_path(text) else None
        if point := entry_points().get(text):
            path = point.value
        if path is None:
            raise
    return [Request(text, Imported(path, folder, importer))]


def _is_import_path(text: str) -> bool:
    module, _, name = text.partition(":")
    misspelt_total = difflib.get_close_matches(module, COLUMN_METRICS, cutoff=0.75)
    return bool(module and name) and not misspelt_total


def names_custom_metric(text: str) -> bool:
    """Tells whether a name is an import path or an entry point, without importing it."""
    return _is_import_path(text) or text in entry_points()


def parse_built_in(text: str) -> list[Request]:
    """Parses one name, or a group's. Raises `UnknownMetric`, with the nearest valid name."""
    match = _NAME.fullmatch(text)
    members = [metric.name for metric in METRICS if match and metric.group == match["name"]]
    if match is None or not members:
        return [_parse_one(text)]
    before, after = text[: match.start("name")], text[match.end("name") :]
    return [_parse_one(f"{before}{name}{after}") for name in dict.fromkeys(members)]


def _parse_one(text: str) -> Request:
    kind, colon, column = text.partition(":")
    if colon and kind in COLUMN_METRICS and column:
        return Request(text, kind, column=column)
    match = _NAME.fullmatch(text)
    candidates = [metric for metric in METRICS if match and metric.name == match["name"]]
    if match is None or not candidates:
        names = {name for metric in METRICS for name in (metric.name, metric.group) if name}
        names |= {f"{total}:{column}" for total in COLUMN_METRICS}
        hint = _suggest_metric(text if colon or not match else match["name"], names)
        raise UnknownMetric(f"Unknown metric {text!r}.{hint} `aggregator metrics` lists them.")
    written = _split_options(text, match["options"] or "")
    if match["k"] is not None:
        written["k"] = match["k"]
    fitting = _built_ins(match["name"], with_k="k" in written)
    known = {key: option for one in fitting or candidates for key, option in one.options.items()}
    if not fitting and "k" not in written:
        other = suggest(
            f"{match['name']}_macro", {m.name for m in METRICS} & {f"{match['name']}_macro"}
        )
        raise UnknownMetric(f"Metric {text!r} needs a number, as in {match['name']}@10.{other}")
    options = {
        key: parse_option(f"Metric {text!r}", key, value, known) for key, value in written.items()
    }
    label = text[match.start("name") :]
    return Request(label, match["name"], match["head"], options)


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or nothing if none is near."""
    by_lowercase = {one.lower(): one for one in sorted(valid)}
    longer = [one for one in by_lowercase if f"{one}_".startswith(f"{word.lower()}_")]
    nearest = sorted(longer, key=lambda one: (one != word.lower(), "macro" not in one))
    nearest += difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.5)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def _suggest_metric(word: str, valid: Iterable[str]) -> str:
    """Offers only another spelling of the same name, since a similar one is another quantity."""

    def parts(name: str) -> list[str]:
        return re.findall(r"[^\W_]+", name.lower())

    names, letters = sorted(valid), "".join(parts(word))
    found = [name for name in names if sorted(parts(name)) == sorted(parts(word))]
    for ending in ("", "macro", "perclass"):
        found += [name for name in names if "".join(parts(name)) == letters + ending]
    found += [name for name in names if _is_typo(letters, "".join(parts(name)))]
    return f" Did you mean {found[0]!r}?" if found else ""


def _is_typo(typed: str, name: str) -> bool:
    """Whether two neighbouring letters are swapped or, in a long name, one letter is wrong.

    One letter tells `mape` from `map`, and one digit `f2_macro` from `f1_macro`.
    """
    wrong, right = typed, name
    while wrong and wrong[:1] == right[:1]:
        wrong, right = wrong[1:], right[1:]
    while wrong and wrong[-1:] == right[-1:]:
        wrong, right = wrong[:-1], right[:-1]
    if not (wrong + right).isalpha():
        return False
    if len(wrong) == 2:
        return wrong[::-1] == right
    return max(len(wrong), len(right)) == 1 and max(len(typed), len(name)) >= _LONG_NAME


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
        listed = f"Its options are {', '.join(known)}." if known else "It has none."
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
