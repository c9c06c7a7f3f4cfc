"""Notices: small files that name the attempts that changed, so that a watcher lists one prefix.

Notices are hints. No result depends on one, and no two clocks are compared.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress

from writer.format import paths
from writer.format.records import Record, encode_record, read_if_valid
from writer.storage.buckets.limits import RETRY_SECONDS, deadline
from writer.storage.folder import Folder

KEPT = 300  # well within one page of a listing


class Notice(Record, frozen=True, kw_only=True):
    """Names an attempt, by its path from the folder that holds `paths.NOTICES`."""

    attempt: str


def post_notices(attempt: Folder) -> None:
    """Leaves a notice in the root, and in each folder above it where a watcher has asked for one.

    It does nothing on a file system, and raises no `OSError`.
    """
    # Not from the evaluation's `OutageBudget`, or a hint that hangs could cost it its result.
    with deadline(RETRY_SECONDS):
        for folder in folders_to_notify(attempt):
            _post(folder, attempt)


def folders_to_notify(attempt: Folder) -> Iterator[Folder]:
    """The root comes first, so that a watcher that asks too late for its own finds that notice."""
    if not attempt.is_in_bucket:
        return
    yield (folder := attempt.parent.parent.parent)
    while (folder := folder.parent).is_in_bucket:
        if _wants_notices(folder):
            yield folder


def _wants_notices(folder: Folder) -> bool:
    try:
        return read_if_valid(folder / paths.NOTICES, paths.NOTICES_WANTED, Record) is not None
    except OSError:  # credentials often end at the root
        return False


def _post(folder: Folder, attempt: Folder) -> None:
    """Adds a notice, then deletes the attempt's earlier ones and the oldest of the others."""
    notices, subject = folder / paths.NOTICES, paths.notice_subject(attempt.path)
    with suppress(OSError):
        earlier = paths.notices_in(notices.list().files)
        # The time only keeps a name from being used again after the folder has been emptied.
        number = max(earlier[-1].number + 1 if earlier else 0, int(time.time()))
        notice = Notice(attempt=attempt.path.removeprefix(folder.path_of("")))
        # Ranks that start together choose one name, and a bucket limits the writes to an object.
        notices.create(paths.NoticeName(number, subject).file, encode_record(notice))
        kept = set([one for one in earlier if one.subject != subject][1 - KEPT :])
        # Only a few, since many ranks may be doing the same.
        for old in [one for one in earlier if one not in kept][-8:]:
            notices.delete(old.file)
