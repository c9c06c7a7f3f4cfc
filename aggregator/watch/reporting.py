"""Decides what is news about an attempt, so that the daemon reports each outcome once."""

from __future__ import annotations

from dataclasses import dataclass, replace

from aggregator.directory.discovery import Attempt
from aggregator.results.status import Phase, Status
from writer.format.result import Result, read_published


@dataclass(slots=True)
class LastReport:
    """What was last reported of one attempt. `outcome` is a hash of its phase and its rows."""

    outcome: int | None = None
    progress: tuple[int, ...] | None = None
    superseded: bool = False
    is_cut_off: bool = False

    def news(self, status: Status, shown: Status) -> Result | None:
        """Returns the result of `shown`, if `status` is an outcome that has not been reported."""
        attempt = status.attempt
        has_ended = status.phase in (Phase.FAILED, Phase.ABANDONED) and not attempt.superseded
        if not (has_ended or status.phase is Phase.COMPLETE):
            return None
        # Shard names hold a nonce, so a folder that was emptied and reused is news again.
        shards = tuple(file for file in attempt.files if file.endswith(".000000.parquet"))
        done = status.record.progress and status.record.progress["done"]
        rows = status.evaluation.digest if status.evaluation else (shards, done)
        before, self.outcome = self.outcome, hash((status.phase, rows))
        if self.outcome == before or (status.record.cleaned and before is not None):
            return None
        result = shown.result()
        return replace(result, withdrawn=True) if _leaves_a_gap(attempt) else result

    def has_advanced(self, status: Status) -> bool:
        """Tells whether a resumable attempt's counts of samples and workers are news."""
        if not (progress := status.record.progress) or status.attempt.superseded:
            return False
        logging = sum(one.is_logging for one in status.activity.ranks)
        counts = progress["done"], progress["live"], progress["gone"], logging
        before, self.progress = self.progress, counts
        return self.progress != before

    def note_standing(self, attempt: Attempt) -> bool:
        """Tells whether the attempt must be reported again, because of the others of its name."""
        is_back = self.superseded and not attempt.superseded  # such as when resume= opens it again
        is_withdrawn = not self.is_cut_off and _leaves_a_gap(attempt)
        self.superseded, self.is_cut_off = attempt.superseded, attempt.is_cut_off
        return is_back or is_withdrawn


def _leaves_a_gap(attempt: Attempt) -> bool:
    """Tells whether a rerun has cut an attempt off, and has no result to put in its place."""
    if not (attempt.is_cut_off and attempt.standings):
        return False
    current = attempt.standings.current(attempt.key[0])
    results = (read_published(attempt.folder.parent / name) for name in current)
    return not any(one and one.state == "complete" for one in results)
