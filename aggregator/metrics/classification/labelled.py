"""Reads scores and labels for classification, multilabel and tokens, in one checked form."""

from __future__ import annotations

from functools import partial

import numpy as np

from aggregator.metrics.classification.ignoring import IGNORED
from aggregator.metrics.classification.items import UNKNOWN, Items
from aggregator.metrics.classification.lookalikes import scale_mistakes, shift_mistakes
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import is_meant
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays, column_types
from writer.format.arrays import Array, owner_of, sum_by_row
from writer.format.columns import IGNORED_LABEL

SINGLE_LABEL = ("classification", "tokens")
LABELLED = (*SINGLE_LABEL, "multilabel")
SCORES = ("logits", "probs")
READS = (*SCORES, "pred", "target")

# The statistic that counts each sample's scores, where that varies.
_CHOICES = "choices"
_IGNORING = f"Only a target of {IGNORED_LABEL} is ignored."
_PROBABILITY_ROUNDING = 1e-3
_HALF_PRECISION_ROUNDING = 1e-2


def class_count(context: Context) -> int | None:
    """The number of classes, or None where only predicted labels were logged."""
    if context.task == "multilabel" or not has_scores(context):
        return context.classes
    return max(context.classes or 2, 2)


def classes_among(samples: Samples, context: Context) -> int | None:
    """The number of classes that these samples would have in an evaluation of their own."""
    return max(*_choices(samples), 2) if _CHOICES in samples else class_count(context)


def _choices(samples: Samples) -> list[int]:
    """The fewest and the most choices of each range."""

    def extremes(some: Samples) -> list[int]:
        return [int(some[_CHOICES].min()), int(some[_CHOICES].max())]

    return samples.shared(_choices, lambda: [n for two in samples.by_range(extremes) for n in two])


