"""Wakes the daemon when a local file appears. It works without: the timed scan finds the same."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from writer.format import paths

_NEW_ENTRIES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
]
_NO_NEWS = {*paths.HINT_FOLDERS, paths.VERDICTS}


class FileEvents(events.FileSystemEventHandler):
    """Collects the folders under `path` that have gained an entry."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._observer: BaseObserver | None = None
        self._changed = threading.Condition()
        self._folders: set[str] = set()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        folder, name = os.path.split(os.fsdecode(event.dest_path or event.src_path))
        is_hint = not _NO_NEWS.isdisjoint(folder.split(os.sep)[-3:])
        is_hint |= paths.is_resumable(os.path.basename(os.path.dirname(folder)))  # a commit
        if not name.startswith(".") and not is_hint and not name.endswith(".progress.json"):
            with self._changed:
                self._folders.add(folder)
                self._changed.notify()

    def wait(self, seconds: float) -> set[str]:
        """Returns the folders with new entries as soon as there is one, or after `seconds`."""
        if self._observer is None and os.path.isdir(self._path):
            self._observer = Observer()
            with suppress(OSError):  # out of inotify watches, or a folder that is not ours
                self._observer.schedule(self, self._path, recursive=True, event_filter=_NEW_ENTRIES)
                self._observer.start()
        with self._changed:
            self._changed.wait_for(lambda: self._folders, seconds)
            folders, self._folders = self._folders, set()
        return folders

    def close(self) -> None:
        if self._observer is not None and self._observer.is_alive():
            self._observer.stop()
            self._observer.join(timeout=2)
