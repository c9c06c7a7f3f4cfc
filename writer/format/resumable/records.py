"""The records of a resumable evaluation."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct

from writer.background import BackgroundCall, backoff
from writer.format import paths
from writer.format.records import (
    Count,
    Layout,
    RecordT,
    Shard,
    Stamped,
    encode_record,
    read_record,
)
from writer.format.resumable.ids import Id, are_integers, runs_of
from writer.storage.folder import Folder

Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Item = TypeVar("Item")
Output = TypeVar("Output")

_READS_AT_ONCE = 16
# NFS caches a file's absence for up to 60 s.
LATE_SECONDS = 120.0


class Resumable(Stamped, frozen=True, kw_only=True):
    """The base of these records. Those that list ids or shards may be large."""

    MAX_BYTES: ClassVar[int] = 2 << 30


class Terms(Resumable, frozen=True, kw_only=True):
    """What all workers must agree on. A field is None until some worker has said it."""

    key: Any
    size: Count
    draws: Positive | None = None
    ids: str | None = None  # a digest of the set of ids
    chunk: Positive | None = None  # the first worker's batch size
    layout: Layout | None = None
    weights: str | None = None


class Committed(Struct, frozen=True, omit_defaults=True):
    """A shard with the rows of its worker's commits from `first` up to the number in its name.

    It finishes the integers in `runs` and any other `ids`, if the commits in `needs` count too.
    """

    shard: Shard
    first: Count
    needs: list[Count] = []
    runs: list[tuple[Integer, Integer]] = []
    ids: list[Id] = []

    @staticmethod
    def of(shard: Shard, first: int, needs: Iterable[int], ids: list[Id]) -> Committed:
        last = paths.key_of_shard(shard.file)[1]
        others = sorted({number for number in needs if not first <= number <= last})
        if not are_integers(ids):
            return Committed(shard, first, others, ids=ids)
        return Committed(shard, first, others, runs_of(sorted(ids)).tolist())


class _OfWorker(Resumable, frozen=True, kw_only=True):
    identity: tuple[str, int, str]  # name, step and attempt
    worker: str
    host: str
    terms: Terms
    after: Count = 0  # the commits that there were when the worker opened, which orders workers
    metrics: list[str] = []
    meta: Any = None


class Commits(_OfWorker, frozen=True, kw_only=True):
    """Makes a worker's shards durable. It is replaced at each commit, until it `is_last`."""

    shards: list[Committed]
    is_last: bool = False


class Version2Commit(_OfWorker, frozen=True, kw_only=True):
    """What version 2 stored for each shard. It is only read."""

    shard: Shard
    ids: list[Id]
    needs: list[Count] = []

    def as_commits(self) -> Commits:
        number = paths.key_of_shard(self.shard.file)[1]
        shards = [Committed.of(self.shard, number, self.needs, self.ids)]
        shared = {name: getattr(self, name) for name in _OfWorker.__struct_fields__}
        return Commits(shards=shards, is_last=True, **shared)


class Reused(Resumable, frozen=True, kw_only=True):
    """Names the folder inside `commits` that has the records of what `reuse=` copied."""

    folder: Annotated[str, Meta(pattern=r"^[0-9a-f]{12}\Z")]


class Heartbeat(Resumable, frozen=True, kw_only=True):
    """Shows that a worker is alive. It gives up all its claims by moving to the next `epoch`.

    `blamed` lists the epochs that ended in an exception or a stall. Workers of one `team` are
    replicas, which log the same samples. `slowness` stretches the time between its beats.
    """

    host: str
    team: str
    beat: Count = 0
    slowness: Annotated[int, Meta(ge=1, le=64)] = 1
    state: Literal["open", "closed"] = "open"
    epoch: Count = 0
    blamed: list[Count] = []
    raised: bool = False  # an exception closed it
    samples: Count = 0
    in_hand: Count = 0  # given to the loop, and not logged yet
    unlogged: list[Id] = []  # a few of those, once it has closed
    elapsed_seconds: float = 0.0
    idle_seconds: float | None = None  # since it last logged, if that is unusually long


class Page(Resumable, frozen=True, kw_only=True):
    """Cuts a stretch of the order of batches into the chunks that workers claim."""

    bounds: Annotated[list[Count], Meta(min_length=2)]


class Claim(Resumable, frozen=True, kw_only=True):
    """A hint that a worker is doing some ids. `earlier` has those who lost them, with their epochs.

    A `split` claim has no holder, and says that its parts are now claimed apart. A claim on one
    sample has its `id`, and counts the `deaths` of those who took it alone.
    """

    worker: str
    epoch: Count
    earlier: list[tuple[str, Count]] = []
    deaths: Count = 0
    split: bool = False
    id: Id | None = None


class StoredOrder(Resumable, frozen=True, kw_only=True):
    """What an `Order` is made from. Integer ids are in `runs`, and any others in `ids`."""

    runs: list[tuple[Integer, Integer]]
    ids: list[Id]
    seed: str
    batch_size: Positive
    shuffle: bool
    batches: list[list[Count]] | None


class LockstepPlan(Resumable, frozen=True, kw_only=True):
    """What was left when a launch began, as runs of positions from the first to the last.

    Every rank first does the batches in `again`, and compares the `judged` with the `stored`.
    """

    order: str
    batch_size: Positive
    runs: list[tuple[Count, Count]]
    again: list[list[Count]] = []
    judged: list[Count] = []
    stored: list[Shard] = []


class SealedWorker(Struct, frozen=True):
    """One worker's shards, as a seal lists them."""

    nonce: str
    host: str
    shards: list[Shard]
    seconds: float = 0.0


class Seal(Resumable, frozen=True, kw_only=True):
    """Lists the shards that count, for good. Of an id's copies, the first worker's wins."""

    identity: tuple[str, int, str]
    nonce: str
    terms: Terms
    metrics: list[str]
    meta: Any
    workers: list[SealedWorker]
    took_part: Count
    redone: Count


def create_or_read(folder: Folder, file: str, record: RecordT) -> RecordT:
    """Creates a record, or reads the one that was there first, waiting if it is late to show.

    Raises `OSError` or `EvaluationFailed`.
    """
    deadline, pauses = time.monotonic() + LATE_SECONDS, backoff(0.015, 1, growth=1.5)
    while True:
        with suppress(FileExistsError):
            folder.create(file, encode_record(record))
            return record
        try:
            return read_record(folder, file, type(record))
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise
        time.sleep(next(pauses))


def read_each(
    folder: Folder, read: Callable[[Item], Output], items: Iterable[Item]
) -> list[Output]:
    """Calls `read` on each item: several at once in a bucket, where each is a round trip."""
    items = list(items)
    if len(items) < 2 or "://" not in folder.path:
        return list(map(read, items))
    pending, found = list(enumerate(items)), dict[int, Output]()
    turns = iter(pending)

    def serve() -> None:
        try:
            for at, item in turns:
                found[at] = read(item)
        finally:
            pending.clear()  # after an error, no further read begins

    try:
        # Each thread has a copy of the caller's context, for its deadline.
        runs = [partial(copy_context().run, serve) for _ in items[:_READS_AT_ONCE]]
        for call in [BackgroundCall(run, "reads") for run in runs]:
            call.result()
    finally:
        pending.clear()
    return [found[at] for at in range(len(items))]
