"""Says in one place which attempts have news, so that a watcher of a bucket lists one prefix.

Notices are hints. No result depends on one, and no two clocks are compared.
"""

from __future__ import annotations

import time
from contextlib import suppress

from writer.format import paths
from writer.format.records import Record, read_if_valid, replace_record
from writer.format.storage import Folder

KEPT = 300  # well within one page of a listing


class Notice(Record, frozen=True, kw_only=True):
    """Names an attempt, by its path from the folder that holds `paths.NOTICES`."""

    attempt: str


def post_notices(attempt: Folder) -> None:
    """Leaves a notice in the root, and in each folder above it where a watcher has asked for one.

    It does nothing on a file system, and raises no `OSError`.
    """
    if not attempt.is_in_bucket:
        return
    folder = attempt.parent.parent.parent
    _post(folder, attempt)
    while (folder := folder.parent).is_in_bucket:
        if read_if_valid(folder / paths.NOTICES, paths.NOTICES_WANTED, Record):
            _post(folder, attempt)


def _post(folder: Folder, attempt: Folder) -> None:
    """Adds a notice, then deletes the attempt's earlier ones and the oldest of the others."""
    notices, subject = folder / paths.NOTICES, paths.notice_subject(attempt.path)
    with suppress(OSError):
        earlier = paths.notices_in(notices.list().files)
        # The time only keeps a name from being used again after the folder has been emptied.
        number = max(earlier[-1].number + 1 if earlier else 0, int(time.time()))
        notice = Notice(attempt=attempt.path.removeprefix(folder.path_of("")))
        replace_record(notices, paths.NoticeName(number, subject).file, notice)
        kept = set([one for one in earlier if one.subject != subject][1 - KEPT :])
        # Only a few, since many ranks may be doing the same.
        for old in [one for one in earlier if one not in kept][-8:]:
            notices.delete(old.file)
