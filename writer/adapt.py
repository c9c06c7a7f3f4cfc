"""The two columns whose natural form has no one type, rewritten into a form that has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def adapt(name: str, values: Sequence[Any]) -> Sequence[Any]:
    column = name.rpartition("/")[2]
    if column == "relevance" and all(isinstance(one, Mapping) for one in values):
        # The keys are documents, far too many to be a struct's fields.
        return [[{"id": key, "grade": grade} for key, grade in one.items()] for one in values]
    if column == "target" and any(isinstance(one, list | tuple) for one in values):
        return [
            [one] if isinstance(one, str) else one for one in values
        ]  # one reference or several
    return values
