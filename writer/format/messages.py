"""Puts lists of ids and ranks into words, for errors and notes."""

from __future__ import annotations

from collections.abc import Sequence


def some_of(items: Sequence[object], total: int | None = None, shown: int = 8) -> str:
    """The first few items, for a message: `4, 5, 6 and 12 more`."""
    listed = ", ".join(repr(item) for item in items[:shown])
    left = (len(items) if total is None else total) - min(shown, len(items))
    return f"{listed} and {left:,} more" if left > 0 else listed


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {some_of(ranks)}"