def rows_per_range(context: Context) -> int:
    """How many samples have about half a million items, whatever the sharding."""
    if context.task == "tokens":
        return 1 << 9
    return max(1, (1 << 19) // ((context.task == "multilabel" and context.classes) or 1))


def require_same_choices(samples: Samples, context: Context) -> None:
    """Raises `Undefined` for a metric that takes every class to be open to every sample."""
    if _CHOICES in samples and min(_choices(samples)) != classes_among(samples, context):
        raise Undefined(
            "It needs the same number of choices, two or more, for every sample: otherwise even "
            "a guess seems better than chance. Log that number as a column, and use --by on it."
        )


def has_named_classes(context: Context) -> bool:
    return context.columns.get("target") == "string" or context.columns.get("pred") == "string"


def has_scores(context: Context) -> bool:
    return any(name in context.columns for name in SCORES)


def unanswered(rows: Rows) -> Array:
    """Flags the rows whose `pred` is None."""
    pred = rows.arrow("pred")
    return arrays.to_numpy(pred.is_null()) if pred.null_count else np.zeros(len(rows), bool)


def read_items(rows: Rows, context: Context) -> Items:
    """Reads and checks the rows' targets, labels and scores.

    Raises `BadData` for a label that is no class, or a probability that is none.
    """
    return rows.shared(read_items, lambda: _Reader(rows, context).read())


def flags_of(
    rows: Rows, context: Context, has_nan: Array | None, *, by_order: bool = False
) -> Statistics:
    """The statistics that say which rows are broken, ignored or mistaken.

    `has_nan` flags the items for which the metric has no value. `by_order` says that it reads no
    more than the order of the scores.
    """
    items = read_items(rows, context)

    def shared_flags() -> Statistics:
        ignored = np.zeros(len(rows), bool) if items.ignored is None else items.ignored
        found = {}
        if context.choices_vary:
            choices = context.classes if items.choices is None else items.choices
            found[_CHOICES] = np.full(len(rows), choices, np.int32)
        return {**found, IGNORED: arrays.from_numpy(ignored)}

    flags = dict(rows.shared(flags_of, shared_flags))
    if not is_meant(context):
        for find in [shift_mistakes] if by_order else [shift_mistakes, scale_mistakes]:
            flags.update(rows.shared(find, partial(find, items)))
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
        are_logits = self._score_column == "logits"
        return Items(target, pred, scores, are_logits, self._counts, ignored, self._choices)

    def _find_unknown(self, target: Array) -> Array | None:
        """Flags the targets that are not to be scored, if there are any."""
        if self._counts is not None or target.dtype.kind in "bu":
            return None
        unknown = target == IGNORED_LABEL
        if self._context.task == "multilabel" and target.dtype.kind == "f":
            unknown |= np.isnan(target)
        return unknown if unknown.any() else None

    def _read_multilabel(self) -> tuple[Array, Array | None, Array | None]:
        rows, name = self._rows, self._score_column
        lengths = {n: arrays.unwrap(rows.arrow(n))[1] for n in READS if n in self._context.columns}
        widths = (lengths[n] for n in (name, "pred", "target") if n in lengths)
        width = self._context.classes or next((int(one.max()) for one in widths if one.any()), 0)

        def read(column: str, for_none: float | None = None) -> Array:
            lists, given = rows.arrow(column), np.ones(len(rows), bool)
            if for_none is not None and lists.null_count:
                given = arrays.to_numpy(lists.is_valid())
            if (wrong := (lengths[column] != width) & given).any():
                problem = f"has {lengths[column][wrong][0]} labels where the outputs have {width}."
                rows.refuse(int(wrong.argmax()), column, f"{problem} Give all the same shape.")
            if given.all():
                return rows.array(column)
            values, known = np.full((len(rows), width), for_none), arrays.flatten(lists.drop_null())
            values[given] = arrays.to_numpy(known[0]).reshape(-1, width)
            return values

        # A target of None has no known label, and a `pred` of None predicts no label.
        target, pred = read("target", np.nan), read("pred", 0.0) if "pred" in lengths else None
        return target, pred, read(name) if name else None

    def _read_classification(self) -> tuple[Array, Array | None, Array | None]:
        name = self._score_column
        scores = self._read_scores(name) if name else None
        pred = self._read_labels("pred") if "pred" in self._context.columns else None
        if pred is not None and self._rows.arrow("pred").null_count:
            pred = np.where(unanswered(self._rows), 0, pred)  # a stand-in that passes the checks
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
        """Reads one label a row, from [B], [B, 1] or one-hot rows."""
        rows, classes = self._rows, class_count(self._context)
        if not column_types.unnest(self._context.columns[name])[1]:
            return rows.array(name)
        values, lengths = rows.flat(name)
        choices = classes if self._choices is None else self._choices
        if (lengths == 1).all():
            return np.where((choices == 1) & (values == 1), 0, values)  # one-hot, of one choice
        if classes is None:
            rows.array(name)  # nothing else holds the rows to one width
        elif (wrong := (lengths != classes) & (lengths != choices)).any():
            row = int(wrong.argmax())
            wanted = classes if self._choices is None else self._choices[row]
            rows.refuse(
                row,
                name,
                f"has {lengths[row]} values, but {self._score_column!r} scores "
                f"{wanted} classes. Give one label, or a one-hot "
                "row with a value for each class. Or is the task multilabel or tokens?",
            )
        is_one_hot = (sum_by_row(values != 0, lengths) == 1) & (sum_by_row(values, lengths) == 1)
        if not is_one_hot.all():
            fix = (
                "If these are scores, name the column `logits` or `probs`."
                if name == "pred"
                else "Log soft labels as their .argmax(-1)."
            )
            problem = f"has several values, and is not one-hot. {fix}"
            rows.refuse(
                int(is_one_hot.argmin()), name, f"{problem} Or is the task multilabel or tokens?"
            )
        return np.asarray(np.flatnonzero(values) - (np.cumsum(lengths) - lengths))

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
