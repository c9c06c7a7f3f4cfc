"""Checks the number of distinct samples against the size that the writers declared."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.pipeline.kept_rows import SHOWN, IdRange, KeptRows, SomeIds
from writer.errors import EvaluationFailed
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.columns import INDEX
from writer.format.messages import some_of


class _Span(NamedTuple):
    """A range of integer ids: its ends, the first that it lacks, and those outside the size."""

    first: int
    last: int
    absent: list[int]
    outside: SomeIds


def check_coverage(rows: KeptRows, size: int | None, index_type: pa.DataType) -> str | None:
    """Checks that there are exactly `size` samples, and returns a warning if that is unknown.

    Raises `EvaluationFailed`.
    """
    samples, _, repeats = rows.counts
    if samples == size:
        return None
    are_integers = pa.types.is_integer(index_type)
    spans = [one for one in rows.each(partial(_span_of, size)) if one] if are_integers else []
    if size is None:
        return f"size=None, so lost samples cannot be ruled out.{_describe_gaps(spans, samples)}"
    found = f"Found {samples:,} distinct samples, but size={size:,} was declared."
    outside = SomeIds.joined(span.outside for span in spans)
    seen = f"Ids seen include {some_of(rows.first_ids)}."
    if samples > size:
        which = f"Ids outside 0 to {size - 1}: {outside}." if are_integers else seen
        raise EvaluationFailed(
            f"{found} {which} Pass size=len(dataset), not a rank's share or a count of batches."
        )
    if are_integers and not outside.total:
        which = f"Missing ids: {some_of(_absent(spans, 0, size), size - samples)}."
    else:
        which = f"The ids do not count from 0, so the missing cannot be named. {seen}"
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


def _span_of(size: int | None, id_range: IdRange) -> _Span | None:
    ordered = arrays.to_numpy(id_range.of_kept(INDEX))
    if not len(ordered):
        return None
    ids = np.compress(np.append(True, ordered[1:] != ordered[:-1]), ordered)
    outside = ids[:0] if size is None else ids[(ids < 0) | (ids >= size)]
    named = SomeIds(len(outside), outside[:SHOWN].tolist())
    return _Span(int(ids[0]), int(ids[-1]), _gaps_in(ids), named)


def _gaps_in(ids: Array) -> list[int]:
    gaps = np.flatnonzero(ids[1:] - 1 > ids[:-1])[:SHOWN]
    return [one for at in gaps for one in range(int(ids[at]) + 1, int(ids[at + 1]))[:SHOWN]][:SHOWN]


def _describe_gaps(spans: Sequence[_Span], samples: int) -> str:
    if not spans:
        return ""
    first, last = spans[0].first, spans[-1].last
    gaps = last - first + 1 - samples
    if not gaps:
        return f" The ids run from {first} to {last} with no gaps."
    absent = some_of(_absent(spans, first, last), gaps)
    return f" Between {first} and {last} there are gaps at {absent}."


def _absent(spans: Sequence[_Span], start: int, stop: int) -> list[int]:
    """The first few integers from `start` up to `stop` that no span has."""
    absent: list[int] = []
    for span in spans:
        absent += [*range(start, span.first)[:SHOWN], *span.absent]
        start = span.last + 1
    return [*absent, *range(start, stop)[:SHOWN]][:SHOWN]
