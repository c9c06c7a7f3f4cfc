"""Which task a set of columns declares. Names, types and dimensions decide, and values never do.

A head is the columns under one prefix: `age/pred` and `age/target` are the head `age`. Columns
with no prefix are the head "".
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from writer.errors import InputError
from writer.format.column_types import FLOATS, INTEGERS, NUMBERS, ColumnType, describe, unnest

DeclaredTask: TypeAlias = str | Mapping[str, str] | None

_LABELS = INTEGERS | {"bool"}
_OUTPUTS = ("logits", "probs", "pred")


@dataclass(frozen=True)
class Head:
    columns: Mapping[str, ColumnType]

    def has(self, name: str, leaves: set[str], *depths: int) -> bool:
        """Whether the column holds such values, in one of `depths` lists (any, if none)."""
        if name not in self.columns:
            return False
        leaf, depth = unnest(self.columns[name])
        if leaf == "null":  # only None or empty lists so far, which may yet turn out to fit
            return depth <= max(depths, default=depth)
        kind = leaf if isinstance(leaf, str) else "dict"
        return kind in leaves and (not depths or depth in depths)

    def has_scores(self, *depths: int) -> bool:
        return self.has("logits" if "logits" in self.columns else "probs", NUMBERS, *depths)

    def classifies(self, labels: set[str], score_depths: tuple[int, ...], *depths: int) -> bool:
        """Whether there are targets, and scores or labels or both, and all of them fit."""
        given = {name for name in _OUTPUTS if name in self.columns}
        return (
            bool(given)
            and self.has("target", labels, *depths)
            and (given == {"pred"} or self.has_scores(*score_depths))
            and ("pred" not in given or self.has("pred", labels, *depths))
        )

    def pairs(self, leaves: set[str], *depths: int) -> bool:
        return self.has("pred", leaves, *depths) and self.has("target", leaves, *depths)


@dataclass(frozen=True)
class Task:
    """`fits` accepts columns for a declared task. `implied_by` needs no declaration."""

    needs: str
    fits: Callable[[Head], bool]
    implied_by: Callable[[Head], bool] = lambda head: False


TASKS = {
    "classification": Task(
        "logits or probs [B, C] or [B], or integer pred [B], and integer target [B]",
        lambda head: head.classifies(NUMBERS, (0, 1), 0, 1),
        lambda head: head.classifies(_LABELS, (0, 1), 0),
    ),
    "multilabel": Task(
        "logits, probs or 0/1 pred [B, C], and target [B, C]",
        lambda head: head.classifies(NUMBERS, (1,), 1),
    ),
    "tokens": Task(
        "logits [B, T, C] or integer pred [B, T], and integer target [B, T]",
        lambda head: head.classifies(_LABELS, (2,), 1),
    ),
    "regression": Task(
        "numeric pred and target of one shape",
        lambda head: head.pairs(NUMBERS),
        lambda head: head.pairs(FLOATS),
    ),
}


def check_declared(task: object) -> None:
    if task is None:
        return
    for name in task.values() if isinstance(task, Mapping) else [task]:
        if not isinstance(name, str) or (name not in TASKS and name != "none"):
            nearest = difflib.get_close_matches(str(name), TASKS, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(
                f"Unknown task {name!r}.{hint} The tasks are {', '.join(TASKS)} and none."
            )


def resolve_tasks(columns: Mapping[str, ColumnType], declared: DeclaredTask) -> dict[str, str]:
    """Each head's task. Raises `InputError` where the columns could mean two things, or none."""
    grouped: dict[str, dict[str, ColumnType]] = {}
    for name, column_type in columns.items():
        prefix, _, last = name.rpartition("/")
        grouped.setdefault(prefix, {})[last] = column_type
    heads = {prefix: Head(group) for prefix, group in grouped.items()}
    scored = [prefix for prefix, head in heads.items() if _has_output_and_target(head)]
    if isinstance(declared, str):
        fitting = [
            p for p, head in heads.items() if declared in TASKS and TASKS[declared].fits(head)
        ]
        declared = dict.fromkeys([*scored, *fitting] or [""], declared)
    tasks = dict(declared or {})
    for prefix, task in tasks.items():
        head = heads.get(prefix, Head({}))
        if task != "none" and not TASKS[task].fits(head):
            raise InputError(
                f"task={task!r} needs {TASKS[task].needs}, but got {_describe(prefix, head)}."
            )
    for prefix, head in heads.items():
        if prefix not in tasks and (implied := _implied_task(prefix, head)):
            tasks[prefix] = implied
    return {prefix: task for prefix, task in tasks.items() if task != "none"}


def _has_output_and_target(head: Head) -> bool:
    return "target" in head.columns and any(name in head.columns for name in _OUTPUTS)


def _implied_task(prefix: str, head: Head) -> str | None:
    implied = [name for name, task in TASKS.items() if task.implied_by(head)]
    if len(implied) == 1:
        return implied[0]
    if not _has_output_and_target(head):
        return None
    choices = [f"{name!r} ({task.needs})" for name, task in TASKS.items() if task.fits(head)]
    choices.append("'none' (only store the columns)")
    argument = f"task={{{prefix!r}: ...}}" if prefix else "task="
    raise InputError(
        f"The task is ambiguous for {_describe(prefix, head)}. Pass {argument} to Writer, with "
        f"{' or '.join(choices)}."
    )


def _describe(prefix: str, head: Head) -> str:
    start = f"{prefix}/" if prefix else ""
    listed = (f"'{start}{name}' {describe(kind)}" for name, kind in head.columns.items())
    return ", ".join(listed) or f"no columns{f' under {prefix!r}' if prefix else ''}"
