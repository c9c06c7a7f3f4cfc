"""Reads scores and labels for classification, multilabel and tokens, in one checked form.

An item is what gets a label: a sample, or for `tokens` each token that is not ignored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from aggregator.metrics.definition import Context
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics
from writer.format import arrays, column_types
from writer.format.arrays import Array, owner_of, sum_by_row
from writer.format.columns import IGNORED_LABEL

SINGLE_LABEL = ("classification", "tokens")
LABELLED = (*SINGLE_LABEL, "multilabel")
SCORES = ("logits", "probs")
READS = (*SCORES, "pred", "target")

_IGNORING = f"Only task='tokens' ignores a label, and that is {IGNORED_LABEL}."
_SCORES_IN_CACHE = 1 << 16
_PROBABILITY_ROUNDING = 1e-3
_HALF_PRECISION_ROUNDING = 1e-2


@dataclass(frozen=True)
class Items:
    """The targets and predictions of everything that is classified: samples or tokens.

    `scores` has a last dimension for classes, unless it is one yes-or-no score for each target.
    That is so for binary classification from one score, and for multilabel.
    """

    target: Array
    pred: Array | None
    scores: Array | None
    are_logits: bool
    counts: Array | None  # the items in each row, where that is not always one

    @property
    def given_scores(self) -> Array:
        assert self.scores is not None, "the metric must list SCORES in needs_one_of"
        return self.scores

    @property
    def yes_or_no(self) -> bool:
        return self.given_scores.ndim == self.target.ndim

    @cached_property
    def best(self) -> Array:
        """The first class with the highest score, or with NaN if there is one."""
        return np.asarray(self.given_scores.argmax(axis=1))

    @cached_property
    def has_nan(self) -> Array:
        scores = self.given_scores
        if self.yes_or_no:
            return np.asarray(np.isnan(scores).any(axis=1) if scores.ndim > 1 else np.isnan(scores))
        return np.asarray(~(pick(scores, self.best) > -np.inf))

    @cached_property
    def highest(self) -> Array:
        return pick(self.given_scores, self.best).astype(np.float64)

    def _powers(self) -> Iterator[tuple[slice, Array]]:
        """exp(logit - highest) in float64, a few rows at a time so that they stay in the cache."""
        scores = self.given_scores
        step = max(1, _SCORES_IN_CACHE // scores.shape[1])
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            powers = scores[rows].astype(np.float64)
            powers -= self.highest[rows, None]
            yield rows, np.exp(powers, out=powers)

    @cached_property
    def softmax_sums(self) -> Array:
        return np.concatenate([np.zeros(0), *(powers.sum(axis=1) for _, powers in self._powers())])

    def probabilities(self, order: Literal["C", "F"] = "C") -> Array:
        """The scores as probabilities, in a new float64 array of the same shape."""
        scores = self.given_scores
        if not self.are_logits:
            return scores.astype(np.float64, order)
        if self.yes_or_no:
            return np.asarray(1 / (1 + np.exp(-scores.astype(np.float64, order))))
        probabilities = np.empty(scores.shape, order=order)
        for rows, powers in self._powers():
            powers /= powers.sum(axis=1, keepdims=True)
            probabilities[rows] = powers
        return probabilities

    def probability_of(self, classes: Array) -> Array:
        """Each item's probability of the given class.

        It equals picking from `probabilities()`, without making the rest.
        """
        picked = pick(self.given_scores, classes).astype(np.float64)
        return np.exp(picked - self.highest) / self.softmax_sums if self.are_logits else picked

    def listed(self, values: Array) -> Any:
        """Groups a value for each item into a statistic with one entry for each row."""
        if self.counts is None:
            return values
        return arrays.lists_of(arrays.from_numpy(values), self.counts)

    def summed(self, **values: Array) -> Statistics:
        """Each row's sums, and in `items` what they are over, unless that is always one."""
        if self.counts is None:
            return values
        sums = {name: sum_by_row(value, self.counts) for name, value in values.items()}
        return {**sums, "items": self.counts}

    def any_in_row(self, flags: Array) -> Array:
        return flags if self.counts is None else sum_by_row(flags, self.counts) > 0


