"""Checks the first batch's shapes, so that a slip shows before the whole evaluation has run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from writer.capture.batch import Batch
from writer.errors import InputError
from writer.format import arrays
from writer.format.column_types import FLOATS, is_leaf, unnest
from writer.format.columns import CLASS_SCORES, OUTPUTS, PRED, TARGET, join_name
from writer.format.rows.pieces import Dense, Piece, arrays_in


def check_shapes(batch: Batch, tasks: Mapping[str, str]) -> None:
    # Later batches need no check: had this one been transposed and not square, it was refused.
    for name, fix in batch.maybe_transposed.items():
        raise InputError(
            f"Column {name!r} is a list of {batch.rows} by {batch.rows}, so its entries may be "
            "samples or positions. If a DataLoader's default collate made it, they are positions: "
            f"pass {fix}. If they are samples, pass tuple(values)."
        )
    for message in (*_misshapen(batch, tasks), *_not_labels(batch, tasks)):
        warnings.warn(message, stacklevel=4)


def _misshapen(batch: Batch, tasks: Mapping[str, str]) -> Iterator[str]:
    """Finds the outputs that the built-in metrics will refuse. A user's own metric may not."""
    for head, task in tasks.items():
        target = batch.columns.get(join_name(head, TARGET))
        if task not in ("multilabel", "tokens", "regression") or batch.tensor_parts:
            continue
        for leaf in ("pred",) if task == "regression" else OUTPUTS:
            output = batch.columns.get(name := join_name(head, leaf))
            if not (isinstance(output, Dense) and isinstance(target, Dense)):
                continue
            has_classes = task == "tokens" and leaf in CLASS_SCORES
            shape = output.shape[:-1] if has_classes else output.shape
            if _without_last_ones(shape) != _without_last_ones(target.shape):
                needs = "[B, T, C] for a target of [B, T]" if has_classes else "the target's shape"
                yield (
                    f"Column {name!r} is {list(output.shape)} and its target is "
                    f"{list(target.shape)}, so the built-in {task} metrics will fail the "
                    f"evaluation. They need {needs}."
                )


def _not_labels(batch: Batch, tasks: Mapping[str, str]) -> Iterator[str]:
    """Finds the rows of several values that classification cannot read as one-hot."""
    fails = "so the built-in classification metrics will fail the evaluation"
    for head, task in tasks.items():
        if task != "classification" or batch.tensor_parts:
            continue
        outputs = (join_name(head, leaf) for leaf in CLASS_SCORES)
        scores = next((batch.columns[name] for name in outputs if name in batch.columns), None)
        classes = max({2, *scores.widths()}) if scores else None
        for leaf in (PRED, TARGET):
            piece = batch.columns.get(name := join_name(head, leaf))
            if piece is None or (width := max(piece.widths(), default=1)) == 1:
                continue
            # Beside listed scores, a one-hot row may be padded to a length that is yet to come.
            if classes and (width < classes or (width > classes and isinstance(scores, Dense))):
                yield (
                    f"Column {name!r} has {width} values a sample, but the scores are for "
                    f"{classes} classes, {fails}. Give one label a sample, or a one-hot row with "
                    "a value for each class."
                )
            elif leaf == PRED and _holds_scores(piece):
                yield (
                    f"Column {name!r} has {width} floats a sample. They are not one-hot, "
                    f"{fails}. If they are scores, name the column `logits` or `probs`."
                )


def _holds_scores(piece: Piece) -> bool:
    """Whether it has floats other than 0 and 1. Those on a device are not read."""
    if not is_leaf(unnest(piece.type)[0], FLOATS):
        return False
    if not all(array.is_filled for array in arrays_in(piece)):
        return False
    return not np.isin(arrays.to_numpy(arrays.flatten(piece.to_arrow())[0]), (0, 1)).all()


def _without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_last_ones(shape[:-1]) if shape[-1:] == (1,) else shape
