"""How the files name a metric that a job holds as an object, and how that reaches its aggregator.

A marker names it as `<job>:f1#<token>`. The token is one Writer's, and only the job's own
aggregator is told what it stands for. Any other lists `f1` in its result's `left_to_job`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from writer.format.metric_names import NAME_OPTION, with_options, without_options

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
