"""Calls the scorers for an unfinished attempt's shards, as they land.

Nothing here decides a number: a verdict counts only if a kept row then has its very digest.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aggregator.custom.isolation import waiting_for_scorer
from aggregator.parallel import Cancelled
from aggregator.shards.files import rank_of_shard
from aggregator.shards.shard_file import Columns, ShardFile, TransientFailure
from aggregator.shards.unlisted import open_unlisted
from aggregator.verdicts.calling import Calls, Row, rows_of
from aggregator.verdicts.named import NamedScorer, Refused
from aggregator.verdicts.store import VerdictStore
from aggregator.verdicts.update import check_names
from writer.format import paths
from writer.format.arrays import Array, ids_at, take_rows
from writer.format.columns import DRAW, INDEX
from writer.format.records import Layout, Start, read_record
from writer.format.resumable.ledger import Ledger
from writer.storage.folder import Folder


class _Landed(NamedTuple):
    """A shard, each row's id and draw, and the first row that could be a sampler's padding."""

    shard: ShardFile
    layout: Layout
    keys: list[Any]
    padding_from: int


class EarlyScoring:
    """Scores one attempt's shards in a thread, so that the daemon never waits for a call."""

    def __init__(self, folder: Folder, scorers: Sequence[NamedScorer]) -> None:
        self._folder, self._scorers = folder, list(scorers)
        self._ledger = Ledger(folder) if paths.is_resumable(folder.name) else None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._offered: Sequence[str] = ()
        self._commits: object = None
        self._is_stopping = False
        self._stores: dict[str, VerdictStore] = {}
        self._failed: set[tuple[str, str]] = set()
        self._seen: set[str] = set()
        self._unscored: dict[str, _Landed] = {}
        self._rows_of_rank: dict[int, int] = {}
        # For each id and draw, the copy to keep: its row in its rank, the rank and the file.
        self._first: dict[Any, tuple[int, int, str]] = {}

    def offer(self, files: Sequence[str], commits: object = None) -> None:
        """Starts to score the attempt's shards, and returns at once.

        Workers add nothing to the attempt's `files`, so `commits` must change when they commit.
        """
        with self._lock:
            if (files, commits) == (self._offered, self._commits) and not self._is_stopping:
                return
            self._offered, self._commits, self._is_stopping = list(files), commits, False
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def stop(self, *, wait: bool) -> None:
        """Begins no more calls. With `wait`, those under way have been stored when it returns."""
        with self._lock:
            self._is_stopping, thread = True, self._thread
        if thread and wait:
            with waiting_for_scorer():
                thread.join()

    def _run(self) -> None:
        files: Sequence[str] | None = None
        while True:
            with self._lock:
                if self._is_stopping or files is self._offered:
                    self._thread = None
                    return
                files = self._offered
            # Whatever is wrong will be found again, and reported, once the attempt is complete.
            with suppress(Exception, Cancelled):
                self._score(files)

    def _score(self, files: Sequence[str]) -> None:
        shards = self._shards_that_count(files)
        for file in self._unscored.keys() - shards:  # merged, so a new shard has its rows
            for key in self._unscored.pop(file).keys:
                if key in self._first and self._first[key][2] == file:
                    del self._first[key]
        for file in shards:
            if file not in self._seen and self._scorers and not self._is_stopping:
                self._seen.add(file)
                self._look_at(file)
        if not self._unscored:
            return
        waiting = self._shards_with_possible_padding()
        for scorer in list(self._scorers):
            if scorer.name not in self._stores:
                self._stores[scorer.name] = VerdictStore(
                    self._folder, scorer.name, scorer.version, scorer
                )
            layout = next(iter(self._unscored.values())).layout
            check = partial(check_names, scorer.name, layout, {})
            calls = Calls(scorer.metric, self._stores[scorer.name], check)
            try:
                calls.make(self._rows(scorer.name, waiting), lambda: not self._is_stopping)
            except Refused:
                calls.has_given_up = True
            self._failed.update((scorer.name, digest) for digest in calls.failures)
            if calls.has_given_up:
                self._scorers.remove(scorer)
        if not self._is_stopping:
            self._unscored = {file: self._unscored[file] for file in waiting}

    def _shards_that_count(self, files: Sequence[str]) -> list[str]:
        """Lists the ranks' shards, or those that workers have committed, each writer's in order."""
        if self._ledger is None:
            return sorted(file for file in files if rank_of_shard(file) is not None)
        self._ledger.refresh(files)
        return [self._ledger.shards[key].shard.file for key in sorted(self._ledger.shards)]

    def _look_at(self, file: str) -> None:
        if not (opened := open_unlisted(self._folder, file)):
            return
        (in_memory, layout), rank = opened, rank_of_shard(file)
        listed, rows = in_memory.listed, in_memory.listed.rows
        columns, batch_rows = in_memory.read(layout, [INDEX, *({DRAW} & layout.columns.keys())])
        ids = ids_at(columns[INDEX], np.arange(rows))
        keys = list(zip(ids, columns[DRAW].to_pylist(), strict=True)) if DRAW in columns else ids
        start = 0 if rank is None else self._rows_of_rank.get(rank, 0)
        for at, key in enumerate(keys):
            copy = (start + at, rank or 0, file)
            if key not in self._first or (rank is not None and copy < self._first[key]):
                self._first[key] = copy
        if rank is not None:
            self._rows_of_rank[rank] = start + rows
        # Padding fills a rank's last batch. In its only batch, it is at most the last id.
        last_batch = rows - int(batch_rows[-1])
        padding_from = last_batch if start + last_batch else ids.index(ids[-1])
        shard = ShardFile(self._folder, rank or 0, listed, start)
        self._unscored[file] = _Landed(shard, layout, keys, padding_from)

    def _shards_with_possible_padding(self) -> set[str]:
        """Finds each rank's newest shard, while a rank that may have the first copies has none."""
        if not (ranks := self._rows_of_rank):
            return set()
        start = read_record(self._folder, paths.record_file(min(ranks), "start"), Start)
        if len(ranks) >= start.world_size:
            return set()
        return {
            file
            for file, (shard, *_) in self._unscored.items()
            if shard.rank and shard.first_row + shard.listed.rows == ranks[shard.rank]
        }

    def _rows(self, scorer: str, waiting: set[str]) -> Iterator[Row]:
        for file, (shard, layout, keys, padding_from) in self._unscored.items():
            firsts = [
                at
                for at, key in enumerate(keys[: padding_from if file in waiting else None])
                if self._first[key] == (shard.first_row + at, shard.rank, file)
            ]
            try:
                rows = rows_of(_read(shard, layout, np.array(firsts))) if firsts else iter(())
            except TransientFailure:  # it may have been merged and deleted while others were scored
                waiting.add(file)
                continue
            for row in rows:
                if not (
                    self._stores[scorer].find(row.digest) or (scorer, row.digest) in self._failed
                ):
                    yield row


def _read(shard: ShardFile, layout: Layout, rows: Array) -> Columns:
    columns, _ = shard.read(layout, [INDEX, *layout.columns])
    return {name: take_rows(column, rows) for name, column in columns.items()}
