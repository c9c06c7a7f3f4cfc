"""The records of a resumable evaluation. All have format version 2."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from writer.format.records import Count, Layout, RecordT, Shard, Stamped, encode_record, read_record
from writer.format.storage import Folder

Id: TypeAlias = int | str | tuple[int | str, ...]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Item = TypeVar("Item")
Output = TypeVar("Output")

_READS_AT_ONCE = 16
# NFS caches a file's absence for up to 60 s.
_LATE_SECONDS = 120.0


class Version2(Stamped, frozen=True, kw_only=True):
    """The base of these records. Alone, it is the marker that makes older readers stop."""

    format: int = 2


class Terms(Version2, frozen=True, kw_only=True):
    """What all workers must agree on. A field is None until some worker has said it."""

    key: Any
    size: Count
    draws: Positive | None = None
    ids: str | None = None  # a digest of the sorted ids
    chunk: Positive | None = None  # how many ids one claim covers
    layout: Layout | None = None
    weights: str | None = None


class Commit(Version2, frozen=True, kw_only=True):
    """Makes one shard durable. Its `ids` are done if the worker's commits in `needs` count too."""

    identity: tuple[str, int, str]  # name, step and attempt
    worker: str
    host: str
    terms: Terms
    shard: Shard
    ids: list[Id]
    needs: list[Count] = []
    after: Count = 0  # the commits that there were when its worker opened, which orders workers
    metrics: list[str] = []
    meta: Any = None


class Heartbeat(Version2, frozen=True, kw_only=True):
    """Shows that a worker is alive. It gives up all its claims by moving to the next `epoch`.

    `blamed` lists the epochs that ended in an exception or a stall. Workers of one `team` are
    replicas, which log the same samples.
    """

    host: str
    team: str
    beat: Count = 0
    state: Literal["open", "closed"] = "open"
    epoch: Count = 0
    blamed: list[Count] = []
    samples: Count = 0
    in_hand: Count = 0  # given to the loop, and not logged yet
    elapsed_seconds: float = 0.0


class Claim(Version2, frozen=True, kw_only=True):
    """A hint that a worker is doing some ids. `deaths` counts the holders that ended on them.

    A `split` claim has no holder, and says that its ids are now claimed one by one, each with `id`.
    """

    worker: str
    epoch: Count
    deaths: Count = 0
    split: bool = False
    id: Id | None = None


class LockstepPlan(Version2, frozen=True, kw_only=True):
    """What was left when a launch began, as runs of positions from a start to a stop."""

    order: str
    batch_size: Positive
    runs: list[tuple[Count, Count]]


class SealedWorker(Struct, frozen=True):
    """One worker's shards, as a seal lists them."""

    nonce: str
    host: str
    shards: list[Shard]
    seconds: float = 0.0


class Seal(Version2, frozen=True, kw_only=True):
    """Lists the shards that count, for good. Of an id's copies, the first worker's wins."""

    identity: tuple[str, int, str]
    nonce: str
    terms: Terms
    metrics: list[str]
    meta: Any
    workers: list[SealedWorker]
    took_part: Count
    redone: Count


def digest_of(ids: Sequence[Id]) -> str:
    """Identifies some ids in their order."""
    return hashlib.sha256(msgspec.json.encode(list(ids))).hexdigest()[:16]


def create_or_read(folder: Folder, file: str, record: RecordT) -> RecordT:
    """Creates a record, or reads the one that was there first, waiting if it is late to show.

    Raises `OSError` or `EvaluationFailed`.
    """
    deadline, pause = time.monotonic() + _LATE_SECONDS, 0.01
    while True:
        with suppress(FileExistsError):
            folder.create(file, encode_record(record))
            return record
        try:
            return read_record(folder, file, type(record))
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause := min(1.5 * pause, 1))


def read_each(
    folder: Folder, read: Callable[[Item], Output], items: Iterable[Item]
) -> list[Output]:
    """Calls `read` on each item: several at once in a bucket, where each is a round trip."""
    items = list(items)
    if len(items) < 2 or "://" not in folder.path:
        return list(map(read, items))
    context = copy_context()  # it holds the caller's deadline
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return list(pool.map(lambda item: context.copy().run(read, item), items))
