"""`per=`: computes a metric within each value of a column, and averages with equal weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aggregator.metrics.definition import Outcome, PartValues, Raised, Stopped, Undefined, Value
from aggregator.metrics.groups import Groups, Keys
from aggregator.metrics.samples import Samples
from aggregator.planning.plan import Planned
from writer.format import arrays
from writer.format.arrays import Array, ids_at
from writer.format.messages import some_of
from writer.format.result import Table

Reduce = Callable[[Samples], Value]

# The name of the metric's own value, among those of its parts.
_OWN = ""


def average_over_values(planned: Planned, samples: Samples, reduce: Reduce) -> Value:
    """Leaves out the values for which the metric is undefined. An error in any one is raised."""
    keys, name = samples.parts, str(planned.per)
    assert keys is not None
    sizes = keys.sums()
    present, notes = np.flatnonzero(sizes), list[str]()

    def one(at: int) -> Value:
        return reduce(samples.undivided().take(np.flatnonzero(keys.codes == present[at])))

    if (quick := _all_at_once(planned, samples)) is not None:
        values, note = quick if isinstance(quick, PartValues) else (quick, None)
        by_part, notes = {_OWN: values[present]}, [note] if note else []
    else:
        by_part = _collect(map(reduce, _split(samples, keys)), len(present), notes)
    own, notes = by_part.get(_OWN), [f"For one value at least: {note}" for note in notes]
    if all(np.isnan(values).all() for values in by_part.values()):
        return Undefined(f"It is undefined for every value of {name!r}. {_reason(one(0))}".rstrip())
    means = {part: _mean(values, name) for part, values in by_part.items()}
    value, table = means.pop(_OWN, None), None
    if isinstance(value, Undefined):
        return value
    left_out = np.flatnonzero(
        np.isnan(own if own is not None else [*by_part.values()])
        .reshape(-1, len(present))
        .any(axis=0)
    )
    if keys.values is not None and samples.resampled is None:
        labels = ids_at(keys.values, present) if samples.is_whole else []
        table = _table(name, labels, sizes[present], by_part) if labels else None
        if len(left_out):
            named = some_of(ids_at(keys.values, present[left_out[:3]]), len(left_out))
            notes.insert(
                0,
                f"It is undefined{' in part' * (own is None)} for {len(left_out):,} of "
                f"{len(present):,} values of {name!r}, which are left out: {named}. "
                f"{_reason(one(int(left_out[0])))}".rstrip(),
            )
    return Outcome(value, means, table, " ".join(notes) or None)


def _all_at_once(planned: Planned, samples: Samples) -> Array | PartValues | None:
    if planned.metric.reduce_parts is None:
        return None
    with np.errstate(all="ignore"):
        return planned.metric.reduce_parts(samples, planned.context)


def _split(samples: Samples, keys: Keys) -> Iterator[Samples]:
    (order, groups), plain, drawn = keys.arranged(), samples.undivided(), samples.resampled
    copies = None if drawn is None else np.repeat(np.arange(len(drawn)), drawn.sizes)
    for start, end in zip(groups.starts.tolist(), groups.ends.tolist(), strict=True):
        rows = order[start:end]
        within = None if copies is None else Groups.of_equal(arrays.from_numpy(copies[rows]))
        yield plain.take(rows, within)


def _collect(found: Iterator[Value], count: int, notes: list[str]) -> dict[str, Array]:
    """Lists the numbers by part, with NaN where there is none. The first note joins `notes`."""
    by_part: dict[str, Array] = {}
    for at, value in enumerate(found):
        if isinstance(value, Raised | Stopped):
            raise value
        if isinstance(value, Undefined):
            continue
        outcome = value if isinstance(value, Outcome) else Outcome(value)
        if outcome.note and not notes:
            notes.append(outcome.note)
        own = {} if outcome.value is None else {_OWN: outcome.value}
        for part, number in {**own, **outcome.parts}.items():
            if part not in by_part:
                by_part[part] = np.full(count, np.nan)
            by_part[part][at] = np.nan if isinstance(number, Undefined) else number
    return by_part


def _mean(values: Array, name: str) -> float | Undefined:
    defined = values[~np.isnan(values)]
    return (
        float(defined.mean()) if len(defined) else Undefined(f"It is undefined for every {name!r}.")
    )


def _reason(value: Value) -> str:
    return f"For the first: {value}" if isinstance(value, Undefined) else ""


def _table(name: str, labels: list[Any], sizes: Array, by_part: dict[str, Array]) -> Table:
    columns: Table = {"samples": sizes.tolist()}
    for part, values in by_part.items():
        numbers = [one if math.isfinite(one) else None for one in values.tolist()]
        columns[f"value/{part}" if part else "value"] = numbers
    listed = [list(one) if isinstance(one, tuple) else one for one in labels]
    return {f"{name} (per)" if name in columns else name: listed, **columns}
