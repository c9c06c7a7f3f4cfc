"""How a layout records class scores whose number differs by sample, as in multiple choice.

Scores that are logged as a list may vary in length. `classes` then has the longest under the
column's name, and the shortest under `<name>/fewest`. Once the two differ, the head's task is
stored as `multiple_choice`, so that a reader which cannot pad the rows does not score them.
"""

from __future__ import annotations

from collections.abc import Mapping

from writer.format.columns import head_of, join_name

_PLAIN, _VARYING = "classification", "multiple_choice"


def fewest_of(column: str) -> str:
    """The key in `classes` that says that the column's rows may vary in length."""
    return join_name(column, "fewest")


def varying_columns(classes: Mapping[str, int]) -> list[str]:
    return [name for name, most in classes.items() if classes.get(fewest_of(name), most) < most]


def tasks_to_store(tasks: Mapping[str, str], classes: Mapping[str, int]) -> dict[str, str]:
    heads = set(map(head_of, varying_columns(classes)))
    return {h: _VARYING if h in heads and task == _PLAIN else task for h, task in tasks.items()}


def tasks_to_score(stored: Mapping[str, str]) -> dict[str, str]:
    return {head: _PLAIN if task == _VARYING else task for head, task in stored.items()}
