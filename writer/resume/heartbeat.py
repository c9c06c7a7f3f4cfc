"""A worker's heartbeat, and leases, by which one worker does a task for all."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from writer.background import backoff
from writer.commit.pulse import Idleness, Pulse
from writer.format import paths
from writer.format.records import encode_record, replace_record
from writer.format.resumable import workers
from writer.format.resumable.ids import Id
from writer.format.resumable.records import Heartbeat
from writer.storage.folder import Folder

# Past this many workers the beats slow down, so that all together write about as many a second.
_WORKERS_AT_FULL_PACE, _MOST_SLOWNESS = 64, 16


def slowness_for(worker_count: float) -> int:
    return min(_MOST_SLOWNESS, math.ceil(worker_count / _WORKERS_AT_FULL_PACE))


class HeartbeatWriter:
    """Reports that the worker is alive, how much it has logged, and whether its claims hold.

    They lapse by themselves if the clock passes `stall_at`. Raises `OSError`, such as
    `FileExistsError` if the name is taken.
    """

    def __init__(
        self, folder: Folder, name: str, on_beat: Callable[[], None] = lambda: None
    ) -> None:
        self.host, self.team = socket.gethostname(), name
        self.epoch = self._beat = 0
        self.samples = self.in_hand = 0
        self.unlogged: list[Id] = []
        self.stall_at = math.inf
        self._slowness = self._stored_slowness = 1
        self._is_closed = self._has_raised = False
        self._blamed: list[int] = []
        self._folder, self._file, self._on_beat = folder, f"{name}.json", on_beat
        self._opened_at, self._idleness = time.monotonic(), Idleness()
        folder.create(self._file, encode_record(self._next_record()))
        self.pulse = Pulse(self._write, workers.HEARTBEAT_SECONDS)

    def slow_down_for(self, worker_count: float) -> None:
        self._slowness = slowness_for(worker_count)

    def join_team(self, team: str) -> None:
        """Names the peers that log the same ids. It is stored at once, to precede any commit."""
        self.team = team
        self.pulse.beat()

    def release(self) -> None:
        """Gives up every claim made so far."""
        self.epoch, self.stall_at = self.epoch + 1, math.inf
        self.pulse.beat()

    def close(self, blamed_epoch: int | None = None) -> None:
        self._blamed += [] if blamed_epoch is None else [blamed_epoch]
        self._is_closed, self._has_raised = True, blamed_epoch is not None
        self.pulse.beat()
        self.pulse.stop()

    def _write(self) -> None:
        if time.monotonic() > self.stall_at:
            self._blamed.append(self.epoch)
            self.epoch, self.stall_at = self.epoch + 1, math.inf
        replace_record(self._folder, self._file, record := self._next_record())
        if record.slowness != self._stored_slowness:  # only now can watchers know of it
            self._stored_slowness = record.slowness
            self.pulse.seconds = workers.HEARTBEAT_SECONDS * record.slowness
        self._on_beat()

    def _next_record(self) -> Heartbeat:
        self._beat += 1
        return Heartbeat(
            host=self.host,
            team=self.team,
            beat=self._beat,
            slowness=self._slowness,
            state="closed" if self._is_closed else "open",
            epoch=self.epoch,
            blamed=self._blamed,
            raised=self._has_raised,
            samples=self.samples,
            in_hand=self.in_hand,
            unlogged=self.unlogged,
            elapsed_seconds=round(time.monotonic() - self._opened_at, 3),
            idle_seconds=self._idleness.seconds(self.samples),
        )


class Lease:
    """Lets one worker at a time do a task. Like a claim, it is a hint that only saves work."""

    def __init__(self, attempt: Folder, task: str) -> None:
        self._folder, self._task = attempt / paths.LEASES, task
        self._watch = workers.WorkerWatch(attempt, folder=paths.LEASES)

    @contextmanager
    def taken(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        """Yields whether the task is ours. It is not if it `is_done`, or a live worker has it."""
        heartbeat = self._take(is_done)
        try:
            yield heartbeat is not None
        finally:
            if heartbeat:
                heartbeat.close()

    def _take(self, is_done: Callable[[], bool]) -> HeartbeatWriter | None:
        pauses = backoff(workers.HEARTBEAT_SECONDS / 25, workers.HEARTBEAT_SECONDS / 2)
        while not is_done():
            latest = paths.latest_claims(self._folder.list().files).get(self._task, -1)
            holder = f"{self._task}.{latest}"
            state = self._watch.look([holder])[holder].state if latest >= 0 else "gone"
            if state == "live":
                break
            if state == "gone" and not (latest >= 0 and is_done()):
                try:
                    return HeartbeatWriter(self._folder, f"{self._task}.{latest + 1}")
                except FileExistsError:
                    pass
            time.sleep(next(pauses))
        return None
