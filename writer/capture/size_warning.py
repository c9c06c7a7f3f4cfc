"""Warns, once, when a column is on course to fill the disk."""

from __future__ import annotations

import warnings

from writer.capture.batch import Batch
from writer.format.column_types import FLOATS, is_leaf, unnest

WARNING_BYTES = 10**10


class ColumnSizeCheck:
    """Estimates each column's final size from the batches so far, and warns of a huge one."""

    def __init__(self, size: int | None, world_size: int) -> None:
        self._size, self._world_size = size, world_size
        self._batches = self._rows = 0
        self._warned = False

    def observe(self, batch: Batch) -> None:
        self._batches += 1
        self._rows += batch.rows
        # Looking at every power of two is often enough, and keeps this off the loop's path.
        if self._warned or self._batches & (self._batches - 1):
            return
        rows = max(self._size or 0, self._rows * self._world_size)
        for name, piece in batch.columns.items():
            expected = piece.nbytes * rows // batch.rows
            # Label maps and masks are large in memory only: they compress.
            large = expected > WARNING_BYTES and piece.nbytes > 1024 * batch.rows
            if large and is_leaf(unnest(piece.type)[0], FLOATS):
                self._warned = True
                warnings.warn(
                    f"Column {name!r} is on course for {expected / 1e9:,.0f} GB over all ranks, "
                    "and as much again when merged. For a language model, log "
                    "**token_nll(logits, labels, shift=True) or **top_k(logits, 5) instead.",
                    stacklevel=3,
                )
                return
