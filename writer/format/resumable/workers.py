"""Tells live workers and ranks from gone ones by their heartbeats, and never by their clocks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from writer.format import paths
from writer.format.records import read_if_valid
from writer.format.resumable.records import Claim, Heartbeat, read_each
from writer.storage.folder import Folder

HEARTBEAT_SECONDS = 1.0
GONE_AFTER_SECONDS = 5.0


@dataclass(frozen=True)
class Sighting:
    """A worker as last seen. It is `unknown` until its heartbeat moves or long stands still."""

    heartbeat: Heartbeat | None
    state: Literal["live", "gone", "unknown"]
    since: float  # when we first saw this heartbeat
    looked_at: float
    age: float = 0.0  # at first sight, by the worker's own clock. It is 0 once the beat has moved.

    def holds(self, claim: Claim) -> bool:
        has_released = self.heartbeat is not None and self.heartbeat.epoch > claim.epoch
        return self.state != "gone" and not has_released

    def died_in(self, epoch: int, before: float = math.inf) -> bool:
        """Tells whether it lost its claims by an exception, a stall, or a death `before` then."""
        if (last := self.heartbeat) is None:  # it may only be late to show
            return False
        is_cut_short = last.state == "open" and last.epoch <= epoch and self.state != "live"
        return epoch in last.blamed or (is_cut_short and last.written_at < before)


def beat_seconds(heartbeat: Heartbeat | None) -> float:
    return HEARTBEAT_SECONDS * (heartbeat.slowness if heartbeat else 1)


def gone_after(heartbeat: Heartbeat | None) -> float:
    """How long a heartbeat must stand still for its worker to be gone."""
    return GONE_AFTER_SECONDS * (heartbeat.slowness if heartbeat else 1)


class WorkerWatch:
    """Reads heartbeats, and compares each with the one that it read before."""

    def __init__(
        self,
        attempt: Folder,
        clock: Callable[[], float] = time.monotonic,
        *,
        folder: str = paths.WORKERS,
    ) -> None:
        self._folder, self._clock = attempt / folder, clock
        self._seen: dict[str, Sighting] = {}

    def look(self, workers: Iterable[str] | None = None) -> dict[str, Sighting]:
        """Looks at these workers, or at all. Raises `OSError` if they cannot be listed."""
        if workers is None:
            workers = (file.removesuffix(".json") for file in self._folder.list().files)
        names = sorted(workers)
        return dict(zip(names, read_each(self._folder, self._look_at, names), strict=True))

    def note(self, name: str, heartbeat: Heartbeat | None, began: float | None = None) -> Sighting:
        """Compares a heartbeat, whose reading `began` then or now, with the one before."""
        now = self._clock()
        seen = _compare(self._seen.get(name), heartbeat, now if began is None else began, now)
        self._seen[name] = seen
        return seen

    def doubt(self) -> None:
        """Takes nobody for live until their heartbeat has moved between two looks from now on."""
        for worker, one in self._seen.items():
            state = "unknown" if one.state == "live" else one.state
            self._seen[worker] = replace(one, state=state, looked_at=-math.inf)

    def _look_at(self, worker: str) -> Sighting:
        before, now = self._seen.get(worker), self._clock()
        if before and before.heartbeat and before.heartbeat.state == "closed":
            return before
        # The time is taken before the read, so that a pause of ours is not taken for theirs.
        return self.note(worker, read_if_valid(self._folder, f"{worker}.json", Heartbeat), now)


def _compare(
    before: Sighting | None, heartbeat: Heartbeat | None, began: float, read_at: float
) -> Sighting:
    age = max(0, time.time() - heartbeat.written_at) if heartbeat and not before else 0
    if heartbeat and heartbeat.state == "closed":
        return Sighting(heartbeat, "gone", read_at, began, age)
    if before is None or (heartbeat and not before.heartbeat):  # one reading shows no movement
        return Sighting(heartbeat, "unknown", read_at, began, age)
    if heartbeat and heartbeat != before.heartbeat:
        # A beat at some time since a look long ago says nothing of the present.
        is_recent = read_at - before.looked_at < gone_after(heartbeat)
        return Sighting(heartbeat, "live" if is_recent else "unknown", read_at, began)
    is_gone = began - before.since >= gone_after(before.heartbeat)
    return replace(before, state="gone" if is_gone else before.state, looked_at=began)
