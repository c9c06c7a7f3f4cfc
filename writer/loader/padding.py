"""Reads from a batch's padding how long each row's sample was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from writer.format.arrays import Array
from writer.loader.fields import Column


def fits_order(rows: Iterable[Column], sizes: Iterable[Column], order: Sequence[int]) -> bool:
    """Whether some part's rows are as long as the samples in `order`, give or take a constant."""
    wanted = [np.array(one)[list(order)] for one in sizes]
    return any(
        len(lengths) == len(one) and np.ptp(lengths - one) == 0
        for part in rows
        for lengths in _unpadded_lengths(part)
        for one in wanted
    )


def _unpadded_lengths(rows: Column) -> Iterator[Array]:
    """The rows' lengths, for each end and each value that may be the padding."""
    if not len(rows) or not getattr(rows[0], "ndim", 0) or len({np.shape(r) for r in rows}) > 1:
        return
    if not rows[0].size:
        return
    firsts = np.stack([row[(slice(None), *[0] * (row.ndim - 1))] for row in rows])
    for array in (firsts, firsts[:, ::-1]):
        for value, _ in Counter(array[:, 0].tolist()).most_common(2):
            padding = np.cumprod(array == value, axis=1).sum(axis=1)
            if padding.min() == 0 and (value <= 0 or padding.max() > 1):
                yield array.shape[1] - padding
