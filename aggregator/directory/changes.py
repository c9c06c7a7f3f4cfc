"""Finds which steps have changed, at a cost that does not grow with the finished ones.

A schedule says what to list at each look. File events only say where to look first, because inotify
sees nothing that another host writes to NFS.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from aggregator.directory.discovery import holds_attempt, list_or_empty
from aggregator.directory.liveness import Clock
from aggregator.directory.schedules import BucketSchedule, DiskSchedule, Node
from writer.format import paths
from writer.storage.buckets.limits import is_outage
from writer.storage.folder import Folder


class _Failure(NamedTuple):
    """Since when a folder has not been listed, and when to try again."""

    since: float
    retry_at: float


class ChangeTracker:
    """Remembers the folders under `top`, and finds the steps whose files have changed.

    With `may_write`, it may ask in a bucket for the notices of the roots under `top`.
    """

    def __init__(
        self, top: Folder, clock: Clock = time.monotonic, *, may_write: bool = False
    ) -> None:
        self._top, self._clock = top, clock
        self._nodes = {top: Node()}
        self._schedule = (
            BucketSchedule(top, self._nodes, clock, may_write=may_write)
            if top.is_in_bucket
            else DiskSchedule(top, self._nodes, clock)
        )
        self._failed: dict[Folder, _Failure] = {}
        self._stirred: set[Folder] = set()
        self.announced: set[Folder] = set()  # unfinished attempts with a notice at the last look

    def changed_steps(self, hinted_paths: Iterable[str] = ()) -> set[Folder]:
        """Finds the steps whose attempts have changed since the last call. At first, all have."""
        changed: set[Folder] = set()
        hinted = {self._nearest_known(Folder(path, self._top.store)) for path in hinted_paths}
        failed = {one for one, failure in self._failed.items() if failure.retry_at <= self._clock()}
        self._relist_all(hinted | failed | self._schedule.due(), changed)
        announced, self._stirred = self._schedule.announced() | self._stirred, set()
        self._relist_all(set(map(self._nearest_known, announced)), changed)
        nodes = {one: self._nodes[one] for one in announced if one in self._nodes}
        self.announced = {
            one for one, node in nodes.items() if node.files_hash is not None and not node.finished
        }
        for attempt in self.announced:
            self.follow(attempt)
        return changed

    def follow(self, attempt: Folder) -> None:
        """Checks a live attempt often for a while, even if no file is added to it."""
        if attempt in self._nodes:
            self._schedule.note_activity(attempt)

    def is_following(self, attempt: Folder) -> bool:
        """Tells whether an attempt is worth asking often. In a bucket, a still one is not."""
        return self._schedule.is_following(attempt)

    def _nearest_known(self, folder: Folder) -> Folder:
        while folder not in self._nodes and folder.parent != folder:
            folder = folder.parent
        return folder if folder in self._nodes else self._top

    def _relist_all(self, folders: Iterable[Folder], changed: set[Folder]) -> None:
        pending = list(folders)
        while pending:
            pending.extend(self._relist(pending.pop(), changed))

    def _relist(self, folder: Folder, changed: set[Folder]) -> list[Folder]:
        """Lists a folder again, notes a change, and returns the new folders inside."""
        node = self._nodes.get(folder)
        if node is None:
            return []
        stamp, node.listed_at = folder.changed_at(), self._clock()
        try:
            listing = list_or_empty(folder)
        except OSError as error:  # what we knew stands until a later look
            self._retry_later(folder, error)
            node.stamp, node.has_failed = None, True
            self._schedule.note_activity(folder)
            return []
        node.has_failed = False
        self._failed.pop(folder, None)
        children, files_hash = set(listing.folders), None
        if holds_attempt(folder, listing):
            children, files_hash = set(), hash(tuple(listing.files))
        if (stamp, children, files_hash) == (node.stamp, node.children, node.files_hash):
            return []
        if files_hash is not None or node.files_hash is not None:  # it is an attempt, or was one
            changed.add(folder.parent)
        # A worker that joins adds no file here, but it does change the folder's time stamp.
        if (
            files_hash is not None
            and files_hash == node.files_hash
            and paths.is_resumable(folder.name)
        ):
            self._stirred.add(folder)
        for name in node.children - children:
            self._forget(folder / name, changed)
        added = [folder / name for name in children - node.children]
        for child in added:
            self._nodes[child] = Node()
            self._schedule.add(child)
        finished = paths.METRICS in listing.files
        self._nodes[folder] = Node(
            stamp, node.listed_at, children, files_hash, node.listed_at, finished
        )
        self._schedule.note_activity(folder)
        return added

    def _retry_later(self, folder: Folder, error: OSError) -> None:
        """Plans the next try. It never gives up, since no notice comes twice, but it backs off."""
        now = self._clock()
        since = self._failed[folder].since if folder in self._failed else now
        self._failed[folder] = _Failure(since, now if is_outage(error) else now + (now - since))

    def _forget(self, folder: Folder, changed: set[Folder]) -> None:
        if self._nodes[folder].files_hash is not None:
            changed.add(folder.parent)
        self._schedule.forget(folder)
        self._failed.pop(folder, None)
        for name in self._nodes.pop(folder).children:
            self._forget(folder / name, changed)
