"""Puts ids, ranks and other programs' errors into words that can be stored and shown."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

_USER_IN_URL = re.compile(r"(?<=://)[^/?\s]*@")
# HTTP libraries also quote a request by its path alone, as in "with url: /v1/chat?key=...".
_QUERY = re.compile(r"(?<=[\w/~%.-])\?[\w%.\[\]-]+=[^\s'\"<>]*")


def some_of(
    items: Sequence[object],
    total: int | None = None,
    shown: int = 8,
    show: Callable[[object], str] = repr,
) -> str:
    """The first few items, for a message: `4, 5, 6 and 12 more`."""
    listed = ", ".join(map(show, items[:shown]))
    left = (len(items) if total is None else total) - min(shown, len(items))
    return f"{listed} and {left:,} more" if left > 0 else listed


def suggest(word: str, valid: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """A sentence that offers the nearest valid word, or nothing if none is near.

    A word that is near one of `aliases` is offered what that stands for.
    """
    by_lowercase = {one.lower(): one for one in sorted(valid)} | dict(aliases or {})
    longer = [one for one in by_lowercase if f"{one}_".startswith(f"{word.lower()}_")]
    nearest = sorted(longer, key=lambda one: (one != word.lower(), "macro" not in one))
    nearest += difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.5)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {some_of(ranks)}"


def describe_value(name: str, value: object) -> str:
    """Shows the start of `resume=` or `reuse=`, as in `resume="ckpt-4000"`."""
    if isinstance(value, dict) and "resume" in value and value.keys() & {"weights", "checkpoint"}:
        value = value["resume"]  # Lightning and Transformers put it in a key with the model
    text = without_secrets(json.dumps(value, ensure_ascii=False))
    return f"{name}={text:.200}{'...' * (len(text) > 200)}"


def without_secrets(text: str) -> str:
    """Takes the user, the password and the query out of each URL, since they may hold a key.

    >>> without_secrets("403 for https://me:pw@host/data?key=abc (twice)")
    '403 for https://host/data (twice)'
    """
    return _QUERY.sub("", _USER_IN_URL.sub("", text))
