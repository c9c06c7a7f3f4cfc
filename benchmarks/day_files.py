"""Writes the files that many workers would leave after a long time, without running them.

Each worker takes 24 to 30 s for a batch, so it commits after each. SIGTERM stops them all just
before the end. tests/writer/resume/test_limits.py compares these files with real workers' files.
"""

from __future__ import annotations

import heapq
import math
import os
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from writer import Writer
from writer.format import arrays, paths
from writer.format.columns import INDEX
from writer.format.records import Layout, Record, Shard, crc32, encode_record
from writer.format.result import identity_of
from writer.format.resumable.ids import Id, IdSet
from writer.format.resumable.order import Order
from writer.format.resumable.records import Claim, Commits, Committed, Heartbeat, Page, Terms
from writer.format.resumable.rows import Rows
from writer.format.resumable.terms import agree_on
from writer.resume import commits
from writer.resume.claims import plan_page
from writer.resume.heartbeat import slowness_for
from writer.storage.folder import Folder

KEY, METRIC = "bench", "mean:value"
_FASTEST, _SLOWEST = 24.0, 30.0


@dataclass(frozen=True)
class Day:
    """So many workers, which make about so many `commits` each. A sample's value is its number."""

    workers: int
    commits: int
    batch_size: int
    is_text: bool = False

    @property
    def size(self) -> int:
        return self.workers * self.commits * self.batch_size

    def ids(self) -> Sequence[Id]:
        numbers = range(self.size)
        return [f"question-{number:011d}" for number in numbers] if self.is_text else numbers


def values_of(ids: Sequence[Id]) -> arrays.Array:
    return np.array([one[-11:] for one in ids] if isinstance(ids[0], str) else ids, float)  # type: ignore[index]


@dataclass
class _Worker:
    nonce: str
    seconds_a_batch: float
    batches: list[int] = field(default_factory=list)  # by their numbers in the order


def write_day(root: Path, day: Day) -> None:
    Writer(root, size=day.size, resume=KEY).close()
    attempt = root / "eval" / "0" / paths.resumable_attempt(KEY)
    for heartbeat in (attempt / paths.WORKERS).iterdir():
        heartbeat.unlink()
    ids, folder = day.ids(), Folder.at(attempt)
    digest = IdSet.of(ids).digest()
    layout = Layout("string" if day.is_text else "int64", {"value": "float64"}, {}, {}, {})
    bare = Terms(key=KEY, size=day.size)
    agree_on(folder, replace(bare, ids=digest, chunk=day.batch_size))
    agree_on(folder, replace(bare, layout=layout))
    order, draw = Order(ids, digest, day.batch_size), random.Random(0)
    paces = sorted(draw.uniform(_FASTEST, _SLOWEST) for _ in range(day.workers))
    workers = [_Worker(draw.randbytes(6).hex(), pace) for pace in paces]
    order.store(folder)
    _share_out(attempt / paths.CLAIMS / order.name, order.count, workers)
    for name in (paths.SHARDS, paths.COMMITS):
        (attempt / name).mkdir()
    for worker in workers:
        record = Commits(
            identity=identity_of(folder),
            worker=worker.nonce,
            host="node",
            terms=replace(bare, layout=layout),
            after=1,
            metrics=[METRIC],
            shards=list(_write_shards(attempt, worker, order, layout)),
        )
        _write(attempt / paths.COMMITS / paths.commits_file(worker.nonce, 0), record)
        beat = Heartbeat(
            host="node",
            team=worker.nonce,
            slowness=slowness_for(day.workers),
            epoch=1,
            samples=len(worker.batches) * day.batch_size,
            in_hand=day.batch_size,
            elapsed_seconds=len(worker.batches) * worker.seconds_a_batch,
        )
        _write(attempt / paths.WORKERS / f"{worker.nonce}.json", beat)


def _write(file: Path, record: Record) -> None:
    file.write_bytes(encode_record(record))


def _share_out(pages: Path, count: int, workers: Sequence[_Worker]) -> None:
    """Gives each chunk to the worker that is free first, until four batches are unclaimed."""
    free_at = [(0.0, number) for number in range(len(workers))]
    chunks, end, folder, claims = deque[tuple[int, int]](), 0, "", dict[int, str]()
    while (chunks[0][0] if chunks else end) < count - 4:
        now, number = heapq.heappop(free_at)
        worker = workers[number]
        if not chunks:
            pace = 1 / worker.seconds_a_batch if now else 0
            cuts = plan_page(end, count - end, pace, now, len(workers))
            bounds = [end + at for at in (0, *cuts)]
            os.makedirs(folder := f"{pages}/{end}")
            _write(Path(folder, "page.json"), Page(bounds=bounds))
            chunks, end = deque(pairwise(bounds)), bounds[-1]
        first, stop = chunks.popleft()
        file = f"{folder}/{paths.claim_file(str(first), 0)}"
        if number in claims:  # they differ only in their time stamps, and a link is much quicker
            os.link(claims[number], file)
        else:
            _write(Path(claims.setdefault(number, file)), Claim(worker=worker.nonce, epoch=0))
        worker.batches += range(first, stop)
        heapq.heappush(free_at, (now + (stop - first) * worker.seconds_a_batch, number))
    for worker in workers:
        worker.batches.pop()  # it was in hand


def _write_shards(
    attempt: Path, worker: _Worker, order: Order, layout: Layout
) -> Iterator[Committed]:
    """Yields the shards that count. Those that were merged lately are still there too."""
    ids = [order.ids[at] for number in worker.batches for at in order.positions(number)]
    values, made, size = values_of(ids), len(worker.batches), order.batch_size
    for count in range(1, made + 1):
        span = 1
        while count % (span * commits.MERGED_AT_ONCE) == 0:
            span *= commits.MERGED_AT_ONCE
        merged_at = math.ceil(count / (wider := span * commits.MERGED_AT_ONCE)) * wider
        if (made - merged_at) * worker.seconds_a_batch > commits.KEEP_MERGED_SECONDS:
            continue
        some = ids[(part := slice((count - span) * size, count * size))]
        is_text = isinstance(some[0], str)
        index = arrays.from_text(some) if is_text else arrays.from_numpy(np.array(some))  # type: ignore[arg-type]
        rows = Rows({INDEX: index, "value": arrays.from_numpy(values[part])}, np.full(span, size))
        file, data = paths.worker_shard(worker.nonce, count - 1), rows.encode(layout)
        (attempt / file).write_bytes(data)
        if merged_at > made:
            shard = Shard(file, len(some), len(data), crc32(data), rows.nbytes)
            yield Committed.of(shard, count - span, (), some)
