"""Reads the notices that writers leave in a bucket, with one listing for each look."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from aggregator.directory.discovery import is_within
from aggregator.directory.liveness import Clock
from writer.errors import EvaluationFailed
from writer.format import notices, paths
from writer.format.records import Record, encode_record, read_record
from writer.storage.buckets.limits import is_outage
from writer.storage.folder import Folder

_ASK_AGAIN_SECONDS = 600.0


class NoticeReader:
    """Finds the attempts at or under `top` that have a new notice. It deletes none.

    With `may_ask`, it asks the writers of all roots under `top` to leave their notices in `top`.
    Where nobody has asked, it takes the roots in turn.
    """

    def __init__(self, top: Folder, clock: Clock, *, may_ask: bool) -> None:
        self._top, self._clock, self._may_ask = top, clock, may_ask
        self._roots: deque[Folder] = deque()
        self._seen: dict[Folder, set[paths.NoticeName]] = {}
        self._is_wanted, self._checked_at = False, -math.inf
        self.has_missed_some = False  # at the last look

    def add_root(self, root: Folder) -> None:
        if root not in self._roots:
            self._roots.appendleft(root)

    def look(self, known: Collection[Folder]) -> set[Folder]:
        """Returns the attempts with news. A root's first notices are none if they are `known`."""
        self.has_missed_some = False
        found: set[Folder] = set()
        for folder in self._next_folders():
            with suppress(OSError):  # they will still be there at the next look
                found |= self._read(folder, known)
        return {attempt for attempt in found if is_within(attempt, self._top)}

    def _next_folders(self) -> list[Folder]:
        if above := [root for root in self._roots if not is_within(root, self._top)]:
            return above[:1]
        is_due = self._clock() - self._checked_at >= _ASK_AGAIN_SECONDS
        if not self._is_wanted and is_due and list(self._roots) != [self._top]:
            self._checked_at = self._clock()
            if self._ask():  # what began before that has a notice only in its own root
                return [self._top, *self._roots]
            return [self._top]
        if self._is_wanted or not self._roots:
            return [self._top]
        self._roots.rotate(-1)
        return [self._roots[-1]]

    def _ask(self) -> bool:
        if not self._may_ask:
            return False
        try:
            (self._top / paths.NOTICES).create(paths.NOTICES_WANTED, encode_record(Record()))
        except OSError as error:  # another watcher has asked, or we may only read
            if is_outage(error):
                self._checked_at = -math.inf
            return False
        return True

    def _read(self, folder: Folder, known: Collection[Folder]) -> set[Folder]:
        box = folder / paths.NOTICES
        files = box.list().files
        if folder == self._top:
            if self._is_wanted and paths.NOTICES_WANTED not in files:  # it has been deleted
                self._checked_at = -math.inf
            self._is_wanted = paths.NOTICES_WANTED in files
        listed, before = set(paths.notices_in(files)), self._seen.get(folder)
        self._seen[folder] = listed
        if before is None:
            subjects = {paths.notice_subject(one.path) for one in known}
            before = {one for one in listed if one.subject in subjects}
        elif len(listed - before) >= notices.KEPT:
            self.has_missed_some = True
        new = {one.subject: one for one in sorted(listed - before)}.values()
        found = set()
        for one in new:
            try:
                found.add(folder / read_record(box, one.file, notices.Notice).attempt)
            except OSError:  # if it is still there at the next look, it is new again
                listed.remove(one)
            except EvaluationFailed:  # it is damaged, or of a later format
                continue
        return found
