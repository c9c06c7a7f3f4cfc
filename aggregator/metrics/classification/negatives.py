"""Reads the scores that each class gives to the items that are not of it."""

from __future__ import annotations

import numpy as np

from aggregator.metrics.classification.items import Items
from aggregator.metrics.classification.labelled import read_items
from aggregator.metrics.definition import Context
from aggregator.metrics.rows import Rows
from writer.format.arrays import Array

_SCORES_PER_CHUNK = 1 << 22
_TOKEN_ROWS_PER_CHUNK = 16


def rows_per_chunk(context: Context, classes: int) -> int:
    """Depends on the classes alone, so that weighted sums are grouped alike for any sharding."""
    return (
        _TOKEN_ROWS_PER_CHUNK if context.task == "tokens" else max(1, _SCORES_PER_CHUNK // classes)
    )


def negative_scores(rows: Rows, context: Context) -> tuple[Array, Items]:
    """Gives the scores to rank by, a class at a time in memory, with NaN for all but negatives."""
    with np.errstate(all="ignore"):
        items = read_items(rows, context)
        # A sigmoid keeps the order, and would only round distinct logits together.
        as_logged = items.yes_or_no or not items.are_logits
        scores = items.given_scores.copy("F") if as_logged else items.softmax_ranks()
    # The positives, and a multilabel target's unknowns.
    others = items.target != 0 if items.yes_or_no else (np.arange(len(scores)), items.target)
    scores[others] = np.nan
    return scores, items
