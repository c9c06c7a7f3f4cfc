"""Reads scores and labels for classification, multilabel and tokens, in one checked form."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.classification.ignoring import IGNORED
from aggregator.metrics.classification.items import UNKNOWN, Items
from aggregator.metrics.classification.lookalikes import caveats_of
from aggregator.metrics.definition import Context
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.format import arrays, column_types
from writer.format.arrays import Array, owner_of, sum_by_row
from writer.format.columns import IGNORED_LABEL

SINGLE_LABEL = ("classification", "tokens")
LABELLED = (*SINGLE_LABEL, "multilabel")
SCORES = ("logits", "probs")
READS = (*SCORES, "pred", "target")

_IGNORING = f"Only a target of {IGNORED_LABEL} is ignored."
_PROBABILITY_ROUNDING = 1e-3
_HALF_PRECISION_ROUNDING = 1e-2


def class_count(context: Context) -> int | None:
    """The number of classes, or None where only predicted labels were logged."""
    if context.task == "multilabel" or not has_scores(context):
        return context.classes
    return max(context.classes or 2, 2)


def has_named_classes(context: Context) -> bool:
    return context.columns.get("target") == "string" or context.columns.get("pred") == "string"


def has_scores(context: Context) -> bool:
    return any(name in context.columns for name in SCORES)


def read_items(rows: Rows, context: Context) -> Items:
    """Reads and checks the rows' targets, labels and scores.

    Raises `BadData` for a label that is no class, or a probability that is none.
    """
    return rows.shared(read_items, lambda: _Reader(rows, context).read())


def flags_of(rows: Rows, context: Context, has_nan: Array | None, *, of_scores: bool) -> Statistics:
    """The statistics that say which rows are broken, ignored or in doubt.

    `has_nan` flags the items for which the metric has no value.
    """
    items = read_items(rows, context)

    def shared_flags() -> Statistics:
        ignored = np.zeros(len(rows), bool) if items.ignored is None else items.ignored
        caveats = caveats_of(items, context, of_scores=of_scores)
        return {**caveats, IGNORED: arrays.from_numpy(ignored)}

    flags = rows.shared((flags_of, of_scores), shared_flags)
    if has_nan is None:
        return flags
    if items.ignored is not None:
        has_nan = has_nan & ~items.ignored
    return {**flags, HAS_NAN: items.any_in_row(has_nan)}


class _Reader:
    def __init__(self, rows: Rows, context: Context) -> None:
        self._rows, self._context = rows, context
        self._score_column = next((name for name in SCORES if name in context.columns), None)
        self._counts: Array | None = None
        self._choices: Array | None = None  # each row's scores, where some have fewer than others

    def read(self) -> Items:
        task = self._context.task
        if task == "tokens":
            target, pred, scores = self._read_tokens()
        else:
            target, pred, scores = (
                self._read_multilabel() if task == "multilabel" else self._read_classification()
            )
        if (unknown := self._find_unknown(target)) is not None:
            target = np.where(unknown, 0, target)
            pred = None if pred is None else np.where(unknown, 0, pred)
            if scores is not None and task == "multilabel":
                scores = np.where(unknown, 0, scores)
        if scores is not None:
            scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
            if task != "multilabel" and scores.shape[1:] == (1,):
                scores = scores[:, 0]
            if self._score_column == "probs":
                self._check_probabilities(scores)
        target, ignored = self._as_labels("target", target), unknown
        pred = None if pred is None else self._as_labels("pred", pred)
        if unknown is not None and task == "multilabel":
            target[unknown], ignored = UNKNOWN, np.asarray(unknown.all(axis=1))
        if self._choices is not None:
            self._check_choices(target, ignored)
        return Items(target, pred, scores, self._score_column == "logits", self._counts, ignored)

    def _find_unknown(self, target: Array) -> Array | None:
        """Flags the targets that are not to be scored, if there are any."""
        if self._counts is not None or target.dtype.kind in "bu":
            return None
        unknown = target == IGNORED_LABEL
        if self._context.task == "multilabel" and target.dtype.kind == "f":
            unknown |= np.isnan(target)
        return unknown if unknown.any() else None

    def _read_multilabel(self) -> tuple[Array, Array | None, Array | None]:
        rows, name, classes = self._rows, self._score_column, self._context.classes
        target = rows.array("target")
        pred = rows.array("pred") if "pred" in self._context.columns else None
        for output in filter(None, [name, None if pred is None else "pred"]):
            rows.require_same_shape(output, "target")
        if classes and target.shape[1] != classes:
            rows.refuse(0, "target", f"has {target.shape[1]} labels where others have {classes}.")
        return target, pred, rows.array(name) if name else None

    def _read_classification(self) -> tuple[Array, Array | None, Array | None]:
        name = self._score_column
        scores = self._read_scores(name) if name else None
        pred = self._read_labels("pred") if "pred" in self._context.columns else None
        return self._read_labels("target"), pred, scores

    def _read_scores(self, name: str) -> Array:
        """Reads the scores, and pads the rows that have fewer choices than the longest."""
        column, classes = self._rows.arrow(name), self._context.classes
        if not classes or (arrays.unwrap(column)[1] == classes).all():
            return self._rows.array(name)
        values, self._choices = self._rows.flat(name)
        dtype = values.dtype if values.dtype.kind == "f" else np.float64
        padded = np.full((len(column), classes), -np.inf if name == "logits" else 0, dtype)
        padded[np.arange(classes) < self._choices[:, None]] = values
        padded[self._choices == 0] = np.nan
        return padded

    def _check_choices(self, target: Array, ignored: Array | None) -> None:
        assert self._choices is not None
        beyond = (target >= self._choices) & (self._choices > 0)
        problem = "which is past its last choice. Number the choices from 0."
        self._refuse_any(
            beyond if ignored is None else beyond & ~ignored, "target", target, problem
        )

    def _read_labels(self, name: str) -> Array:
        """Reads one label a row, from [B], [B, 1] or one-hot [B, C]."""
        values, classes = self._rows.array(name), self._context.classes
        if values.size == len(self._rows):
            return values.reshape(-1)
        if classes is not None and values.shape[1] != classes:
            self._rows.refuse(0, name, "has several values. Is the task multilabel or tokens?")
        is_one_hot = (np.count_nonzero(values, axis=1) == 1) & (values.sum(axis=1) == 1)
        if not is_one_hot.all():
            self._rows.refuse(
                int(is_one_hot.argmin()),
                name,
                "has several values, and is not one-hot. Log soft labels as their .argmax(-1), and "
                "scores as `logits` or `probs`. Or is the task multilabel or tokens?",
            )
        return np.asarray(values.argmax(axis=1))

    def _read_tokens(self) -> tuple[Array, Array | None, Array | None]:
        rows, name = self._rows, self._score_column
        target, lengths = rows.flat("target")
        wanted = target != IGNORED_LABEL
        self._counts = sum_by_row(wanted, lengths)
        pred = scores = None
        if "pred" in self._context.columns:
            rows.require_same_shape("pred", "target")
            pred = rows.flat("pred")[0][wanted]
        if name:
            values, sizes = rows.flat(name)
            classes = self._context.classes or 1
            if (unaligned := np.flatnonzero(sizes != lengths * classes)).size:
                row = int(unaligned[0])
                problem = f"has {sizes[row] // classes} tokens where 'target' has {lengths[row]}."
                rows.refuse(row, name, f"{problem} Align them, with the classes last: [B, T, C].")
            scores = values.reshape(-1, classes)[wanted]
        return target[wanted], pred, scores

    def _as_labels(self, name: str, values: Array) -> Array:
        classes = 2 if self._context.task == "multilabel" else class_count(self._context)
        if values.dtype.kind == "f":
            whole = np.isfinite(values) & (values == np.rint(values))
            fix = "Log scores as `logits` or `probs`." if name == "pred" else _IGNORING
            self._refuse_any(~whole, name, values, f"which is not a class label. {fix}")
        if classes is None:
            # -1 and 1 are fair labels for samples, but a negative token is one meant to be ignored.
            if name == "target" and self._context.task == "tokens":
                self._refuse_any(values < 0, name, values, f"which is no class. {_IGNORING}")
            return values.astype(np.int64)
        if values.size and (values.min() < 0 or values.max() >= classes):
            self._refuse_any(
                (values < 0) | (values >= classes),
                name,
                values,
                f"but the labels run from 0 to {classes - 1}. Renumber labels that start at 1, or "
                f"that are -1 and 1. {_IGNORING}",
            )
        return values.astype(np.min_scalar_type(-classes))

    def _check_probabilities(self, probabilities: Array) -> None:
        leaf = column_types.unnest(self._context.columns["probs"])[0]
        slack = (
            _HALF_PRECISION_ROUNDING if leaf in ("bfloat16", "float16") else _PROBABILITY_ROUNDING
        )
        if (
            probabilities.size
            and not -slack <= probabilities.min() <= probabilities.max() <= 1 + slack
        ):
            self._refuse_any(
                (probabilities < -slack) | (probabilities > 1 + slack),
                "probs",
                probabilities,
                "which is not a probability. If these are logits, or log-probabilities of every "
                "class, name the column `logits`. Divide percentages by 100.",
            )

    def _refuse_any(self, bad: Array, name: str, values: Array, problem: str) -> None:
        if bad.any():
            at = tuple(np.argwhere(bad)[0])
            row = int(at[0]) if self._counts is None else owner_of(at[0], self._counts)
            self._rows.refuse(row, name, f"holds {values[at]!s}, {problem}")
