"""How the files name a metric that a job holds as an object, and how that reaches its aggregator.

A marker names it as `<job>:f1#<token>`. The token is one Writer's, and only the job's own
aggregator is told what it stands for. Any other publishes a null under `<job>:f1`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from writer.format.metric_names import NAME_OPTION, with_options, without_options
from writer.format.result import Published, Result

PREFIX = "<job>:"
# It begins the `code` in the recipe of such a metric.
CODE_PREFIX = "job-"
_TOKEN = re.compile(r"#[0-9a-f]+(?=\(|$)")


class PickledMetric(Struct, frozen=True):
    """One object, what it calls itself, and the common options that were given beside it."""

    label: str
    options: dict[str, str]
    data: bytes

    def text(self, token: str = "") -> str:
        """Its text in a marker. A later run may give one name to another object."""
        label = "named" if NAME_OPTION in self.options else self.label
        return with_options(f"{PREFIX}{label}{token and '#'}{token}", self.options)


class Message(Struct, frozen=True):
    """A line from a job to its aggregator: an attempt to wait for, and its objects by their text.

    `path` is the job's `sys.path`. `reply` is sent back once the objects have been applied.
    With `is_given_up`, the aggregator need not wait for the attempt after all.
    """

    attempt: str
    objects: dict[str, PickledMetric] = {}
    path: list[str] = []
    reply: str | None = None
    is_given_up: bool = False


class TrainerFunction(NamedTuple):
    """A Trainer's `compute_metrics`, and the class of its argument.

    Each field of that argument is a column. A tuple's parts are the columns `<field>/tuple:0` and
    so on, and likewise with `list:` and `dict:`.
    """

    function: Callable[[Any], Mapping[str, Any]]
    argument: type


TRAINER_METRIC = "compute_metrics"
TRAINER_COLUMNS = ("predictions", "label_ids", "inputs", "losses")


def is_from_job(text: str) -> bool:
    return text.startswith(PREFIX)


def without_token(text: str) -> str:
    return _TOKEN.sub("", text, count=1) if is_from_job(text) else text


def given_name(text: str) -> str | None:
    """The name that `metrics={name: metric}` gave, if any."""
    return without_options(text, [NAME_OPTION])[1].get(NAME_OPTION)


def name_of(text: str) -> str:
    """The name under which a metric is reported, as far as its text tells."""
    return given_name(text) or without_token(text).removeprefix(PREFIX)


def without_stand_ins(result: Result) -> Result:
    """Drops the nulls that another aggregator published in place of the job's metrics."""
    return dataclasses.replace(result, **join_by_metric(result))


def with_job_metrics(result: Result) -> Result | None:
    """Returns the result as a job that has objects should see it, or None if it must wait."""
    if lacks_job_metrics(result):
        return None
    return result if result.cleaned else without_stand_ins(result)


def join_by_metric(*records: Published | Result) -> dict[str, Any]:
    """Joins the fields that have an entry for each metric, less those nulls. The last one wins."""
    return {
        field: {
            key: value
            for record in records
            for key, value in getattr(record, field).items()
            if not is_from_job(key)
        }
        for field in ("metrics", "notes", "tables", "recipes")
    }


def lacks_job_metrics(published: Published | Result) -> bool:
    """Tells whether another aggregator was first, and the job's own has yet to add its metrics."""
    codes = (recipe.code or "" for recipe in published.recipes.values() if recipe)
    return (
        not published.cleaned
        and any(map(is_from_job, published.metrics))
        and not any(code.startswith(CODE_PREFIX) for code in codes)
    )
