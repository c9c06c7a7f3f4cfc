"""Computes shards' statistics as they land, so that little is left when the last marker does.

A summary counts only if a marker then lists that very checksum, and the evaluation's layout and
metrics are the ones that it was made for.
"""

from __future__ import annotations

from contextlib import suppress

from aggregator.directory.discovery import Attempt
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
from aggregator.settings import Settings
from aggregator.shards.files import rank_of_shard
from aggregator.shards.shard_file import ShardFile
from writer.format import paths
from writer.format.records import Shard, Start, crc32, read_record
from writer.format.result import identity_of
from writer.format.shards import describe_shard
from writer.format.storage import Folder

_MAX_SHARD_BYTES = 256 << 20


class Precomputer:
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
            self._summarise(folder, rank_of_shard(file) or 0, file)

    def _summarise(self, folder: Folder, rank: int, file: str) -> None:
        data = folder.read(file, _MAX_SHARD_BYTES)
        layout, rows = describe_shard(data)
        if layout.slicing:  # it needs other ranks' shards, which only the markers identify
            return
        if repr(layout) not in self._plans:
            named = read_record(folder, paths.record_file(rank, "start"), Start).metrics
            plan = choose_metrics(
                identity_of(folder)[0], named, layout, self._settings, lenient=False
            )
            built_ins = built_ins_of(plan.metrics)  # users' code could hold up the daemon
            self._plans[repr(layout)] = built_ins, method_of(layout, built_ins)
        metrics, method = self._plans[repr(layout)]
        listed = Shard(file, rows, len(data), crc32(data), len(data))
        summary = summarise_shard(ShardFile(folder, rank, listed, data=data), layout, metrics)
        self.summaries[summary_key(listed, method)] = summary
        self.nbytes += summary.nbytes
