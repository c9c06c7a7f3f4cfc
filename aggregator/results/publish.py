"""Writes an attempt's result files.

`metrics.json` goes first and `predictions.parquet` second. Each is replaced whole, so a second
aggregator or a restart is harmless.
"""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from aggregator.directory.discovery import Attempt
from aggregator.pipeline.kept_rows import KeptRows
from aggregator.results.predictions import write_predictions
from aggregator.results.record import add_to
from aggregator.settings import OnProgress
from aggregator.shards.evaluation import Evaluation
from aggregator.spilling.files import SpillFailed
from aggregator.verdicts.reporting import without_outdated
from writer.format import paths
from writer.format.job_metrics import is_from_job, name_of
from writer.format.progress import read_progress
from writer.format.records import Abandoned, Scoring, Start, read_if_valid, replace_record
from writer.format.result import Published, read_published
from writer.storage.folder import Folder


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
    evaluation: Evaluation,
    record: Published,
    kept: KeptRows | None,
    report: OnProgress,
    has_job_objects: bool,
) -> Published:
    """Publishes the metrics, and then the `kept` rows if they are given. Raises `OSError`."""
    objects = filter(is_from_job, evaluation.named_metrics)
    record = _with_stored(evaluation, replace(record, left_to_job=sorted({*map(name_of, objects)})))
    if has_job_objects:  # no other aggregator writes this file, so the values cannot be lost
        record = _store(evaluation, replace(record, left_to_job=[]), paths.JOB_METRICS)
    if kept is None or record.cleaned:
        return _store(evaluation, record)
    record = _store(evaluation, replace(record, predictions_file="pending"))
    try:
        listed = write_predictions(evaluation, kept, report)
    except (OSError, SpillFailed):
        with suppress(OSError):  # left pending, it would keep `clean` from freeing a full disk
            _store(evaluation, replace(record, predictions_file=None))
        raise
    return _store(evaluation, replace(_with_stored(evaluation, record), predictions_file=listed))


def withdraw_outdated(evaluation: Evaluation) -> None:
    """Removes the metrics and the merged file that were made from earlier verdicts."""
    stored = read_published(evaluation.folder)
    if stored and evaluation.is_source_of(stored):
        _store(evaluation, replace(without_outdated(stored, evaluation), predictions_file=None))
        evaluation.folder.delete(paths.PREDICTIONS)


def publish_failure(attempt: Folder, failure: Published) -> None:
    """Stores a failure for the job to read. Published numbers that are still valid are kept."""
    before = read_published(attempt)
    if before == failure:
        return
    with suppress(OSError):  # the caller reports the failure either way
        if before and before.state != "failed":
            # Cleaned numbers could never be computed again, and no reader takes them anyway.
            if not (failure.withdrawn and not before.cleaned) and not _is_foreign(attempt, before):
                return
            attempt.delete(paths.PREDICTIONS)
        if paths.is_attempt(attempt.list().files):  # or a deleted folder would come back
            replace_record(attempt, paths.METRICS, failure)


def publish_abandonment(attempt: Attempt, reason: str) -> None:
    """Tells a waiting job to give up. The record stops counting once any rank moves again."""
    digest = read_progress(attempt.folder, attempt.files).digest
    with suppress(OSError):
        if paths.is_attempt(attempt.folder.list().files):
            record = Abandoned(reason=reason, digest=digest)
            replace_record(attempt.folder, paths.ABANDONED, record)


def _is_foreign(attempt: Folder, published: Published) -> bool:
    """Tells whether the numbers are those of a deleted run, whose folder a rerun now has."""
    claim = read_if_valid(attempt, paths.record_file(0, "start"), Start)
    marker = read_if_valid(attempt, paths.record_file(0, "marker"), Start)
    if not (claim and marker and published.nonces):
        return False
    return claim.nonce == marker.nonce and marker.nonce not in published.nonces


def publish_order(evaluation: Evaluation, before: Published, named: list[str]) -> Published:
    """Stores a new order of the metrics' names, which needs no samples."""
    stored = named != before.named and read_published(evaluation.folder)
    if stored and evaluation.is_source_of(stored):
        with suppress(OSError):  # a root that can only be read still has its numbers
            _store(evaluation, replace(stored, named=named))
    return replace(before, named=named)


def _with_stored(evaluation: Evaluation, record: Published) -> Published:
    """Adds what is stored at this moment, since another aggregator may have added its own."""
    stored = read_published(evaluation.folder)
    if not (stored and evaluation.is_source_of(stored)):
        return record
    return add_to(without_outdated(stored, evaluation), record)


def _store(evaluation: Evaluation, record: Published, file: str = paths.METRICS) -> Published:
    _require_still_stored(evaluation)
    replace_record(evaluation.folder, file, record)
    return record


def _require_still_stored(evaluation: Evaluation) -> None:
    """Raises `Replaced` where a write would bring a deleted folder back, or land in a rerun's."""
    if not evaluation.is_still_stored():
        raise Replaced