def pick(matrix: Array, columns: Array) -> Array:
    """One value from each row."""
    return np.asarray(matrix.reshape(-1).take(np.arange(len(matrix)) * matrix.shape[1] + columns))


def class_count(context: Context) -> int | None:
    """The number of classes, or None where only predicted labels were logged."""
    if context.task == "multilabel" or not has_scores(context):
        return context.classes
    return max(context.classes or 2, 2)


def has_scores(context: Context) -> bool:
    return any(name in context.columns for name in SCORES)


def read_items(rows: Rows, context: Context) -> Items:
    """Reads and checks the rows' targets, labels and scores.

    Raises `BadData` for a label that is no class, or a probability that is none.
    """
    return rows.shared(read_items, lambda: _Reader(rows, context).read())


class _Reader:
    def __init__(self, rows: Rows, context: Context) -> None:
        self._rows, self._context = rows, context
        self._score_column = next((name for name in SCORES if name in context.columns), None)
        self._counts: Array | None = None

    def read(self) -> Items:
        target, pred, scores = (
            self._read_tokens() if self._context.task == "tokens" else self._read_samples()
        )
        if scores is not None:
            scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
            if self._context.task != "multilabel" and scores.shape[1:] == (1,):
                scores = scores[:, 0]
            if self._score_column == "probs":
                self._check_probabilities(scores)
        return Items(
            self._as_labels("target", target),
            None if pred is None else self._as_labels("pred", pred),
            scores,
            self._score_column == "logits",
            self._counts,
        )

    def _read_samples(self) -> tuple[Array, Array | None, Array | None]:
        rows, name = self._rows, self._score_column
        labels = [column for column in ("target", "pred") if column in self._context.columns]
        found = {column: rows.array(column) for column in labels}
        if self._context.task == "multilabel":
            for output in filter(None, [name, *labels[1:]]):
                rows.require_same_shape(output, "target")
        else:
            for column, values in found.items():
                if values.size != len(rows):
                    rows.refuse(0, column, "has several values. Is the task multilabel or tokens?")
                found[column] = values.reshape(-1)
        return found["target"], found.get("pred"), rows.array(name) if name else None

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
                rows.refuse(row, name, f"{problem} Align them before logging.")
            scores = values.reshape(-1, classes)[wanted]
        return target[wanted], pred, scores

    def _as_labels(self, name: str, values: Array) -> Array:
        classes = 2 if self._context.task == "multilabel" else class_count(self._context)
        if values.dtype.kind == "f":
            whole = np.isfinite(values) & (values == np.rint(values))
            self._refuse_any(~whole, name, values, "which is not a class label.")
        if classes is None:
            # -1 and 1 are fair labels for samples, but a negative token is one meant to be ignored.
            ignored = values < 0 if self._context.task == "tokens" else values == IGNORED_LABEL
            if name == "target":
                self._refuse_any(ignored, name, values, f"which is no class. {_IGNORING}")
            return values.astype(np.int64)
        if values.size and (values.min() < 0 or values.max() >= classes):
            self._refuse_any(
                (values < 0) | (values >= classes),
                name,
                values,
                f"but the labels run from 0 to {classes - 1}. {_IGNORING}",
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
                "which is not a probability. If these are logits, name the column `logits`.",
            )

    def _refuse_any(self, bad: Array, name: str, values: Array, problem: str) -> None:
        if bad.any():
            at = tuple(np.argwhere(bad)[0])
            row = int(at[0]) if self._counts is None else owner_of(at[0], self._counts)
            self._rows.refuse(row, name, f"holds {values[at]!s}, {problem}")
