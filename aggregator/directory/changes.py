"""Notices which steps have changed, at a cost that does not grow with the finished ones.

Each look checks the folders that were active lately, and a few of the others in turn. File events
only say where to look first, because inotify sees nothing that another host writes to NFS.
"""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from aggregator.directory.discovery import holds_attempt, list_or_empty
from aggregator.directory.liveness import Clock
from writer.format import paths
from writer.format.storage import Folder

_ACTIVE_FOLDERS = 64
_IN_TURN_PER_LOOK = 8
# A folder's time stamp is coarse, so it can miss a change that comes just after another.
_STAMP_TRUSTED_AFTER_SECONDS = 2.5
_UNFINISHED_PAUSE_SECONDS, _FINISHED_PAUSE_SECONDS = 5.0, 600.0


@dataclass
class _Node:
    stamp: int | None = None
    stamp_seen_at: float = 0.0
    children: set[str] = field(default_factory=set)
    files_hash: int | None = None
    listed_at: float = 0.0
    finished: bool = False


class ChangeTracker:
    """Remembers the folders under `top`, and finds the steps whose files have changed."""

    def __init__(self, top: Folder, clock: Clock = time.monotonic) -> None:
        self._top, self._clock = top, clock
        self._has_stamps = "://" not in top.path
        self._nodes = {top: _Node()}
        self._in_turn = deque([top])
        # Apart, so that a run's many steps cannot crowd out the folders where new steps appear.
        self._active_branches: OrderedDict[Folder, None] = OrderedDict()
        self._active_steps: OrderedDict[Folder, None] = OrderedDict()

    def changed_steps(self, hinted_paths: Iterable[str] = ()) -> set[Folder]:
        """Finds the steps whose attempts have changed since the last call. At first, all have."""
        due = {self._nearest_known(Folder(path, self._top.store)) for path in hinted_paths}
        due.update(self._next_in_turn())
        active = {self._top, *self._active_branches, *self._active_steps}
        due.update(folder for folder in active - due if self._may_have_changed(folder))
        changed: set[Folder] = set()
        pending = list(due)
        while pending:
            pending.extend(self._relist(pending.pop(), changed))
        return changed

    def _next_in_turn(self) -> list[Folder]:
        count = min(_IN_TURN_PER_LOOK if self._has_stamps else 1, len(self._in_turn))
        turn = [self._in_turn.popleft() for _ in range(count)]
        turn = [folder for folder in turn if folder in self._nodes]
        self._in_turn.extend(turn)
        return turn

    def _nearest_known(self, folder: Folder) -> Folder:
        while folder not in self._nodes and folder.parent != folder:
            folder = folder.parent
        return folder if folder in self._nodes else self._top

    def _may_have_changed(self, folder: Folder) -> bool:
        node = self._nodes[folder]
        recent = self._clock() - node.stamp_seen_at < _STAMP_TRUSTED_AFTER_SECONDS
        if node.stamp is None and not self._has_stamps:
            # Each listing is a request that costs money, so the quiet are asked more rarely.
            now = self._clock()
            longest = _FINISHED_PAUSE_SECONDS if node.finished else _UNFINISHED_PAUSE_SECONDS
            return now - node.listed_at >= min((now - node.stamp_seen_at) / 10, longest)
        return recent or node.stamp is None or folder.changed_at() != node.stamp

    def _relist(self, folder: Folder, changed: set[Folder]) -> list[Folder]:
        """Lists a folder again, notes a change, and returns the new folders inside."""
        node = self._nodes.get(folder)
        if node is None:
            return []
        stamp, node.listed_at = folder.changed_at(), self._clock()
        try:
            listing = list_or_empty(folder)
        except OSError:  # a stale NFS handle, say: what we knew stands until a later look
            node.stamp = None
            self._mark_active(folder)
            return []
        children, files_hash = set(listing.folders), None
        if holds_attempt(folder, listing):
            children, files_hash = set(), hash(tuple(listing.files))
        if (stamp, children, files_hash) == (node.stamp, node.children, node.files_hash):
            return []
        if files_hash is not None or node.files_hash is not None:  # it is an attempt, or was one
            changed.add(folder.parent)
        for name in node.children - children:
            self._forget(folder / name, changed)
        added = [folder / name for name in children - node.children]
        self._nodes.update((child, _Node()) for child in added)
        self._in_turn.extend(added)
        finished = paths.METRICS in listing.files
        self._nodes[folder] = _Node(
            stamp, node.listed_at, children, files_hash, node.listed_at, finished
        )
        if files_hash is not None and (step := self._nodes.get(folder.parent)):
            step.finished = finished
        self._mark_active(folder)
        return added

    def _mark_active(self, folder: Folder) -> None:
        while folder != self._top:
            in_step = paths.is_step(folder.name) or paths.is_step(folder.parent.name)
            active = self._active_steps if in_step else self._active_branches
            active[folder] = None
            active.move_to_end(folder)
            if len(active) > _ACTIVE_FOLDERS:
                active.popitem(last=False)
            folder = folder.parent

    def _forget(self, folder: Folder, changed: set[Folder]) -> None:
        if self._nodes[folder].files_hash is not None:
            changed.add(folder.parent)
        self._active_branches.pop(folder, None)
        self._active_steps.pop(folder, None)
        for name in self._nodes.pop(folder).children:
            self._forget(folder / name, changed)
