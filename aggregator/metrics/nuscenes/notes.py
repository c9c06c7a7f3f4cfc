"""Says which of the benchmark's filters, fields and classes the data did not have."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aggregator.metrics.definition import Context
from aggregator.metrics.nuscenes.rules import CLASSES
from aggregator.metrics.samples import Samples
from writer.format.arrays import ids_at
from writer.format.column_types import fields_of, unnest
from writer.format.messages import some_of

_OPTIONAL = {
    "pred": ("velocity", "attribute_name"),
    "target": ("velocity", "attribute_name", "num_pts"),
}


def facts(samples: Samples, context: Context) -> Iterator[str]:
    if len(unranged := np.flatnonzero(samples["unranged"])):
        ids = some_of(ids_at(samples.index, unranged[:3]), len(unranged))
        yield f"No range filter was applied to {ids}: log each sample's ego_translation."
    if samples["needs_racks"].any():
        yield "No bike_racks were given, so cycles parked in one count."
    for column, keys in _OPTIONAL.items():
        have = fields_of(unnest(context.columns.get(column, "null"))[0])
        if have and (lacking := [key for key in keys if key not in have]):
            yield f"No box in {column} has {' or '.join(lacking)}."
    targets = samples["targets"].sum(axis=0)
    if not targets.any() and samples["logged_targets"].any():
        yield "Every target was filtered out."
    elif absent := [name for name, count in zip(CLASSES, targets, strict=True) if not count]:
        yield f"A class with no target has AP 0 and errors of 1: {', '.join(absent)}."
