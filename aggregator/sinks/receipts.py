"""Remembers, in each attempt's folder, what each sink has received."""

from __future__ import annotations

import dataclasses
import math

from aggregator.shards.files import Receipt
from aggregator.sinks.base import Delivery, Sink
from writer.format.records import read_if_valid, replace_record
from writer.format.result import Result
from writer.storage.folder import Folder


class Receipts:
    """Reads and writes one sink's receipts."""

    def __init__(self, sink: Sink, top: Folder) -> None:
        self._sink, self._top = sink, top
        self._file = sink.receipt_file

    def still_owed(self, result: Result) -> Delivery | None:
        attempt = Folder(result.path, self._top.store)
        receipt = read_if_valid(attempt, self._file, Receipt)
        sent = receipt.metrics if receipt else {}
        numbers = {k: v for k, v in result.metrics.items() if v is not None and sent.get(k) != v}
        is_of_numbers = self._sink.numbers_only or result.state == "superseded"
        if result.withdrawn and is_of_numbers:
            # These services cannot take a number back, so NaN goes in its place.
            numbers = {key: math.nan for key, value in sent.items() if value is not None}
            result = dataclasses.replace(result, metrics=dict.fromkeys(sent))
        if not numbers and (is_of_numbers or receipt == _receipt_for(result)):
            return None
        root = attempt.parent.parent.parent
        return Delivery(result, numbers, root, root.path.startswith(self._top.path_of("")))

    def record(self, result: Result) -> None:
        attempt = Folder(result.path, self._top.store)
        if attempt.list().files:  # or writing would bring a deleted folder back
            replace_record(attempt, self._file, _receipt_for(result))
        if result.state == "complete" and not result.ties_for_newest:
            # It has taken their place in the sink, so they are owed again if it is deleted.
            for other in set(attempt.parent.list().folders) - {attempt.name}:
                if read_if_valid(attempt.parent / other, self._file, Receipt):
                    (attempt.parent / other).delete(self._file)


def _receipt_for(result: Result) -> Receipt:
    return Receipt(error=result.error, metrics=result.metrics)
