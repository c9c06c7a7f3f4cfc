"""Tells an aggregator that a job started when its work is done.

The job writes the path of each attempt that it opens to standard input, which ends when it exits.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from writer.format import paths
from writer.format.progress import AttemptProgress, read_progress
from writer.format.storage import Folder

# A live rank reports every few seconds, but NFS can hide that for a minute.
SILENCE_SECONDS = 90.0


class ParentJob:
    def __init__(self, lines: Iterable[str]) -> None:
        self._expected: dict[str, tuple[AttemptProgress | None, float]] = {}
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            with suppress(ValueError):
                self._expected[str(json.loads(line))] = (None, 0.0)

    def finished_attempts(self) -> list[Folder] | None:
        """The job's attempts, once it has exited and none of their ranks is still at work."""
        if self._reader.is_alive():
            return None
        waiting = [path for path in self._expected if self._may_yet_finish(path)]
        return None if waiting else [Folder.at(path) for path in self._expected]

    def _may_yet_finish(self, path: str) -> bool:
        folder, (before, since) = Folder.at(path), self._expected[path]
        if before is not None and before.all_committed:
            return False
        files = folder.list().files
        if paths.record_file(0, "marker") not in files:  # rank 0 started us, and it has gone
            return False
        progress = read_progress(folder, files)
        if progress != before:
            self._expected[path] = (progress, since := time.monotonic())
        over = progress.all_committed or progress.world_size is None or progress.explain_abort()
        return not over and time.monotonic() - since < SILENCE_SECONDS
