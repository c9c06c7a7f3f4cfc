"""Follows an unsealed resumable attempt: how many samples are done, and which workers are live."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from aggregator.directory.discovery import Attempt
from writer.format.progress import RankProgress
from writer.format.resumable import workers
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Heartbeat
from writer.format.resumable.seal import is_covered
from writer.format.resumable.suspects import explain_suspects
from writer.format.resumable.terms import terms_of
from writer.format.resumable.workers import Sighting, WorkerWatch
from writer.format.storage import Folder


@dataclass(frozen=True)
class Advance:
    """How far a resumable attempt has come. `quiet_seconds` is 0 while any worker may be live."""

    done: int
    size: int | None
    key: Any
    is_covered: bool
    workers: list[RankProgress]
    quiet_seconds: float
    suspects: str | None

    @property
    def live(self) -> list[RankProgress]:
        return [worker for worker in self.workers if worker.state == "live"]

    @property
    def samples_per_second(self) -> float:
        return sum(one.rows / one.elapsed_seconds for one in self.live if one.elapsed_seconds)

    @property
    def seconds_left(self) -> float | None:
        rate = self.samples_per_second
        return max(0, self.size - self.done) / rate if rate and self.size is not None else None

    def to_dict(self) -> dict[str, float | None]:
        fields = ("done", "size", "samples_per_second", "seconds_left")
        counts = {"live": len(self.live), "gone": len(self.workers) - len(self.live)}
        return {**{name: getattr(self, name) for name in fields}, **counts}

    def describe(self) -> str:
        share = (
            f" of {self.size:,} samples ({100 * self.done // self.size}%)"
            if self.size
            else " samples"
        )
        pace = ""
        if self.seconds_left is not None:
            left = timedelta(seconds=round(self.seconds_left))
            pace = f", at {self.samples_per_second:,.3g} a second, with about {left} left"
        gone = len(self.workers) - len(self.live)
        text = f"{self.done:,}{share} are done{pace}. Workers: {len(self.live)} live, {gone} gone."
        rerun = "Run the job again with the same resume= to do the rest." * bool(
            gone and not self.live
        )
        return " ".join(filter(None, [text, self.suspects, rerun]))


class WorkerFollower:
    """Reads one attempt's new commits and heartbeats at each look.

    With `use_stamps`, a gone worker's silence counts from its own last time stamp.
    """

    def __init__(self, folder: Folder, *, use_stamps: bool, clock: Callable[[], float]) -> None:
        self._ledger, self._watch = Ledger(folder), WorkerWatch(folder, clock)
        self._use_stamps, self._clock = use_stamps, clock
        self.has_undecided, self._is_first_look = False, True

    def look(self, attempt: Attempt) -> Advance:
        """Raises `OSError` or `EvaluationFailed`."""
        seen, ledger = self._watch.look(), self._ledger
        ledger.refresh(attempt.files)
        terms = terms_of(ledger)
        self.has_undecided = any(one.state == "unknown" for one in seen.values())
        committed = ledger.count_by_worker()  # a killed worker's last heartbeat may be older
        beats = [
            (one.heartbeat, self._seems_gone(one), committed[name])
            for name, one in seen.items()
            if one.heartbeat
        ]
        beats.sort(key=lambda pair: pair[0].written_at - pair[0].elapsed_seconds)
        quiet, self._is_first_look = 0.0, False
        if seen and all(one.state == "gone" for one in seen.values()):
            quiet = self._clock() - max(one.since for one in seen.values())
            if self._use_stamps and beats:
                quiet = max(quiet, time.time() - max(beat.written_at for beat, *_ in beats))
        return Advance(
            len(ledger.done),
            terms.size if terms else None,
            terms.key if terms else None,
            # A stream's workers may have more ids to come, so only they can say that it has ended.
            bool(terms and terms.ids and is_covered(ledger, terms)),
            [_as_progress(number, *pair) for number, pair in enumerate(beats)],
            quiet,
            explain_suspects(attempt.folder, ledger.done, seen),
        )

    def _seems_gone(self, worker: Sighting) -> bool:
        """Tells whether a worker is gone. At first sight, only its stamp can tell."""
        if (
            worker.state == "unknown"
            and self._is_first_look
            and self._use_stamps
            and worker.heartbeat
        ):
            return time.time() - worker.heartbeat.written_at > workers.gone_after(worker.heartbeat)
        return worker.state == "gone"


def _as_progress(number: int, beat: Heartbeat, is_gone: bool, committed: int) -> RankProgress:
    return RankProgress(
        number,
        "gone" if is_gone else "live",
        beat.host,
        max(beat.samples, committed) if is_gone else beat.samples,
        beat.elapsed_seconds,
        written_at=beat.written_at,
    )
