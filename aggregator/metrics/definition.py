"""What a metric is given, what it returns and what it raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from writer.errors import EvaluationFailed, InputError
from writer.format.arrays import Array
from writer.format.column_types import ColumnType
from writer.format.result import Table


class Undefined(Exception):
    """The metric has no value on this data. It is reported as null, with this reason."""

    @staticmethod
    def from_error(error: Exception) -> Undefined:
        if isinstance(error, Undefined):
            return type(error)(str(error))  # a fresh one, whose traceback holds no shard alive
        if isinstance(error, InputError):
            return Raised(str(error))
        return Raised(f"The metric raised {type(error).__name__}: {error}")


class Raised(Undefined):
    """The metric's code or one of its files is at fault, so the next run tries it again."""


class Stopped(Undefined):
    """A user's metric hung or crashed. It is not tried again unasked, as that could be costly."""


class BadGrouping(EvaluationFailed):
    """The column that `group=` or `per=` names is missing, or does not divide the rows soundly."""


class BadData(Exception):
    """A logged value is impossible for its task, so the whole evaluation fails."""


@dataclass(frozen=True)
class Outcome:
    """More than one number. Each part is reported as `<metric>/<part>`."""

    value: float | None = None
    parts: Mapping[str, float | Undefined] = field(default_factory=dict)
    table: Table | None = None
    note: str | None = None
    signature: str | None = None  # how the reference library says that it is to be cited


class SampleValues(NamedTuple):
    """Each sample's own value of a metric, with NaN where it has none.

    With `counts`, the metric is the mean of the values, each counted so many times and weighted.
    If `is_grouped`, an id's draws or a query's documents have one value, at the first of them.
    """

    values: Array
    counts: Array | None = None
    is_grouped: bool = False


class PartValues(NamedTuple):
    """A metric for each value of `per=`, and the note of the first that has one."""

    values: Array
    note: str | None = None


Value: TypeAlias = float | Undefined | Outcome

# Whether higher is better, by the name of a part. "" is the metric itself, and the parts that are
# not named. None says that neither end is better, as for a threshold.
Directions: TypeAlias = Mapping[str, bool | None]
NO_DIRECTION: Directions = {"": None}


def as_directions(higher_is_better: bool | Directions | None) -> Directions:
    """Reads what a metric or a scorer declares, which may be nothing. Raises `InputError`."""
    if higher_is_better is None or isinstance(higher_is_better, bool):
        return {} if higher_is_better is None else {"": higher_is_better}
    if isinstance(higher_is_better, Mapping) and all(
        isinstance(name, str) and isinstance(one, bool | None)
        for name, one in higher_is_better.items()
    ):
        return dict(higher_is_better)
    raise InputError(
        "higher_is_better must be True, False, None or a dict from names to those, but is "
        f"{higher_is_better!r}."
    )


@dataclass(frozen=True)
class Context:
    """What both functions may read. Column names are relative to the head."""

    task: str | None
    head: str
    columns: Mapping[str, ColumnType]
    classes: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    class_names: Mapping[int, str] = field(default_factory=dict)
    ground_truth: Path | None = None
    # Whether some samples have fewer scores than `classes`, as in multiple choice.
    choices_vary: bool = False

    def class_name(self, label: int) -> str:
        return self.class_names.get(label, str(label))


@dataclass(frozen=True)
class Option:
    """A setting that is written in a metric's name: `ece(bins=10)`, or `k` in `accuracy@5`."""

    kind: type
    default: Any = None
    choices: Sequence[Any] = ()
    minimum: float | None = None
    maximum: float | None = None
    # Metrics share statistics unless they differ in an option that `statistics` reads.
    reduce_only: bool = False
    # It says what the logged values mean, so one metric's choice holds for the head's others.
    describes_data: bool = False
    # An option that it leaves unused, so that a name with both is refused.
    replaces: str | None = field(default=None, kw_only=True)
    # The other option and its choice that alone read it. With any other it keeps its default.
    only_with: tuple[str, Any] | None = field(default=None, kw_only=True)
    # The distribution that a choice needs. The extra that installs it has the choice's name.
    libraries: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
