"""An ordered list of samples, whose cards are built a page at a time for static/listing.js."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aggregator.analysis.rescore import Rescorer
from aggregator.report.samples.cards import render_samples
from writer.format.arrays import Array

PAGE = 20


class Rows(NamedTuple):
    """One evaluation's rows in a list, and their own values of its measure."""

    rescorer: Rescorer
    positions: Array
    values: Array | None = None


@dataclass
class Listing:
    """Has one side, or A and B. `said` goes with each page, and so do the pages of `others`."""

    sides: Sequence[Rows]
    measure: str | None = None
    said: dict[str, Any] = field(default_factory=dict)
    others: dict[str, Listing] = field(default_factory=dict)

    def page(self, start: int = 0) -> dict[str, Any]:
        part = slice(start, start + PAGE)
        sides = [
            render_samples(
                rescorer,
                rescorer.settings,
                positions[part],
                self.measure,
                None if values is None else values[part],
            )["rows"]
            for rescorer, positions, values in self.sides
        ]
        return {
            **self.said,
            **{name: other.page(start) for name, other in self.others.items()},
            "measure": self.measure,
            "total": len(self.sides[0].positions),
            "entries": [{"cards": cards} for cards in zip(*sides, strict=True)],
        }
