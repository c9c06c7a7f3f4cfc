"""Which task a set of columns declares. Names, types and dimensions decide, and values never do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from writer.errors import InputError
from writer.format.column_types import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    ColumnType,
    describe,
    fields_of,
    is_undecided,
    unnest,
)
from writer.format.columns import CLASS_SCORES, OUTPUTS, join_name, split_name
from writer.format.messages import some_of, suggest

DeclaredTask: TypeAlias = str | Mapping[str, str] | None

_LABELS = INTEGERS | {"bool"}
_BOX_3D = {"translation", "size", "detection_name"}


@dataclass(frozen=True)
class Head:
    """The types of the columns that share a prefix, with the tests that tasks make of them."""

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
        given = {name for name in OUTPUTS if name in self.columns}
        return (
            bool(given)
            and self.has("target", labels, *depths)
            and (given == {"pred"} or self.has_scores(*score_depths))
            and ("pred" not in given or self.has("pred", labels, *depths))
        )

    def has_boxes(self, name: str, keys: set[str], depth: int) -> bool:
        """Whether the column holds dicts that have these keys, or only images with no objects."""
        found = self.keys(name) - {"image_id"}
        return self.has(name, {"dict"}, depth) and (not found or keys <= found)

    def keys(self, name: str) -> set[str]:
        return set(fields_of(unnest(self.columns.get(name, "null"))[0]))

    def detects(self, keys: set[str], score: str, depth: int) -> bool:
        """Whether the columns hold scored detections with these keys.

        `target` may be left out, since a ground-truth file can stand in for it.
        """
        targets_fit = "target" not in self.columns or self.has_boxes("target", keys, depth)
        return self.has_boxes("pred", {*keys, score}, depth) and targets_fit

    def pairs(self, leaves: set[str], *depths: int) -> bool:
        return self.has("pred", leaves, *depths) and self.has("target", leaves, *depths)


@dataclass(frozen=True)
class Task:
    """The tests that say whether a head's columns belong to one task.

    `fits` accepts columns for a declared task. `implied_by` needs no declaration.

    `resembles` tells columns that were meant for it, so that a slip gets its fix and not silence.
    """

    needs: str
    fits: Callable[[Head], bool]
    implied_by: Callable[[Head], bool] = lambda head: False
    resembles: Callable[[Head], bool] = lambda head: False


def _names_classes(head: Head) -> bool:
    # Nothing says which name a score belongs to.
    return head.pairs({"string"}, 0) and head.columns.keys().isdisjoint(CLASS_SCORES)


def _is_text(head: Head) -> bool:
    return head.has("pred", {"string"}, 0) and head.has("target", {"string"}, 0, 1)


def _is_tagging(head: Head) -> bool:
    return head.pairs({"string"}, 1)


def _is_detection(head: Head) -> bool:
    return any(head.detects({shapes, "labels"}, "scores", 0) for shapes in ("boxes", "masks"))


def _is_retrieval(head: Head) -> bool:
    one_row_a_document = head.has("scores", NUMBERS, 0) and head.has("relevance", NUMBERS, 0)
    return one_row_a_document or (
        head.has("ids", INTEGERS | {"string"}, 1)
        and head.has("scores", NUMBERS, 1)
        and head.has("relevance", NUMBERS | {"dict"}, 1)
    )


TASKS = {
    "classification": Task(
        "logits or probs [B, C] or [B], or integer pred [B], and integer target [B]; or class "
        "names as pred and target, with no scores",
        lambda head: head.classifies(NUMBERS, (0, 1), 0, 1) or _names_classes(head),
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
    "text": Task(
        "string pred, and as target a string or a list of them",
        _is_text,
        _is_text,
        lambda head: head.columns.get("pred") == "string" and "target" in head.columns,
    ),
    "tagging": Task("lists of string tags as pred and target", _is_tagging, _is_tagging),
    "segmentation": Task(
        "integer label maps as pred and target",
        lambda head: head.pairs(_LABELS, 1, 2, 3, 4),
    ),
    "detection": Task(
        "a dict a sample as pred, with boxes or masks, labels and scores, and as target the same "
        "without scores",
        _is_detection,
        _is_detection,
        lambda head: "boxes" in head.keys("pred"),
    ),
    "detection3d": Task(
        "a list of boxes a sample as pred, each a dict with translation, size, rotation or yaw, "
        "detection_name and detection_score, and as target the same without the score",
        lambda head: head.detects(_BOX_3D, "detection_score", 1),
    ),
    "retrieval": Task(
        "ids [B, K], scores [B, K] and relevance, a dict a query from id to grade; or scores [B] "
        "and relevance [B], with (query, document) as the index",
        _is_retrieval,
        _is_retrieval,
        lambda head: {"scores", "relevance"} <= head.columns.keys(),
    ),
}
_OTHER_NAMES = {
    **dict.fromkeys(("binary", "multiclass", "multiple_choice"), "classification"),
    **dict.fromkeys(
        ("summarization", "summarisation", "translation", "asr", "speech", "qa"), "text"
    ),
    "ner": "tagging",
    "coco": "detection",
    "nuscenes": "detection3d",
    "ranking": "retrieval",
}


def check_declared(task: object) -> None:
    if task is None:
        return
    for name in task.values() if isinstance(task, Mapping) else [task]:
        if not isinstance(name, str) or (name not in TASKS and name != "none"):
            hint = suggest(str(name), TASKS, _OTHER_NAMES)
            raise InputError(
                f"Unknown task {name!r}.{hint} The tasks are {', '.join(TASKS)} and none."
            )


def resolve_tasks(columns: Mapping[str, ColumnType], declared: DeclaredTask) -> dict[str, str]:
    """Each head's task. Raises `InputError` where the columns could mean two things, or none."""
    grouped: dict[str, dict[str, ColumnType]] = {}
    for name, column_type in columns.items():
        prefix, last = split_name(name)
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
    return "target" in head.columns and any(name in head.columns for name in OUTPUTS)


def _implied_task(prefix: str, head: Head) -> str | None:
    implied = [name for name, task in TASKS.items() if task.implied_by(head)]
    if any(is_undecided(head.columns[name]) for name in OUTPUTS if name in head.columns):
        # With no answer so far, only the targets can tell.
        return implied[0] if len(implied) == 1 and "target" in head.columns else None
    if len(implied) == 1:
        return implied[0]
    argument = f"task={{{prefix!r}: ...}}" if prefix else "task="
    if meant := [name for name, task in TASKS.items() if task.resembles(head)]:
        raise InputError(
            f"The task {meant[0]!r} needs {TASKS[meant[0]].needs}, but got "
            f"{_describe(prefix, head)}. To only store the columns, pass {argument} to Writer, "
            "with 'none'."
        )
    if not _has_output_and_target(head):
        return None
    choices = [f"{name!r} ({task.needs})" for name, task in TASKS.items() if task.fits(head)]
    choices.append("'none' (only store the columns)")
    raise InputError(
        f"The task is ambiguous for {_describe(prefix, head)}. Pass {argument} to Writer, with "
        f"{' or '.join(choices)}."
    )


def _describe(prefix: str, head: Head) -> str:
    listed = []
    for name, kind in head.columns.items():
        keys = f" (keys {some_of(sorted(head.keys(name)))})" if head.keys(name) else ""
        listed.append(f"'{join_name(prefix, name)}' {describe(kind)}{keys}")
    return ", ".join(listed) or f"no columns{f' under {prefix!r}' if prefix else ''}"
