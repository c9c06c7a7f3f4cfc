"""Offers the right spelling of a metric's name."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONG_NAME = 7


def suggest_metric(word: str, valid: Iterable[str]) -> str:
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
