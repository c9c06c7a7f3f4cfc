"""The forms that `metrics=` takes, and the options that any metric's text may carry.

A marker stores text alone, so `{"slides": "auroc(group=slide)"}` becomes
`auroc(group=slide, as=slides)`, and `{"auroc": {"group": "slide"}}` becomes
`auroc(group=slide, as=auroc)`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple
from urllib.parse import unquote

from writer.errors import InputError

NAME_OPTION = "as"
GROUPING_OPTIONS = ("group", "pool", "per")
_COMMON_OPTIONS = (*GROUPING_OPTIONS, NAME_OPTION)

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")
_WITH_OPTIONS = re.compile(r"(?P<before>.+)\((?P<options>[^()]*)\)")


class Entry(NamedTuple):
    """One metric, as text or as an object, and the common options that were given beside it."""

    metric: Any
    options: Mapping[str, str]


def entries_of(metrics: Any) -> list[Entry]:
    """Lists what `metrics=` holds. A mapping's keys, a `MetricCollection`'s too, become `as`."""
    if metrics is None or isinstance(metrics, str):
        return [Entry(text, {}) for text in split_names([metrics or ""])]
    if _is_mapping(metrics):
        return [entry for key, value in metrics.items() for entry in _named(key, value)]
    if _is_pair(metrics):
        options = _checked_options(metrics[1])
        return [Entry(one.metric, {**one.options, **options}) for one in entries_of(metrics[0])]
    if isinstance(metrics, Iterable) and not _is_object(metrics) and not isinstance(metrics, bytes):
        return [entry for one in metrics for entry in entries_of(one)]
    return [Entry(metrics, {})] if _is_object(metrics) or metrics else []


def split_names(texts: Iterable[str]) -> list[str]:
    """Splits texts at the commas between metrics."""
    parts = (part.strip() for text in texts for part in _COMMA_OUTSIDE_BRACKETS.split(text))
    return [part for part in parts if part]


def with_options(text: str, options: Mapping[str, str]) -> str:
    """Writes common options into a metric's text, after its own."""
    added = [f"{k}={_escaped(v) if k == NAME_OPTION else v}" for k, v in options.items()]
    if not added:
        return text
    if (match := _WITH_OPTIONS.fullmatch(text)) and "=" in match["options"]:
        return f"{match['before']}({', '.join([match['options'], *added])})"
    return f"{text}({', '.join(added)})"


def without_options(text: str, keys: Iterable[str] = _COMMON_OPTIONS) -> tuple[str, dict[str, str]]:
    """Takes common options out of a metric's text. Returns what is left, and those."""
    match, taken, kept = _WITH_OPTIONS.fullmatch(text), {}, []
    for part in match["options"].split(",") if match else ():
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if equals and key in keys:
            taken[key] = unquote(value) if key == NAME_OPTION else value.strip("'\"")
        else:
            kept.append(part)
    if not (match and taken):
        return text, {}
    own = ",".join(kept).strip()
    return match["before"] + (f"({own})" if own else ""), taken


def repeated_options(text: str) -> list[str]:
    """Lists the options that a metric's text gives more than once."""
    match = _WITH_OPTIONS.fullmatch(text)
    parts = match["options"].split(",") if match else []
    keys = [part.partition("=")[0].strip() for part in parts if "=" in part]
    return [key for key in dict.fromkeys(keys) if keys.count(key) > 1]


def _named(key: Any, value: Any) -> list[Entry]:
    if not isinstance(key, str) or not key.strip():
        raise InputError(f"The keys of metrics= are names to report, but one is {key!r}.")
    if _is_mapping(value) and not any(_holds_object(one) for _, one in value.items()):
        value = with_options(key, {k: _as_text(key, k, one) for k, one in value.items()})
    if isinstance(value, Number) or not (entries := entries_of(value)):
        raise InputError(
            f"metrics= maps a name to a metric, or a metric to a dict of its options, but {key!r} "
            f"has {value!r}. To ask for the metric {key!r}, put it in a list."
        )
    if len(entries) > 1 and not all(NAME_OPTION in one.options for one in entries):
        raise InputError(f"metrics= gives the one name {key!r} to several metrics: {value!r}.")
    names = ["/".join(filter(None, [key, one.options.get(NAME_OPTION)])) for one in entries]
    return [
        Entry(one.metric, {**one.options, NAME_OPTION: name})
        for one, name in zip(entries, names, strict=True)
    ]


def _as_text(metric: str, option: str, value: Any) -> str:
    if not isinstance(value, str | Number | None) or re.search("[,()]", str(value)):
        raise InputError(
            f"In metrics=, the option {option} of {metric!r} must be a number, a bool or a string "
            f"with no comma or bracket, but is {value!r}."
        )
    return "none" if value is None else str(value)


def _is_mapping(value: Any) -> bool:
    # torchmetrics' `MultitaskWrapper` has keys too, but they name heads.
    return hasattr(value, "keys") and hasattr(value, "items") and not hasattr(value, "task_metrics")


def _is_object(value: Any) -> bool:
    return callable(value) or hasattr(value, "reduce") or hasattr(value, "compute")


def _holds_object(value: Any) -> bool:
    return _is_object(value) or (_is_mapping(value) and bool(len(value)))


def _is_pair(value: Any) -> bool:
    """Tells `(metric, {"group": "x"})` from two metrics."""
    if not (isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)):
        return False
    is_options = not any(map(_is_object, value[1].values()))
    return bool(value[1].keys() & {*GROUPING_OPTIONS}) or (_is_object(value[0]) and is_options)


def _checked_options(options: Mapping[str, Any]) -> dict[str, str]:
    for key, value in options.items():
        if key not in GROUPING_OPTIONS or not isinstance(value, str | None):
            raise InputError(
                f"The options beside a metric are {', '.join(GROUPING_OPTIONS)}, each a string, "
                f"but one is {key}={value!r}. Put a mapping of names in a list, not a tuple."
            )
    return {key: value or "none" for key, value in options.items()}


def _escaped(name: str) -> str:
    return re.sub(r"[%,()]|^ | $", lambda found: f"%{ord(found[0]):02X}", name)
