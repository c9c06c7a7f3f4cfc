"""Shares out the batches among workers, by records that are each created once.

A claim is only a hint. If two workers do one chunk, time is lost and nothing else. Taking a chunk
over creates its next generation, so only one worker does.

A chunk is a few seconds' worth of batches, so that claims are rare however quick a batch is. A page
cuts the next stretch of the order into chunks, by the pace of the worker that gets there first.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.records import DamagedRecord, encode_record, read_record
from writer.format.resumable.ids import Id
from writer.format.resumable.order import Order
from writer.format.resumable.records import Claim, Page, create_or_read, read_each
from writer.format.resumable.workers import Sighting, WorkerWatch
from writer.resume.worker import Worker
from writer.storage.folder import Folder

_FEWEST_A_PAGE, _MOST_A_PAGE = 16, 512  # the most still fit one listing of a bucket
# A chunk takes this long, or this share of the time so far.
_CHUNK_SECONDS, _CHUNK_SHARE = 2.0, 0.01
# A worker's share of what is left is at least this many chunks. More workers may yet show up.
_CHUNKS_A_WORKER, _FEWEST_PEERS = 8, 8
# After so many deaths a chunk is claimed by batches, and a batch by samples, to find their cause.
# A job that is preempted again and again loses the same batch only now and then.
_DEATHS_TO_SPLIT_CHUNK, _DEATHS_TO_SPLIT_BATCH = 2, 4


@dataclass(frozen=True)
class Chunk:
    """Some batches, or the one sample at `position`, at the generation of its next claim."""

    folder: Folder
    name: str
    batches: range
    position: int | None = None
    generation: int = 0
    earlier: Sequence[tuple[str, int]] = ()
    deaths: int = 0


@dataclass
class Survey:
    """The unfinished chunks that we may take, and the workers that hold the others."""

    free: list[Chunk] = field(default_factory=list)
    holders: dict[str, Sighting] = field(default_factory=dict)
    has_unclaimed: bool = False  # beyond the last page


def plan_page(start: int, left: int, pace: float, seconds: float, peers: float) -> list[int]:
    """Returns where a page's chunks end among the `left` batches. `pace` is in batches a second.

    Chunks shrink towards the end, so that no slow worker is left with much.
    """
    # Before anyone knows its pace, each page is as long as all before it.
    count = min(_MOST_A_PAGE, max(_FEWEST_A_PAGE, _CHUNKS_A_WORKER * peers if pace else start))
    size = max(1, int(pace * max(_CHUNK_SECONDS, _CHUNK_SHARE * seconds)))
    cuts, parts = [0], _CHUNKS_A_WORKER * max(peers, _FEWEST_PEERS)
    while len(cuts) <= count and cuts[-1] < left:
        cuts.append(cuts[-1] + min(size, math.ceil((left - cuts[-1]) / parts)))
    return cuts[1:]


class Claims:
    """One worker's view of the claims on the batches of `order`."""

    def __init__(self, worker: Worker, order: Order) -> None:
        self._worker, self._order = worker, order
        self._pages = worker.attempt / paths.CLAIMS / order.name
        self._parts = worker.attempt / paths.SUSPECTS
        self.watch = WorkerWatch(worker.attempt)
        self._read: dict[str, Claim] = {}
        self._bounds: dict[int, list[int]] = {}
        self._taken: dict[Folder, dict[str, int]] = {}
        # Ours alone, since users seed the global one, and alike on every worker.
        self._random = random.Random(worker.nonce)
        self._began, self._logged_before = time.monotonic(), worker.heartbeat.samples
        self._first_batch: int | None = None
        self._claimed, self._peers, self.is_near_the_end = 0, 1.0, False
        self.standing_back_seconds = 0.0
        self._note_what_is_done()

    def claim_unclaimed(self) -> Iterator[tuple[int, list[list[int]]]]:
        """Claims the first chunks that nobody has. Yields the epoch, and each batch's positions.

        It ends when the worker gives up its claims, since it runs ahead of the loop. The first
        time, it also leaves the last chunks to quicker workers, and sets `standing_back_seconds`.
        """
        worker, epoch, spread = self._worker, self._worker.heartbeat.epoch, 1.0
        self.watch.look(worker.ledger.unfinished_workers)  # to time their silence while we work
        start, self.standing_back_seconds = max(self._page_starts(), default=0), 0.0
        may_stand_back = not self._claimed
        while start < self._order.count and worker.is_open and epoch == worker.heartbeat.epoch:
            chunks = self._chunks_of(start)
            claimed = paths.latest_claims((self._pages / str(start)).list().files) if chunks else {}
            if not (free := [chunk for chunk in chunks if chunk.name not in claimed]):
                start = max([self._bounds[start][-1], *self._page_starts()])
            elif may_stand_back and self._would_end_last(free[0]):
                self.standing_back_seconds = (time.monotonic() - self._began) / self._claimed
                return
            elif self._create(chunk := self._random.choice(free[: int(spread)]), epoch):
                spread = max(1, 0.8 * spread)  # slowly, so that about one try in seven fails
                self._note_pace(chunk)
                yield epoch, self._undone(chunk)
            else:  # others are at the same place, or a listing is out of date
                self._taken.setdefault(chunk.folder, {})[chunk.name] = 0
                spread = min(4 * spread, _MOST_A_PAGE)

    def survey(self, in_hand: Set[Id], most: int | None = None) -> Survey:
        """Finds out who holds each unfinished chunk, or the `most` that it draws at random.

        The ids `in_hand`, which our own loop has yet to log, are not offered again.
        """
        self._note_what_is_done()
        self._taken.clear()
        starts, survey, ids = self._page_starts(), Survey(), self._order.ids
        pages = np.unique(np.searchsorted(starts, self._left, "right")) - 1
        level = [chunk for at in pages if at >= 0 for chunk in self._chunks_of(starts[at])]
        self._random.shuffle(level)
        level = level[:most]
        end = self._bounds_of(starts[-1])[-1] if starts else 0
        survey.has_unclaimed = len(self._left) > 0 and self._left[-1] >= end
        claimed: list[tuple[Chunk, Claim | None]] = []
        while level:
            found = self._with_claims(level)
            claimed += [(chunk, claim) for chunk, claim in found if not (claim and claim.split)]
            level = [
                part for one, claim in found if claim and claim.split for part in self._split(one)
            ]
        named = {name for chunk, _ in claimed for name, _ in chunk.earlier}
        sightings = self.watch.look(named - {self._worker.nonce})
        for chunk, claim in claimed:
            if claim and (holder := sightings.get(claim.worker)) and holder.holds(claim):
                survey.holders[claim.worker] = holder
            elif any(ids[at] not in in_hand for batch in self._undone(chunk) for at in batch):
                # A cache can make a live worker look dead, but not since before we opened.
                deaths = sum(
                    name in sightings and sightings[name].died_in(epoch, self._worker.opened_at)
                    for name, epoch in chunk.earlier
                )
                survey.free.append(replace(chunk, deaths=deaths))
        survey.free.sort(key=lambda chunk: (chunk.position is not None, chunk.deaths))
        return survey

    def take(self, chunk: Chunk, in_hand: Set[Id]) -> list[list[int]]:
        """Claims a chunk. Returns each batch's positions, or none if it was lost or split."""
        if self._taken.get(chunk.folder, {}).get(chunk.name, -1) >= chunk.generation:
            return []
        limit = _DEATHS_TO_SPLIT_CHUNK if len(chunk.batches) > 1 else _DEATHS_TO_SPLIT_BATCH
        split = chunk.position is None and chunk.deaths >= limit
        if not self._create(chunk, self._worker.heartbeat.epoch, split=split):
            self._taken[chunk.folder] = paths.latest_claims(chunk.folder.list().files)
            return []
        ids, batches = self._order.ids, [] if split else self._undone(chunk)
        return [[at for at in batch if ids[at] not in in_hand] for batch in batches]

    def _note_what_is_done(self) -> None:
        self._is_undone = self._worker.ledger.done.mask(self._order.ids)
        np.logical_not(self._is_undone, out=self._is_undone)
        self._left = self._order.with_any(self._is_undone)

    def _left_in(self, batches: range) -> list[int]:
        start, stop = np.searchsorted(self._left, [batches.start, batches.stop])
        return list(self._left[start:stop].tolist())

    def _undone(self, chunk: Chunk) -> list[list[int]]:
        if chunk.position is not None:
            return [[chunk.position]]
        batches = map(self._order.positions, self._left_in(chunk.batches))
        return [[at for at in batch if self._is_undone[at]] for batch in batches]

    def _split(self, chunk: Chunk) -> list[Chunk]:
        name = self._order.name
        if len(chunk.batches) > 1:
            return [
                Chunk(
                    self._parts,
                    f"{name}-{number}",
                    range(number, number + 1),
                    earlier=chunk.earlier,
                )
                for number in self._left_in(chunk.batches)
            ]
        return [
            Chunk(self._parts, f"{name}-{chunk.batches.start}-{at}", chunk.batches, at)
            for batch in self._undone(chunk)
            for at in batch
        ]

    def _page_starts(self) -> list[int]:
        return sorted(int(name) for name in self._pages.list().folders if paths.is_step(name))

    def _chunks_of(self, start: int) -> list[Chunk]:
        """The chunks of a page that are unfinished, less those that we have found to be taken."""
        bounds, folder = self._bounds_of(start), self._pages / str(start)
        has_work, taken = (
            np.diff(np.searchsorted(self._left, bounds)) > 0,
            self._taken.get(folder, ()),
        )
        return [
            Chunk(folder, str(first), range(first, stop))
            for (first, stop), is_wanted in zip(pairwise(bounds), has_work, strict=True)
            if is_wanted and str(first) not in taken
        ]

    def _bounds_of(self, start: int) -> list[int]:
        if start not in self._bounds:
            folder, bounds = self._pages / str(start), []
            with suppress(DamagedRecord):
                try:
                    bounds = read_record(folder, paths.PAGE, Page).bounds
                except FileNotFoundError:
                    bounds = create_or_read(
                        folder, paths.PAGE, Page(bounds=self._cut_page(start))
                    ).bounds
            if not bounds or bounds[0] != start or min(np.diff(bounds)) < 1:
                later = [one for one in self._page_starts() if one > start]
                bounds = [start, min(later, default=start + 1)]
            self._bounds[start] = bounds
        return self._bounds[start]

    def _cut_page(self, start: int) -> list[int]:
        end = min((one for one in self._page_starts() if one > start), default=self._order.count)
        left = self._left[np.searchsorted(self._left, start) : np.searchsorted(self._left, end)]
        seconds = time.monotonic() - self._began
        logged = (self._worker.heartbeat.samples - self._logged_before) * self._order.count
        pace = logged / len(self._order.ids) / seconds
        cuts = plan_page(start, len(left), pace, seconds, self._peers)
        bounds = [start, *(int(left[at]) for at in cuts if at < len(left))]
        is_full = cuts and cuts[-1] < len(left) and end == self._order.count
        return bounds if is_full else [*bounds, end]

    def _note_pace(self, chunk: Chunk) -> None:
        """Estimates how many workers of our pace there are, from the share that we have had."""
        first, stop = np.searchsorted(
            self._left, [chunk.batches.start, chunk.batches.stop]
        ).tolist()
        self._first_batch = first if self._first_batch is None else self._first_batch
        if self._claimed:
            self._peers = max(1, (first - self._first_batch) / self._claimed)
            self._worker.heartbeat.slow_down_for(self._peers)
        self._claimed += stop - first
        self.is_near_the_end = len(self._left) - stop < 8 * self._peers * (stop - first)

    def _would_end_last(self, chunk: Chunk) -> bool:
        """Tells whether the others would do all the rest in the time that we take for a batch."""
        left = len(self._left) - int(np.searchsorted(self._left, chunk.batches.start))
        workers = self._worker.attempt / paths.WORKERS  # each may have a batch in hand
        return left < self._peers and left + len(workers.list().files) < self._peers

    def _with_claims(self, chunks: Sequence[Chunk]) -> list[tuple[Chunk, Claim | None]]:
        """Pairs each chunk with its latest claim, or with None if that is absent or damaged."""
        folders = {chunk.folder for chunk in chunks}
        latest = {folder: paths.latest_claims(folder.list().files) for folder in folders}

        def read(chunk: Chunk) -> tuple[Chunk, Claim | None]:
            if (generation := latest[chunk.folder].get(chunk.name)) is None:
                return chunk, None
            path = chunk.folder.path_of(file := paths.claim_file(chunk.name, generation))
            try:
                claim = self._read[path] = self._read.get(path) or read_record(
                    chunk.folder, file, Claim
                )
            except FileNotFoundError:  # if it is only late, taking its very place will fail
                return replace(chunk, generation=generation), None
            except (OSError, EvaluationFailed):
                return replace(chunk, generation=generation + 1), None
            earlier = [*claim.earlier, *[(claim.worker, claim.epoch)] * (not claim.split)]
            return replace(chunk, generation=generation + 1, earlier=earlier), claim

        return read_each(self._pages, read, chunks)

    def _create(self, chunk: Chunk, epoch: int, *, split: bool = False) -> bool:
        claim = Claim(
            worker=self._worker.nonce,
            epoch=epoch,
            earlier=list(chunk.earlier[-16:]),
            deaths=chunk.deaths,
            split=split,
            id=None if chunk.position is None else self._order.ids[chunk.position],
        )
        try:
            chunk.folder.create(
                paths.claim_file(chunk.name, chunk.generation), encode_record(claim)
            )
        except FileExistsError:
            return False
        return True
