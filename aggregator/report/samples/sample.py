"""What a view is given and returns, and how views write numbers, names and long lists."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.format.arrays import Array

# What static/samples/ draws. `kind` names the function there, `rule` says how errors are
# marked in every sample, and `note` is about this one.
View: TypeAlias = dict[str, Any]

MATCHED, MISSED, FALSE, IGNORED = "matched", "missed", "false", "ignored"
NAN_REASON = "It has NaN or missing values."
NO_ANSWER_REASON = "It has no answer, which counts as a wrong one."


@dataclass
class Sample:
    """One head of one sample, with the context that its metrics were computed in.

    `rows` is one row, or all of a query's. `image` is the pixels of the first image that was
    logged, and `words` are the spare columns that hold a list of strings. A view that shows either
    adds its column to `used`.
    """

    rows: Rows
    context: Context
    image: tuple[str, Array] | None = None
    words: dict[str, list[str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)


def sentences(*parts: str | None) -> str:
    """Joins the sentences that are not empty."""
    return " ".join(filter(None, parts))


def require_numbers(statistics: Statistics) -> None:
    """Raises `Undefined` where a metric found NaN, since it then judges nothing right or wrong."""
    if HAS_NAN in statistics and statistics[HAS_NAN].any():
        raise Undefined(NAN_REASON)


def exact(number: Any) -> str:
    """The shortest text that tells a NumPy number from every other of its type."""
    return str(number).removesuffix(".0")


def rounded_apart(numbers: Iterable[float], *also_from: float) -> list[str]:
    """Rounds each number to three digits, or to as many as tell it from the others."""
    values = [float(one) for one in numbers]
    distinct = np.unique([*values, *also_from]).tolist()
    texts = {}
    for at, value in enumerate(distinct):
        neighbours = distinct[max(at - 1, 0) : at] + distinct[at + 1 : at + 2]
        least = max(3, len(f"{abs(value):.0f}")) if abs(value) < 1e9 else 3
        for digits in range(least, 18):
            texts[value] = f"{value:.{digits}g}"
            if all(f"{other:.{digits}g}" != texts[value] for other in neighbours):
                break
    return [texts.get(value, "nan") for value in values]


def abridge(matters: Array, *, whole: int, around: int, most: int) -> list[int | slice]:
    """Returns the positions to show, with a slice for each stretch that is left out.

    A list of up to `whole` items stays whole. Of a longer one there stay the first `most` items
    that matter, each with `around` neighbours on both sides, or its start if none matters.
    """
    size, chosen = len(matters), np.flatnonzero(matters)
    near = (chosen[:most, None] + np.arange(-around, around + 1)).ravel()
    if size <= whole or not len(chosen):
        near = np.arange(min(size, whole))
    found: list[int | slice] = []
    end = 0
    for at in [*np.unique(near[(near >= 0) & (near < size)]).tolist(), size]:
        if at - end == 1:  # a note on one item would be longer than the item
            found.append(end)
        elif at > end:
            found.append(slice(end, at))
        found.append(at)
        end = at + 1
    return found[:-1]


def left_out(marked: Array, what: str = "marked") -> str:
    """Says how many items a stretch has, and how many of them would have been marked."""
    count = np.count_nonzero(marked)
    return f"… {len(marked):,} more{f', {count:,} {what}' if count else ''} …"


def clipped(text: str, most: int = 80) -> str:
    """Drops the middle of a long text, since names often differ only at one end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"
