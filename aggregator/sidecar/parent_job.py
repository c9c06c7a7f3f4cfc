"""Reads what the job that started this aggregator sends, and tells when its work is done.

The job writes a `Message` for each attempt that it opens to standard input, which is a socket
that ends when it exits.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import AttemptWatch, Clock
from aggregator.results.status import Phase, is_plainly_writing, read_status
from aggregator.sidecar.objects import JobObjects
from writer.format import paths
from writer.format.job_metrics import Message
from writer.format.storage import Folder

# A live rank reports every few seconds, but NFS can hide that for a minute.
SILENCE_SECONDS = 90.0


class ParentJob:
    """Reads the attempts that the job opens, and tells when none of them can still commit."""

    def __init__(
        self,
        lines: Iterable[str],
        clock: Clock = time.monotonic,
        *,
        metric_timeout: float | None = None,
    ) -> None:
        self.objects = JobObjects(metric_timeout)
        self._attempts: list[Folder] = []
        self._unfinished: dict[Folder, AttemptWatch] = {}
        self._told = 0
        self._held_back: set[str] = set()
        self._lock = threading.Lock()
        self._has_heard = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(lines, clock), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str], clock: Clock) -> None:
        try:
            with suppress(ConnectionError):  # the job was killed
                for line in lines:
                    with suppress(ValueError, msgspec.DecodeError):
                        self._take(msgspec.json.decode(line, type=Message), clock)
                    self._has_heard.set()
        finally:
            self._has_heard.set()

    def _take(self, message: Message, clock: Clock) -> None:
        attempt = Folder.at(message.attempt)
        if message.is_given_up:
            self._unfinished.pop(attempt, None)
            return
        with self._lock:
            self._attempts.append(attempt)
        self._unfinished[attempt] = AttemptWatch(attempt, SILENCE_SECONDS, clock)
        if message.objects:
            self.objects.add(message)

    def wait_for_first_message(self) -> None:
        """Waits for the attempt that the job started us for, which may be complete already."""
        self._has_heard.wait()

    def new_attempts(self) -> list[Folder]:
        """Returns the attempts that the job has opened since the last call."""
        new = self._attempts[self._told :]
        self._told += len(new)
        return new

    def owns(self, attempt: Folder) -> bool:
        """Tells whether the job has opened an attempt. If not, it may still say so."""
        with self._lock:
            if not (is_ours := attempt in reversed(self._attempts)):
                self._held_back.add(attempt.path)
            return is_ours

    def was_held_back(self, attempt: Folder) -> bool:
        """Tells, once, that `owns` was asked about an attempt before the job had named it."""
        with self._lock:
            was = attempt.path in self._held_back
            self._held_back.discard(attempt.path)
            return was

    def reply(self, text: str) -> None:
        with suppress(OSError):  # the job has gone
            os.write(0, f"{text}\n".encode())

    def finished_attempts(self) -> list[Folder] | None:
        """Returns the job's attempts, once it has exited and none of their ranks is at work."""
        if self._reader.is_alive():
            return None
        self._unfinished = {
            folder: watch
            for folder, watch in self._unfinished.items()
            if _may_commit(folder, watch)
        }
        return None if self._unfinished else self._attempts


def _may_commit(folder: Folder, watch: AttemptWatch) -> bool:
    files = folder.list().files
    # Rank 0 started us, and it has gone. A worker starts us only once nothing is left to commit.
    if paths.record_file(0, "marker") not in files:
        return False
    attempt = Attempt(folder, "", files)
    if is_plainly_writing(attempt) and watch.sample(attempt):
        return True
    return read_status(attempt, watch).phase is Phase.WRITING
