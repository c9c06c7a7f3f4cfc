"""Tells an aggregator that a job started when its work is done.

The job writes the path of each attempt that it opens to standard input, which ends when it exits.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import Clock, SilenceTimer
from aggregator.results.status import Phase, read_status
from writer.format import paths
from writer.format.storage import Folder

# A live rank reports every few seconds, but NFS can hide that for a minute.
SILENCE_SECONDS = 90.0


class ParentJob:
    """Reads the attempts that the job opens, and tells when none of them can still commit."""

    def __init__(self, lines: Iterable[str], clock: Clock = time.monotonic) -> None:
        self._attempts: list[Folder] = []
        self._unfinished: dict[Folder, SilenceTimer] = {}
        self._reader = threading.Thread(target=self._read, args=(lines, clock), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str], clock: Clock) -> None:
        for line in lines:
            with suppress(ValueError):
                self._attempts.append(Folder.at(str(json.loads(line))))
                self._unfinished[self._attempts[-1]] = SilenceTimer(SILENCE_SECONDS, clock=clock)

    def finished_attempts(self) -> list[Folder] | None:
        """Returns the job's attempts, once it has exited and none of their ranks is at work."""
        if self._reader.is_alive():
            return None
        self._unfinished = {
            folder: timer
            for folder, timer in self._unfinished.items()
            if _may_commit(folder, timer)
        }
        return None if self._unfinished else self._attempts


def _may_commit(folder: Folder, timer: SilenceTimer) -> bool:
    if paths.is_resumable(folder.name):  # a worker starts us only once it is sealed
        return False
    files = folder.list().files
    if paths.record_file(0, "marker") not in files:  # rank 0 started us, and it has gone
        return False
    return read_status(Attempt(folder, "", files), timer).phase is Phase.WRITING
