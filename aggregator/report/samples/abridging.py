"""Shortens a long list around the items that matter."""

from __future__ import annotations

import numpy as np

from writer.format.arrays import Array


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
