"""Writes an attempt's result files.

`metrics.json` goes first and `predictions.parquet` second. Each is replaced whole, so a second
aggregator or a restart is harmless.
"""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from aggregator.results.predictions import write_predictions
from aggregator.results.record import add_to
from aggregator.settings import OnProgress
from aggregator.shards.evaluation import Evaluation
from writer.format import paths
from writer.format.arrays import Array
from writer.format.records import Scoring, replace_record
from writer.format.result import Published, read_published
from writer.format.storage import Folder


class Replaced(Exception):
    """The attempt's folder was deleted, or written anew, while it was being scored."""


@contextmanager
def announced(evaluation: Evaluation) -> Iterator[None]:
    """Tells a waiting job that scoring is under way.

    Written first, the record also finds an unwritable folder before the work and not after.
    """
    _require_still_stored(evaluation)
    replace_record(evaluation.folder, paths.SCORING, Scoring(host=socket.gethostname()))
    try:
        yield
    finally:
        with suppress(OSError):
            evaluation.folder.delete(paths.SCORING)


def publish(
    evaluation: Evaluation, record: Published, kept: Array | None, report: OnProgress
) -> Published:
    """Publishes the metrics, and then the `kept` rows if they are given. Raises `OSError`."""
    record = _with_stored(evaluation, record)
    if kept is None or record.cleaned:
        return _store(evaluation, record)
    record = _store(evaluation, replace(record, predictions_file="pending"))
    listed = write_predictions(evaluation, kept, report)
    return _store(evaluation, replace(_with_stored(evaluation, record), predictions_file=listed))


def publish_failure(attempt: Folder, failure: Published) -> None:
    """Tells the job, which may be waiting. Numbers published earlier are never overwritten."""
    before = read_published(attempt)
    if before is None or (before.state == "failed" and before != failure):
        with suppress(OSError):  # the caller reports the failure either way
            if paths.is_attempt(attempt.list().files):  # or a deleted folder would come back
                replace_record(attempt, paths.METRICS, failure)


def _with_stored(evaluation: Evaluation, record: Published) -> Published:
    """Adds what is stored at this moment, since another aggregator may have added its own."""
    stored = read_published(evaluation.folder)
    return add_to(stored, record) if stored and evaluation.is_source_of(stored) else record


def _store(evaluation: Evaluation, record: Published) -> Published:
    _require_still_stored(evaluation)
    replace_record(evaluation.folder, paths.METRICS, record)
    return record


def _require_still_stored(evaluation: Evaluation) -> None:
    """Raises `Replaced` where a write would bring a deleted folder back, or land in a rerun's."""
    if not evaluation.is_still_stored():
        raise Replaced
