"""Calls a collate function, and keeps each id with its sample or says why it cannot."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from writer.errors import InputError
from writer.loader.fields import Path, copied, shape_of, walk
from writer.loader.trial import Trial

_MAX_FIELDS, _MAX_TRAITS = 32, 256


class UntraceableRows(InputError):
    """A collate function moved the samples, and nothing shows where to."""


class CheckedCollate:
    """Collates each batch, and tries the function on those that can show something new.

    A sort shows only where its key varies, so a batch is tried when a field first does. So are
    batches 1, 8, 64 and so on, any that lacks a row, and all once a sample has moved.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        from torch.utils.data import default_collate, default_convert

        self.collate = inner = collate
        for wrapped in ("data_collator", "func"):  # by the Trainer, and by a partial
            inner = getattr(inner, wrapped, inner)
        self._name = getattr(inner, "__name__", type(inner).__name__)
        self._keeps_order = collate is default_collate or collate is default_convert
        self._batches, self._moves = 0, False
        self._varied: set[Path] = set()
        self._row_axes: dict[Path, int] = {}

    def __call__(
        self, ids: Sequence[Any], samples: Any
    ) -> tuple[Sequence[Any] | UntraceableRows, Any]:
        """Returns the rows' ids, or an error to raise if they are needed, and the batch."""
        is_batch = type(samples) is list and len(samples) == len(ids)
        if self._keeps_order or not is_batch or (len(ids) == 1 and samples[0] is not None):
            return ids, self.collate(samples)
        self._batches += 1
        is_new = self._moves or self._varies_anew(samples) or self._batches == 1
        is_due = is_new or (self._batches.bit_count() == 1 and self._batches.bit_length() % 3 == 1)
        # The function may change its input, and whether it drops a sample shows only afterwards.
        shallow = (copy.copy(one) if isinstance(one, MutableMapping) else one for one in samples)
        before = [*map(copied, samples)] if is_due else [*shallow]
        batch = self.collate(samples)
        if not (is_due or any(one is None for one in before) or self._lacks_a_row(batch, len(ids))):
            return ids, batch
        trial = Trial(self.collate, before, batch)
        self._moves = self._moves or (is_due and trial.moves_samples())
        # A move that nothing new explains may also have happened in batches that were not tried.
        order = None if self._moves and not is_new else trial.order(moves=self._moves)
        batch = trial.finish()
        if order is not None:
            known, self._row_axes = self._row_axes, trial.row_axes
            if not self._row_axes or self._lacks_a_row(batch, len(order)):  # it packs samples
                self._row_axes = known
            return [ids[at] for at in order], batch
        return UntraceableRows(
            f"The collate function `{self._name}` reorders or replaces samples, and its rows "
            "cannot be traced to them. Keep the samples in the order given, or give each an id "
            "that goes through the collate function, and log those ids as the index."
        ), batch

    def _varies_anew(self, samples: list[Any]) -> bool:
        seen = {one for sample in samples for one in _traits(sample, self._varied)}
        new = {at for at, values in Counter(at for at, _ in seen).items() if values > 1}
        new -= self._varied
        self._varied |= new if len(self._varied) < _MAX_TRAITS else set()
        return bool(new & self._varied)

    def _lacks_a_row(self, batch: Any, count: int) -> bool:
        axes = self._row_axes
        rows = (shape_of(one)[axes[at] :][:1] for at, one in walk(batch) if at in axes)
        return bool(axes) and next(rows, None) != (count,)


def _traits(sample: Any, known: set[Path]) -> Iterator[tuple[Path, Any]]:
    """What a sort may go by: sizes, numbers, texts, and the zeros in a row that came padded."""
    for path, value in islice(walk(sample), _MAX_FIELDS):
        yield (*path, "size"), (shape := shape_of(value))
        if path in known:
            continue
        if isinstance(value, str | bytes | int | float):
            yield path, value
        elif isinstance(value, list) and isinstance(next(iter(value), None), int | float):
            yield path, value.count(0)
        elif hasattr(value, "dtype") and len(shape) < 2 and getattr(value, "is_cpu", True):
            with suppress(TypeError, RuntimeError):  # NumPy cannot hold it
                row = np.asarray(value)
                yield path, row.tobytes() if row.size < 2 else np.count_nonzero(row)
