"""Checks the number of distinct samples against the size that the writers declared."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array, ids_at
from writer.format.messages import some_of

_SHOWN = 8


def check_coverage(index: pa.Array, samples: int, size: int | None, repeats: int) -> str | None:
    """Checks that there are exactly `size` samples, and returns a warning if that is unknown.

    `index` holds every logged id. Raises `EvaluationFailed`.
    """
    if samples == size:
        return None
    ids = _distinct(arrays.to_numpy(index)) if pa.types.is_integer(index.type) else None
    if size is None:
        return f"size=None, so lost samples cannot be ruled out.{_describe_gaps(ids)}"
    found = f"Found {samples:,} distinct samples, but size={size:,} was declared."
    outside = None if ids is None else ids[(ids < 0) | (ids >= size)]
    if samples > size:
        which = _first_ids(index)
        if outside is not None:
            which = (
                f"Ids outside 0 to {size - 1}: {some_of(outside[:_SHOWN].tolist(), len(outside))}."
            )
        raise EvaluationFailed(
            f"{found} {which} Pass size=len(dataset), not a rank's share or a count of batches."
        )
    if ids is not None and outside is not None and not len(outside):
        which = f"Missing ids: {some_of(_absent(ids, -1, size), size - samples)}."
    else:
        which = f"The ids do not count from 0, so the missing cannot be named. {_first_ids(index)}"
    cause = (
        "The likely cause is drop_last=True in the loader or sampler, or a loop that ends early. "
        "If a sampler takes only part of the dataset, declare its size (sizes= in WriterCallback)."
    )
    if repeats >= size - samples:
        cause += (
            f" {repeats:,} rows were repeats, so check also that the index is each sample's "
            "position in the whole dataset, not a per-rank counter or a position in a Subset."
        )
    raise EvaluationFailed(f"{found} {which} {cause}")


def _distinct(ids: Array) -> Array:
    ordered = np.sort(ids)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _first_ids(index: pa.Array) -> str:
    return f"Ids seen include {some_of(ids_at(index, np.arange(min(3, len(index)))))}."


def _describe_gaps(ids: Array | None) -> str:
    if ids is None or not len(ids):
        return ""
    first, last = int(ids[0]), int(ids[-1])
    gaps = last - first + 1 - len(ids)
    if not gaps:
        return f" The ids run from {first} to {last} with no gaps."
    absent = some_of(_absent(ids[1:], first, last), gaps)
    return f" Between {first} and {last} there are gaps at {absent}."


def _absent(ids: Array, after: int, before: int) -> list[int]:
    """The first few integers between the bounds that the sorted `ids` lack."""
    starts, ends = np.append(after, ids), np.append(ids, before)
    absent: list[int] = []
    for gap in np.flatnonzero(ends - 1 > starts)[:_SHOWN]:
        absent.extend(range(int(starts[gap]) + 1, int(ends[gap]))[:_SHOWN])
    return absent[:_SHOWN]
