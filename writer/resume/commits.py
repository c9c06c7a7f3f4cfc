"""Commits each of a worker's shards as soon as it is written."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from writer.capture.batch import Batch
from writer.format import paths
from writer.format.columns import DRAW
from writer.format.records import Layout, Shard, encode_record
from writer.format.result import identity_of
from writer.format.resumable.records import Commit, Id, Terms
from writer.format.storage import Folder
from writer.resume.ids import values_of


class DrawCounter:
    """Finds the ids whose last draw has arrived, and which shards their draws are in."""

    def __init__(self, draws: int | None) -> None:
        self._draws = draws or 1
        self._unfinished: dict[Id, tuple[set[int], set[int]]] = {}

    def add(self, ids: list[Id], batch: Batch, shard: int = 0) -> tuple[list[Id], set[int]]:
        """Returns the ids that this batch finishes, and the shards that hold their rows."""
        if self._draws == 1:
            return ids, set()
        finished, needed = [], set[int]()
        for sample, draw in zip(ids, values_of(batch.columns[DRAW]), strict=True):
            draws, shards = self._unfinished.setdefault(sample, (set(), set()))
            draws.add(draw)
            shards.add(shard)
            if len(draws) == self._draws:
                finished.append(sample)
                needed |= self._unfinished.pop(sample)[1]
        return finished, needed


class Committer:
    """Names a worker's shards for its `Flusher`, and writes a commit record after each."""

    after_failure = (
        "What was committed before is kept. Check the space and permissions there, then run the "
        "job again to do what is left."
    )

    def __init__(
        self,
        attempt: Folder,
        worker: str,
        host: str,
        terms: Terms,
        metrics: list[str],
        meta: Any,
        after: int,
    ) -> None:
        self._attempt, self._worker, self._host = attempt, worker, host
        self._terms, self._metrics, self._meta, self._after = terms, metrics, meta, after
        self._counter, self._lock = DrawCounter(terms.draws), threading.Lock()

    def shard_file(self, number: int) -> str:
        return paths.worker_file(self._worker, number, "shard")

    def on_written(
        self, number: int, shard: Shard, batches: Sequence[Batch], layout: Layout
    ) -> None:
        with self._lock:
            counted = [self._counter.add(values_of(one.index), one, number) for one in batches]
        commit = Commit(
            identity=identity_of(self._attempt),
            worker=self._worker,
            host=self._host,
            terms=replace(self._terms, layout=layout),
            shard=shard,
            ids=[sample for ids, _ in counted for sample in ids],
            needs=sorted({one for _, shards in counted for one in shards} - {number}),
            after=self._after,
            metrics=self._metrics,
            meta=self._meta,
        )
        self._attempt.create(
            paths.worker_file(self._worker, number, "commit"), encode_record(commit)
        )

    def on_progress(self, rows: int, elapsed_seconds: float) -> None:
        """Does nothing: a worker's heartbeat has a thread of its own."""
