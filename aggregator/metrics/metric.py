"""A metric is two pure functions.

`statistics` turns a shard's rows into small values for each sample. `reduce` turns the
deduplicated, index-ordered table of those into the answer. If a sample's statistics depend on that
sample alone, the answer has the same bits for any world size, batch size and arrival order.

    Metric(
        "mae",
        statistics=lambda rows, context: {"error": abs(rows.array("pred") - rows.array("target"))},
        reduce=lambda samples, context: samples.mean("error"),
    )
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from aggregator.metrics.definition import (
    Context,
    Directions,
    Option,
    Outcome,
    PartValues,
    SampleValues,
    as_directions,
)
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.format.arrays import Array


@dataclass(frozen=True)
class Metric:
    """Defines a metric by its per-sample `statistics` and their `reduce` to one answer."""

    name: str
    statistics: Callable[[Rows, Context], Statistics]
    reduce: Callable[[Samples, Context], float | Outcome]
    # With no tasks, it applies to each head that has a needed column, or else to the whole.
    tasks: Sequence[str] = ()
    # The columns that `statistics` may read. None is all of them.
    reads: Sequence[str] | None = None
    # At least one of these columns must have been logged.
    needs_one_of: Sequence[str] = ()
    options: Mapping[str, Option] = field(default_factory=dict)
    # Whether `reduce` honours `samples.weight`. If not, a weighted evaluation gets null.
    weighted: bool = True
    summary: str = ""
    # The distributions that it needs, and the extra of Gatherless that installs them.
    libraries: Sequence[str] = ()
    extra: str | None = None
    # A name that asks for this metric together with others, as `coco` asks for twelve.
    group: str | None = None
    # A quicker way to every value of `samples.parts` at once, with NaN where there is none. It
    # returns None for data that it does not handle, and `reduce` is then called on each part.
    reduce_parts: Callable[[Samples, Context], Array | PartValues | None] | None = field(
        default=None, kw_only=True
    )
    # Every sample's own value at once, or None for data that it does not handle. It orders the
    # worst samples, and gives a mean Wilson's interval and an exact paired test.
    per_sample: Callable[[Samples, Context], SampleValues | None] | None = field(
        default=None, kw_only=True
    )
    # Counts each sample's errors, such as wrong pixels. Of equal values, more errors are worse.
    errors: Callable[[Samples, Context], Array] | None = field(default=None, kw_only=True)
    # Whether it gives a table and no number.
    is_table: bool = field(default=False, kw_only=True)
    # For a user's metric, a fingerprint of its code.
    code: str | None = None
    # With None, the words of its name decide, or for `mean:` and its kind those of the column's.
    higher_is_better: bool | Directions | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        as_directions(self.higher_is_better)

    @property
    def is_users(self) -> bool:
        """Whether it is a user's, which is called from one thread and never from the pool."""
        return self.code is not None
