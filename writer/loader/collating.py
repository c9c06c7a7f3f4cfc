"""Calls a collate function, and keeps each id with its sample or says why it cannot."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from writer.errors import InputError
from writer.loader.fields import first_length, values_in
from writer.loader.row_order import Finding, RowOrder

_FIRST_BATCHES, _BATCHES_A_TREND, _MAX_TRENDS = 8, 3, 256
_OWN_IDS = (
    "Keep the samples in the order given, or give each an id that goes through the collate "
    "function, and log those ids as the index."
)
_MESSAGES = {
    None: "reorders or drops samples, so each index now follows its batch's rows. Log the rows in "
    "the batch's order.",
    "ambiguous": f"reorders or drops samples, and its rows cannot be traced to them. {_OWN_IDS}",
    "suspected": f"seems to reorder samples. If so, the index names the wrong ones. {_OWN_IDS}",
    "repeats": "repeats samples, and the index names each only once. Log one row for each sample, "
    "or give each an id that goes through the collate function, and log those ids as the index.",
    "restorable": "reorders samples, but its batch also holds their first order, and the index "
    f"keeps that one. Restore that order before logging. Otherwise the ids are wrong. {_OWN_IDS}",
}


class UntraceableRows(InputError):
    """A collate function moved the samples, and nothing shows where to."""


class CheckedCollate:
    """Calls a collate function once for each batch, and compares the batches that can teach most.

    Those are the first few, ever fewer later ones, and any that looks new at a glance. Once the
    function has moved a sample, every batch is compared.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        from torch.utils.data import default_collate, default_convert

        self.collate = collate
        self._keeps_order = collate is default_collate or collate is default_convert
        self._row_order = RowOrder()
        self._batches = self._skipped = self._unsure = 0
        self._trends = Counter[Any]()
        self._has_row_each = False
        self._reported: set[str | None] = set()

    def __call__(
        self, ids: Sequence[Any], samples: Any
    ) -> tuple[Sequence[Any] | UntraceableRows, Any]:
        """Returns the rows' ids, or an error to raise if they are needed, and the batch."""
        if self._keeps_order or type(samples) is not list or not 1 < len(samples) == len(ids):
            return ids, self.collate(samples)
        given = samples.copy()
        batch = self.collate(samples)
        finding = self._examine(given, samples, batch)
        if finding.order is None:
            self._unsure += self._row_order.is_in_doubt or finding.problem == "suspected"
        if finding.order is None and finding.problem is None:
            return ids, batch
        message = f"The collate function {_name_of(self.collate)} {_MESSAGES[finding.problem]}"
        is_first = finding.problem not in self._reported
        self._reported.add(finding.problem)
        if finding.problem == "ambiguous":
            return UntraceableRows(message), batch
        if is_first:
            if finding.order and (earlier := self._skipped + self._unsure):
                message += f" {earlier} earlier batches were not traced, and may be wrong."
            warnings.warn(message, stacklevel=1)
        return [ids[at] for at in finding.order] if finding.order else ids, batch

    def _examine(self, given: list[Any], afterwards: list[Any], batch: Any) -> Finding:
        self._batches += 1
        try:
            has_row_each = first_length(batch) == len(given)
            # Samples with ever new keys would make every batch look new.
            trends = _trends(given[0], given[-1]) if len(self._trends) < _MAX_TRENDS else []
            if not (
                self._batches <= _FIRST_BATCHES
                or self._batches.bit_count() == 1
                or self._reported & {None, "ambiguous"}
                or (self._row_order.is_in_doubt and not self._reported)
                or (self._has_row_each and not has_row_each)
                or len(afterwards) != len(given)
                or not all(map(operator.is_, given, afterwards))
                or any(self._trends[trend] < _BATCHES_A_TREND for trend in trends)
            ):
                self._skipped += 1
                return Finding()
            self._trends.update(trends)
            self._has_row_each = has_row_each and (self._has_row_each or self._batches == 1)
            return self._row_order.find(given, afterwards, batch)
        except Exception as error:  # samples can be any object, and may refuse to be read
            if None not in self._reported:
                return Finding()
            raise UntraceableRows(
                f"The collate function {_name_of(self.collate)} {_MESSAGES['ambiguous']}"
            ) from error


def _trends(first: Any, last: Any) -> list[Any]:
    """Which fields grow or shrink from the first sample to the last.

    Batches that came sorted do not show that a function sorts, so each new trend needs a look.
    """
    ends = dict(values_in(last))
    trends = []
    for path, value in values_in(first):
        before, after = _size(value), _size(ends.get(path, 0))
        trends.append((path, (after > before) - (after < before)))
    return trends


def _size(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if (shape := getattr(value, "shape", None)) is None:
        return len(value)
    if shape:
        return int(sum(shape))
    return float(value) if getattr(value, "is_cpu", True) and not isinstance(value, str) else 0


def _name_of(collate: Any) -> str:
    # A partial wraps the function, and so does the Trainer.
    for attribute in ("data_collator", "func"):
        collate = getattr(collate, attribute, collate)
    return f"`{getattr(collate, '__name__', type(collate).__name__)}`"
