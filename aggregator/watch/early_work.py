"""Works on shards as they land, so that little is left to do when the last marker does.

If an evaluation has scorers, it calls those. Otherwise it computes each shard's statistics.
Such a summary counts only if a marker then lists that very checksum, and the evaluation's layout
and metrics are the ones that it was made for.
"""

from __future__ import annotations

from contextlib import suppress

from aggregator.directory.discovery import Attempt
from aggregator.directory.liveness import AttemptWatch, Clock
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.summarise import (
    ShardSummary,
    SummaryKey,
    built_ins_of,
    method_of,
    summarise_shard,
    summary_key,
)
from aggregator.planning.plan import Planned
from aggregator.results.status import Phase, read_status
from aggregator.settings import Settings
from aggregator.shards.files import rank_of_shard
from aggregator.shards.shard_file import ShardFile
from aggregator.shards.unlisted import open_unlisted
from aggregator.sidecar.parent_job import ParentJob
from aggregator.verdicts.early import EarlyScoring
from aggregator.verdicts.named import Refused, scorers_of
from writer.format import paths
from writer.format.records import Layout, Start, read_record
from writer.format.result import identity_of
from writer.storage.folder import Folder

_TURN_SECONDS = 0.5  # then finished evaluations get theirs
_MAX_SUMMARY_BYTES = 1 << 30
_DROP_SUMMARIES_AFTER_SECONDS = 900.0


class EarlyWork:
    """The work under way on all unfinished attempts."""

    def __init__(
        self, settings: Settings, memory_bytes: int, parent: ParentJob | None, clock: Clock
    ) -> None:
        self._settings, self._parent, self._clock = settings, parent, clock
        self._most_bytes = min(_MAX_SUMMARY_BYTES, memory_bytes // 8)
        self._scorings: dict[Folder, EarlyScoring] = {}
        self._precomputers: dict[Folder, _Precomputer] = {}

    def begin(self, attempt: Attempt, watch: AttemptWatch, *, is_old: bool) -> None:
        """Takes an attempt on. One that `is_old`, from before the daemon started, may be dead."""
        folder, parent = attempt.folder, self._parent
        if attempt.superseded or folder in self._scorings or folder in self._precomputers:
            return
        with suppress(Refused, OSError):  # either is reported when the attempt is scored
            settings = parent.early_settings(attempt, self._settings) if parent else self._settings
            if settings is None:
                return
            if scorers := scorers_of(identity_of(folder)[0], settings):
                if not is_old or watch.was_written_lately(attempt):
                    self._scorings[folder] = EarlyScoring(folder, scorers)
            elif not is_old:
                self._precomputers[folder] = _Precomputer(settings)

    def advance(self, attempt: Attempt, commits: object, changed_at: float) -> bool:
        """Works on the attempt's new shards for one turn, and tells whether it needs another."""
        began = self._clock()
        if scoring := self._scorings.get(attempt.folder):
            scoring.offer(attempt.files, commits)
        if began - changed_at > _DROP_SUMMARIES_AFTER_SECONDS:
            self._precomputers.pop(attempt.folder, None)
        if precomputer := self._precomputers.get(attempt.folder):
            for file in precomputer.new_shards(attempt):
                if sum(one.nbytes for one in [*self._precomputers.values()]) > self._most_bytes:
                    break
                if self._clock() - began > _TURN_SECONDS:
                    return True
                precomputer.add(attempt.folder, file)
        return False

    def finish(self, attempt: Attempt) -> dict[SummaryKey, ShardSummary]:
        """Returns the summaries of an attempt that is about to be scored. Any thread may call."""
        scoring = self._scorings.get(attempt.folder)
        with suppress(OSError):
            if scoring and read_status(attempt).phase is not Phase.WRITING:
                scoring.stop(wait=True)  # or the calls under way would be made twice
        precomputer = self._precomputers.get(attempt.folder)
        return precomputer.summaries if precomputer else {}

    def drop(self, attempt: Folder, *, wait: bool = False) -> None:
        """Stops the work on an attempt. With `wait`, the calls under way are stored first."""
        self._precomputers.pop(attempt, None)
        if scoring := self._scorings.pop(attempt, None):
            scoring.stop(wait=wait)


class _Precomputer:
    """Makes and holds the summaries of one unfinished attempt's shards."""

    def __init__(self, settings: Settings) -> None:
        self.summaries: dict[SummaryKey, ShardSummary] = {}
        self.nbytes = 0
        self._settings = settings
        self._seen: set[str] = set()
        self._plans: dict[str, tuple[list[Planned], str]] = {}

    def new_shards(self, attempt: Attempt) -> list[str]:
        unseen = (file for file in attempt.files if file not in self._seen)
        return [file for file in unseen if rank_of_shard(file) is not None]

    def add(self, folder: Folder, file: str) -> None:
        """Summarises one shard, if it can."""
        self._seen.add(file)
        # Whatever is wrong will be found again, and reported, if a marker lists this shard.
        with suppress(Exception):
            if opened := open_unlisted(folder, file):
                self._summarise(folder, *opened)

    def _summarise(self, folder: Folder, shard: ShardFile, layout: Layout) -> None:
        if repr(layout) not in self._plans:
            named = read_record(folder, paths.record_file(shard.rank, "start"), Start).metrics
            plan = choose_metrics(
                identity_of(folder)[0], named, layout, self._settings, lenient=False
            )
            built_ins = built_ins_of(plan.metrics)  # users' code could hold up the daemon
            self._plans[repr(layout)] = built_ins, method_of(layout, built_ins)
        metrics, method = self._plans[repr(layout)]
        summary = summarise_shard(shard, layout, metrics)
        self.summaries[summary_key(shard.listed, method)] = summary
        self.nbytes += summary.nbytes
