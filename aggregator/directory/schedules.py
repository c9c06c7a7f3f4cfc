"""Chooses what to list at each look: by time stamps on a disk, and by notices in a bucket."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from aggregator.directory.liveness import Clock
from aggregator.directory.notices import NoticeReader
from writer.format import paths
from writer.storage.folder import Folder

_ACTIVE_FOLDERS = 64
_IN_TURN_PER_LOOK, _STAMPS_PER_LOOK = 8, 256
# A folder's time stamp is coarse, so it can miss a change that comes just after another.
_STAMP_TRUSTED_AFTER_SECONDS = 2.5
# On some mounts, such as gcsfuse, a folder's stamp never changes.
_STAMP_TRUSTED_FOR_SECONDS = 10.0

# An idle watcher of a bucket makes these two requests and no other: 11 a minute.
_NOTICES_SECONDS, _IN_TURN_SECONDS = 10.0, 12.0
_FOLLOWED_SECONDS, _FOLLOWED_IF_FINISHED_SECONDS = 45.0, 3.0
_FOLLOWED_PAUSE_SECONDS = 5.0


@dataclass
class Node:
    """A folder as it was last listed. Only an attempt has a `files_hash`."""

    stamp: int | None = None
    changed_at: float = 0.0
    children: set[str] = field(default_factory=set)
    files_hash: int | None = None
    listed_at: float = 0.0
    finished: bool = False
    has_failed: bool = False


class _Turns(OrderedDict[Folder, None]):
    """Folders that are taken in turn."""

    def take(self, count: int) -> list[Folder]:
        for folder in (taken := list(islice(self, count))):
            self.move_to_end(folder)
        return taken


def _is_in_step(folder: Folder) -> bool:
    return paths.is_step(folder.name) or paths.is_step(folder.parent.name)


class DiskSchedule:
    """Checks the stamps of the folders that were active lately, and of many others in turn.

    Whatever the stamps say, the active folders and those where a new step could appear are listed
    every 10 s, and a few others at each look.
    """

    def __init__(self, top: Folder, nodes: Mapping[Folder, Node], clock: Clock) -> None:
        self._top, self._nodes, self._clock = top, nodes, clock
        self._all, self._above_attempts = _Turns({top: None}), _Turns()
        self._above_steps, self._looked_at = _Turns({top: None}), clock()
        # Apart, so that a run's many steps cannot crowd out the folders where new steps appear.
        self._active_branches, self._active_steps = _Turns(), _Turns()

    def due(self) -> set[Folder]:
        due = set(self._all.take(_IN_TURN_PER_LOOK))
        now, before = self._clock(), self._looked_at
        self._looked_at, share = now, (now - before) / _STAMP_TRUSTED_FOR_SECONDS
        due.update(self._above_steps.take(math.ceil(share * len(self._above_steps))))
        active = {self._top, *self._active_branches, *self._active_steps}
        due.update(folder for folder in active - due if self._may_have_changed(folder))
        in_turn = self._above_attempts.take(_STAMPS_PER_LOOK)
        return due | {one for one in in_turn if one.changed_at() != self._nodes[one].stamp}

    def announced(self) -> set[Folder]:
        return set()

    def is_following(self, attempt: Folder) -> bool:
        return True

    def note_activity(self, folder: Folder) -> None:
        if self._nodes[folder].files_hash is not None:
            self._above_steps.pop(folder.parent, None)
        elif folder not in self._above_attempts:  # it may be a step, until an attempt shows so
            self._above_attempts[folder] = self._above_steps[folder] = None
        while folder != self._top:
            active = self._active_steps if _is_in_step(folder) else self._active_branches
            active[folder] = None
            active.move_to_end(folder)
            if len(active) > _ACTIVE_FOLDERS:
                active.popitem(last=False)
            folder = folder.parent

    def add(self, folder: Folder) -> None:
        self._all[folder] = None

    def forget(self, folder: Folder) -> None:
        above = (self._above_attempts, self._above_steps)
        for turns in (self._all, *above, self._active_branches, self._active_steps):
            turns.pop(folder, None)

    def _may_have_changed(self, folder: Folder) -> bool:
        node = self._nodes[folder]
        recent = self._clock() - node.changed_at < _STAMP_TRUSTED_AFTER_SECONDS
        is_due = self._clock() - node.listed_at >= _STAMP_TRUSTED_FOR_SECONDS
        return recent or is_due or node.stamp is None or folder.changed_at() != node.stamp


class BucketSchedule:
    """Reads the notices, and follows an attempt for as long as it shows life.

    It also lists every folder in turn, slowly, since a removal leaves no notice, and nor does a
    writer that may not write one.
    """

    def __init__(
        self, top: Folder, nodes: Mapping[Folder, Node], clock: Clock, *, may_write: bool
    ) -> None:
        self._top, self._nodes, self._clock = top, nodes, clock
        self._notices = NoticeReader(top, clock, may_ask=may_write)
        # These alternate, so that the few folders where new steps appear come round soon.
        self._turns = [_Turns({top: None}), _Turns()]
        self._branches, self._in_steps = self._turns
        self._followed: dict[Folder, float] = {}  # when each last showed life
        self._turn_at = self._notices_at = -math.inf
        self._news_at = clock()

    def due(self) -> set[Folder]:
        now = self._clock()
        self._followed = {one: at for one, at in self._followed.items() if self.is_following(one)}
        due = {
            one
            for one in self._followed
            if now - self._nodes[one].listed_at
            >= _pause(now - self._nodes[one].changed_at, _FOLLOWED_PAUSE_SECONDS)
        }
        if now - self._turn_at >= _IN_TURN_SECONDS:
            self._turn_at = now
            due.update(self._turns[0].take(1) or self._turns[1].take(1))
            self._turns.reverse()
        return due

    def announced(self) -> set[Folder]:
        """Finds the folders that have a new notice, or all if notices have come too fast."""
        now = self._clock()
        if now - self._notices_at < _pause(now - self._news_at, _NOTICES_SECONDS):
            return set()
        self._notices_at = now
        if found := self._notices.look(self._nodes):
            self._news_at = now
        return found | set(self._nodes) if self._notices.has_missed_some else found

    def is_following(self, attempt: Folder) -> bool:
        if attempt not in self._followed:
            return False
        is_finished = self._nodes[attempt].finished
        seconds = _FOLLOWED_IF_FINISHED_SECONDS if is_finished else _FOLLOWED_SECONDS
        return self._clock() - self._followed[attempt] < seconds

    def note_activity(self, folder: Folder) -> None:
        node = self._nodes[folder]
        if node.files_hash is not None:
            self._notices.add_root(folder.parent.parent.parent)
        # An attempt that was finished when it was first listed needs no following.
        is_open = node.files_hash is not None and (folder in self._followed or not node.finished)
        if is_open and not node.has_failed:
            self._followed[folder] = self._clock()

    def add(self, folder: Folder) -> None:
        (self._in_steps if _is_in_step(folder) else self._branches)[folder] = None

    def forget(self, folder: Folder) -> None:
        for known in (self._branches, self._in_steps, self._followed):
            known.pop(folder, None)


def _pause(quiet_seconds: float, longest: float) -> float:
    """Each listing costs money, so what has long been quiet is asked more rarely."""
    return min(max(0.5, quiet_seconds / 4), longest)
