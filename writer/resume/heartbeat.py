"""Keeps a worker's heartbeat record moving, from a thread that does nothing else."""

from __future__ import annotations

import math
import socket
import threading
import time
from contextlib import suppress

from writer.commit.announcer import Announcer
from writer.format import paths
from writer.format.records import replace_record
from writer.format.resumable import workers
from writer.format.resumable.records import Heartbeat
from writer.format.storage import Folder


class HeartbeatWriter:
    """Reports that the worker is alive, how much it has logged, and whether its claims hold.

    They lapse by themselves if the clock passes `stall_at`.
    """

    def __init__(self, attempt: Folder, worker: str) -> None:
        self.host, self.team = socket.gethostname(), worker
        self.epoch = self._beat = 0
        self.samples = self.in_hand = 0
        self.stall_at = math.inf
        self._blamed: list[int] = []
        self._folder, self._file = attempt / paths.WORKERS, f"{worker}.json"
        self._opened_at = time.monotonic()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.announcer = Announcer(attempt)
        self._write()
        threading.Thread(target=self._run, name="gatherless-heartbeat", daemon=True).start()

    def join_team(self, team: str) -> None:
        """Names the peers that log the same ids. It is stored at once, to precede any commit."""
        self.team = team
        self._try_to_write()

    def release(self, *, blame: bool = False) -> None:
        """Gives up every claim made so far."""
        self._blamed += [self.epoch] * blame
        self.epoch, self.stall_at = self.epoch + 1, math.inf
        self._try_to_write()

    def close(self, blamed_epoch: int | None) -> None:
        self._blamed += [] if blamed_epoch is None else [blamed_epoch]
        self._closed.set()
        self._try_to_write()

    def _run(self) -> None:
        while not self._closed.wait(workers.HEARTBEAT_SECONDS):
            if time.monotonic() > self.stall_at:
                self.release(blame=True)
            else:
                self._try_to_write()

    def _try_to_write(self) -> None:
        with suppress(OSError):  # others then take us for gone, which costs only time
            self._write()

    def _write(self) -> None:
        with self._lock:  # or an earlier beat could land after the last
            self._beat += 1
            heartbeat = Heartbeat(
                host=self.host,
                team=self.team,
                beat=self._beat,
                state="closed" if self._closed.is_set() else "open",
                epoch=self.epoch,
                blamed=self._blamed,
                samples=self.samples,
                in_hand=self.in_hand,
                elapsed_seconds=round(time.monotonic() - self._opened_at, 3),
            )
            replace_record(self._folder, self._file, heartbeat)
            self.announcer.note_activity()
