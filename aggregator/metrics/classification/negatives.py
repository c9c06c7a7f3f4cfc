"""Reads the scores that each class gives to the items that are not of it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aggregator.metrics.classification.items import SCORES_IN_CACHE, Items
from aggregator.metrics.classification.labelled import read_items
from aggregator.metrics.definition import Context
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array

_SCORES_PER_CHUNK = 1 << 22
_TOKEN_ROWS_PER_CHUNK = 16
_LEAST_CLASSES = 32  # fewer would use only part of each cache line that they read


def rows_per_chunk(context: Context, classes: int) -> int:
    """Depends on the classes alone, so that weighted sums are grouped alike for any sharding."""
    return (
        _TOKEN_ROWS_PER_CHUNK if context.task == "tokens" else max(1, _SCORES_PER_CHUNK // classes)
    )


def reread_items(rows: Rows, samples: Samples | None, context: Context) -> Items:
    """Reads a chunk of `Samples.by_chunk`."""
    with np.errstate(all="ignore"):
        items = read_items(rows, context)
    if samples is not None:
        items.reuse_normalisers(samples)
    return items


def negative_scores(items: Items, labels: Array) -> Iterator[Array]:
    """Yields each of these classes' scores to rank by, with NaN for all but its negatives."""
    step = max(_LEAST_CLASSES, SCORES_IN_CACHE // max(1, len(items.target)))
    for start in range(0, len(labels), step):
        some = labels[start : start + step]
        scores = items.given_scores.T[some]
        if items.yes_or_no:  # a sigmoid keeps the order, and would only round logits together
            others = items.target.T[some] != 0  # the positives, and the unknowns
        else:
            scores = items.softmax_ranks(scores) if items.are_logits else scores
            others = items.target == some.astype(items.target.dtype)[:, None]
        scores[others] = np.nan
        yield from scores
