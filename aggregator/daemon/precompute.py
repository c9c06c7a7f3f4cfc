"""Computes shards' statistics as they land, so that little is left when the last marker does.

This is only ever a head start. A summary counts only if a marker then lists that very checksum, and
the evaluation's layout and metrics are the ones that it was made for.
"""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field

from aggregator.directory.discovery import Attempt
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.pipeline.summarise import ShardSummary, SummaryKey, recipe_of, summarise_shard
from aggregator.planning.plan import Plan
from aggregator.settings import Settings
from aggregator.shards.evaluation import ShardFile
from writer.format import paths
from writer.format.records import Shard, Start, crc32, read_record
from writer.format.result import identity_of
from writer.format.shards import describe_shard
from writer.format.storage import Folder

_MAX_SHARD_BYTES = 256 << 20
_MAX_HELD_BYTES = 1 << 30
_FORGET_AFTER_SECONDS = 900.0


@dataclass
class _Ahead:
    seen: set[str] = field(default_factory=set)
    summaries: dict[SummaryKey, ShardSummary] = field(default_factory=dict)
    plans: dict[str, tuple[Plan, str]] = field(default_factory=dict)
    nbytes: int = 0
    active_at: float = 0.0


class Precomputer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._attempts: dict[Folder, _Ahead] = {}

    def advance(self, attempt: Attempt, seconds: float) -> bool:
        """Works on new shards for about `seconds`. Returns whether some are left."""
        ahead = self._attempts.setdefault(attempt.folder, _Ahead())
        ahead.active_at = time.monotonic()
        for file in attempt.files:
            rank = paths.rank_of_shard(file)
            if rank is None or file in ahead.seen:
                continue
            if sum(one.nbytes for one in self._attempts.values()) > _MAX_HELD_BYTES:
                return False
            if time.monotonic() - ahead.active_at > seconds:
                return True
            ahead.seen.add(file)
            # Whatever is wrong will be found again, and reported, if a marker lists this shard.
            with suppress(Exception):
                self._summarise(attempt.folder, rank, file, ahead)
        return False

    def summaries(self, attempt: Folder) -> dict[SummaryKey, ShardSummary]:
        return self._attempts.get(attempt, _Ahead()).summaries

    def forget(self, attempt: Folder) -> None:
        self._attempts.pop(attempt, None)

    def forget_the_silent(self) -> None:
        since = time.monotonic() - _FORGET_AFTER_SECONDS
        self._attempts = {key: one for key, one in self._attempts.items() if one.active_at > since}

    def _summarise(self, folder: Folder, rank: int, file: str, ahead: _Ahead) -> None:
        data = folder.read(file, _MAX_SHARD_BYTES)
        layout, rows = describe_shard(data)
        if layout.slicing:  # it needs other ranks' shards, which only the markers identify
            return
        if repr(layout) not in ahead.plans:
            named = read_record(folder, paths.record_file(rank, "start"), Start).metrics
            plan = choose_metrics(
                identity_of(folder)[0], named, layout, self._settings, lenient=False
            )
            ahead.plans[repr(layout)] = plan, recipe_of(layout, plan.metrics)
        plan, recipe = ahead.plans[repr(layout)]
        listed = Shard(file, rows, len(data), crc32(data), len(data))
        summary = summarise_shard(ShardFile(folder, rank, listed, data=data), layout, plan.metrics)
        ahead.summaries[listed.file, listed.crc32, listed.bytes, listed.rows, recipe] = summary
        ahead.nbytes += summary.nbytes
