"""The small JSON files of an attempt. Each carries its format version and its own checksum."""

from __future__ import annotations

import errno
import time
import zlib
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.old_versions import RENAMED_TASKS, LaunchHistory
from writer.storage.buckets.limits import StoreUnavailable
from writer.storage.folder import Folder

FORMAT_VERSION = 3
MAX_WORLD_SIZE = 1 << 20

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
WorldSize = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
BatchValueKind = Literal["mean", "sum"]


class DamagedRecord(EvaluationFailed):
    """A record is not as it was written."""


class NewerFormat(EvaluationFailed):
    """A record has a format version that only a later release can read."""


class Record(Struct, frozen=True, kw_only=True):
    """The base of every JSON file."""

    MAX_BYTES: ClassVar[int] = 64 << 20
    format: int = FORMAT_VERSION


class Stamped(Record, frozen=True, kw_only=True):
    """A record with the time by its writer's clock, which hints at its age and orders nothing."""

    written_at: float = field(default_factory=time.time)


class AttemptRecord(Stamped, frozen=True, kw_only=True):
    """An attempt's place in the order of its name's attempts, and the launch that opened it."""

    sequence: Count
    launch: str | None = None


class Start(Stamped, frozen=True, kw_only=True):
    """A process's claim on a rank."""

    rank: Count
    world_size: WorldSize
    sequence: Count
    host: str
    nonce: str
    metrics: list[str] = []
    draws: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    size: Count | None = None  # for showing progress: only the marker's is checked
    launch: str | None = None
    relies_on_weights: bool = False  # only `model=` lets this rank open the step again
    origin: LaunchHistory | None = None

    @property
    def launch_token(self) -> str | None:
        """The token of its launch, in whichever version it was stored."""
        return self.origin.token if self.origin else self.launch


class Progress(Stamped, frozen=True, kw_only=True):
    """How far a rank has come. A live rank replaces it every few seconds."""

    rows: Count
    elapsed_seconds: float
    idle_seconds: float | None = None  # since it last logged, if that is unusually long


class Abort(Stamped, frozen=True, kw_only=True):
    """Why a rank will not commit."""

    host: str
    reason: str


class Scoring(Record, frozen=True, kw_only=True):
    """Tells a waiting job that an aggregator is at work. It is no lock."""

    host: str


class Abandoned(Record, frozen=True, kw_only=True):
    """Tells a waiting job to give up. It holds only while the ranks' `digest` stays the same."""

    reason: str
    digest: str


class Slicing(Struct, frozen=True):
    """Which part of each sharded tensor a rank holds. The ranks of its `team` hold the rest."""

    axes: dict[str, Annotated[int, Meta(ge=1)]]
    team: Count
    part: Count
    parts: WorldSize


class Shard(Struct, frozen=True):
    """A Parquet file of rows, as a marker lists it."""

    file: Annotated[str, Meta(pattern=paths.SHARD_PATTERN)]
    rows: Count
    bytes: Count
    crc32: str
    memory_bytes: Count


class Layout(Struct, frozen=True):
    """What a rank logged. Types are those of `writer.format.column_types`."""

    index: Any
    columns: dict[str, Any]
    batch_values: dict[str, BatchValueKind]
    classes: dict[str, Count]
    tasks: dict[str, str]
    slicing: Slicing | None = None

    def __post_init__(self) -> None:
        self.tasks.update({head: RENAMED_TASKS.get(one, one) for head, one in self.tasks.items()})


class Marker(Start, frozen=True, kw_only=True):
    """A rank's commit. Only the shards listed here count."""

    name: str
    step: int
    attempt: str
    size: Count | None
    layout: Layout | None
    shards: list[Shard]
    meta: Any = None
    seconds: dict[str, float] = {}
    weights: dict[str, str] | None = None


RecordT = TypeVar("RecordT", bound=Record)


def crc32(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def _first_line(rest: bytes) -> bytes:
    return b'{"crc32": "%s",\n' % crc32(rest).encode()


def encode_record(record: Record) -> bytes:
    """Encodes a JSON object whose first line holds the checksum of all the other lines.

    Raises `OSError` for a record that no reader would take.
    """
    fields = (
        b'"%s": %s' % (name.encode(), msgspec.json.encode(getattr(record, name)))
        for name in record.__struct_fields__
    )
    rest = b",\n".join(fields) + b"}\n"
    if len(data := _first_line(rest) + rest) > record.MAX_BYTES:
        raise OSError(errno.EFBIG, f"a record of {len(data):,} bytes passes the limit")
    return data


def replace_record(folder: Folder, file: str, record: Record) -> None:
    with folder.replace(file) as stream:
        stream.write(encode_record(record))


def read_record(folder: Folder, file: str, kind: type[RecordT]) -> RecordT:
    """Reads and verifies a record. Raises `OSError`, `NewerFormat` or `DamagedRecord`."""
    data = folder.read(file, kind.MAX_BYTES)
    path = folder.path_of(file)
    try:
        # The version comes first: a later format may compute its checksum another way.
        version = msgspec.json.decode(data, type=Record).format
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"{path} has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade Gatherless here."
            )
        rest = data.partition(b"\n")[2]
        if data != _first_line(rest) + rest:
            raise ValueError("its checksum does not match")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DamagedRecord(
            f"{path} is damaged ({error}). Restore it, or run the evaluation again."
        ) from None


def read_if_valid(folder: Folder, file: str, kind: type[RecordT]) -> RecordT | None:
    """Reads a record that only informs. Returns None if it is absent, unreadable or damaged.

    Raises `StoreUnavailable`, which must not pass for absence.
    """
    try:
        return read_record(folder, file, kind)
    except StoreUnavailable:
        raise
    except (OSError, EvaluationFailed):
        return None
