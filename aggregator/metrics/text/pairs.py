"""What every text metric starts from: each sample's prediction and references."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array, ids_at
from writer.format.messages import some_of

TASKS, READS = ("text",), ("pred", "target")


@dataclass(frozen=True)
class Pairs:
    """Each sample's prediction and references.

    Where `missing` or `unreferenced` is set, an empty string stands in.
    """

    preds: list[str]
    references: list[list[str]]
    missing: Array
    unreferenced: Array

    @property
    def incomplete(self) -> Array:
        return np.asarray(self.missing | self.unreferenced)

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
    missing = [pred is None or None in target for pred, target in zip(preds, targets, strict=True)]
    return Pairs(
        [pred or "" for pred in preds],
        [[reference or "" for reference in target] or [""] for target in targets],
        np.array(missing, bool),
        np.array([not target for target in targets], bool),
    )


def name_ids(samples: Samples, chosen: Array) -> str:
    """Names the samples where `chosen` is set, for a message: `ids 4, 5 and 12 more`."""
    rows = np.flatnonzero(chosen)
    return f"id{'s' if len(rows) > 1 else ''} {some_of(ids_at(samples.index, rows[:8]), len(rows))}"
