"""What every text metric starts from: each sample's prediction and references."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aggregator.metrics.flags import NO_ANSWER
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.format.arrays import Array

TASKS, READS = ("text",), ("pred", "target")


@dataclass(frozen=True)
class Pairs:
    """Each sample's prediction and references.

    An empty string stands in where the prediction is None (`unanswered`), where a reference is
    None (`missing`), and where the list of references is empty (`unreferenced`).
    """

    preds: list[str]
    references: list[list[str]]
    unanswered: Array
    missing: Array
    unreferenced: Array

    @property
    def incomplete(self) -> Array:
        return np.asarray(self.missing | self.unreferenced)

    @property
    def flags(self) -> Statistics:
        return {NO_ANSWER: self.unanswered, HAS_NAN: self.incomplete}

    @property
    def reference_counts(self) -> Array:
        return np.array([len(references) for references in self.references], np.int64)

    def each(self) -> zip[tuple[str, list[str]]]:
        return zip(self.preds, self.references, strict=True)


def pairs_of(rows: Rows) -> Pairs:
    return rows.shared(Pairs, lambda: _read(rows))


def _read(rows: Rows) -> Pairs:
    preds = rows.values("pred")
    targets = [one if isinstance(one, list) else [one] for one in rows.values("target")]
    return Pairs(
        [pred or "" for pred in preds],
        [[reference or "" for reference in target] or [""] for target in targets],
        np.array([pred is None for pred in preds], bool),
        np.array([None in target for target in targets], bool),
        np.array([not target for target in targets], bool),
    )
