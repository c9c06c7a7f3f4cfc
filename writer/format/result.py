"""An evaluation's outcome, and the `metrics.json` that publishes it."""

from __future__ import annotations

import hashlib
import os
import stat
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct
from msgspec.structs import asdict, replace

from writer.errors import EvaluationFailed, ResultTimeout
from writer.format import paths
from writer.format.columns import INDEX
from writer.format.job_metrics import is_from_job, name_of
from writer.format.messages import some_of
from writer.format.progress import explain_withdrawal
from writer.format.recipes import Recipe, migrate_signature, signature_of, stamps_in
from writer.format.records import Count, Marker, Record, read_if_valid
from writer.format.result_text import as_html, as_text
from writer.storage.buckets.limits import StoreUnavailable, within
from writer.storage.folder import Folder

if TYPE_CHECKING:
    import pandas as pd

    from writer.format.arrays import Array
    from writer.format.resumable.records import SealedWorker

State = Literal["complete", "waiting", "failed", "superseded", "abandoned", "partial"]
Coverage = Literal["verified", "unverified"]
Table = dict[str, list[Any]]

CLEANED = "`aggregator clean` has removed the samples, and only the metrics are left."
_LEFT_TO_JOB = (
    "The job holds {} as an object, which only its own aggregator can compute. If that has "
    "stopped, put the metric in a module and name it with --metrics, under another name."
)
_BY_METRIC = ("metrics", "notes", "tables", "recipes")


class PredictionsFile(Struct, frozen=True):
    """The size and checksum of `predictions.parquet`."""

    bytes: Count
    crc32: str


class Published(Record, frozen=True, kw_only=True):
    """The content of `metrics.json`. It holds no path, so a root can move."""

    name: str
    step: int
    attempt: str
    state: State
    world_size: int | None = None
    samples: int | None = None
    duplicates: int | None = None
    coverage: Coverage | None = None
    metrics: dict[str, float | None] = {}
    notes: dict[str, str] = {}
    error: str | None = None
    meta: Any = None
    launch: str | None = None
    weights: str | None = None
    resume: Any = None
    tasks: dict[str, str] = {}
    named: list[str] = []  # the metrics and scorers that the user named, earliest first
    left_to_job: list[str] = []
    recipes: dict[str, Recipe | None] = {}
    tables: dict[str, Table] = {}
    health: dict[str, Any] = {}
    workers: int | None = None
    redone: int | None = None
    progress: dict[str, Any] | None = None
    markers_digest: str = ""
    nonces: list[str] = []  # the markers', or the seal's
    withdrawn: bool = False  # it failed because of a conflict or reopened record
    cleaned: bool = False  # the shards and the merged file were removed on purpose
    predictions_file: PredictionsFile | Literal["pending"] | None = None


class _Stored(Published, frozen=True, kw_only=True):
    """An earlier release also stored signatures, and the first one stored no recipes."""

    signatures: dict[str, str] = {}


def read_published(attempt: Folder) -> Published | None:
    """Reads `metrics.json`. Returns None unless it is there, valid and this attempt's own.

    Another aggregator may have written over the values of the job's objects. So the job's own
    keeps a copy of its result, which is merged in here.
    """
    stored = read_if_valid(attempt, paths.METRICS, _Stored)
    if not stored or (stored.name, stored.step, stored.attempt) != identity_of(attempt):
        return None
    record = asdict(stored)
    recovered = {key: migrate_signature(text) for key, text in record.pop("signatures").items()}
    record["recipes"] = {**recovered, **stored.recipes}
    if nulls := [*filter(is_from_job, stored.metrics)]:  # as an earlier release stored the list
        record["left_to_job"] = [*map(name_of, nulls)]
        for key in _BY_METRIC:
            record[key] = {name: one for name, one in record[key].items() if name not in nulls}
    own = record["left_to_job"] and read_if_valid(attempt, paths.JOB_METRICS, Published)
    if own and own.markers_digest == stored.markers_digest:
        record |= {key: record[key] | getattr(own, key) for key in _BY_METRIC}
        record["left_to_job"] = []
    return Published(**record)


def digest_of(markers: Iterable[Marker | SealedWorker]) -> str:
    """Identifies these markers, by only what docs/format.md lists, so that every release agrees."""
    lines = (" ".join([m.nonce, *(shard.crc32 for shard in m.shards)]) + "\n" for m in markers)
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]


def identity_of(attempt: Folder) -> tuple[str, int, str]:
    """The name, step and attempt that a folder's path spells."""
    step = attempt.parent
    name = paths.from_folder_name(step.parent.name)
    return name, int(step.name), paths.from_folder_name(attempt.name)


@dataclass(frozen=True, repr=False)
class Result:
    """One attempt at one evaluation. docs/aggregator.md describes each field."""

    run: str
    name: str
    step: int
    attempt: str
    state: State
    world_size: int | None
    samples: int | None
    duplicates: int | None
    coverage: Coverage | None
    metrics: dict[str, float | None]
    notes: dict[str, str]
    predictions: str | None
    error: str | None
    meta: Any
    tasks: dict[str, str]
    path: str
    tables: dict[str, Table]
    health: dict[str, Any]
    folder: Folder = field(compare=False)  # internal: `path`, and how to reach it
    slices: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    intervals: dict[str, list[float] | None] = field(default_factory=dict)
    workers: int | None = None
    redone: int | None = None
    progress: dict[str, Any] | None = None
    launch: str | None = None
    weights: str | None = None
    resume: Any = None
    # These are internal too. `has_numbers` holds whether or not the attempt is superseded.
    has_numbers: bool = field(default=False, compare=False)
    cleaned: bool = field(default=False, compare=False)
    withdrawn: bool = field(default=False, compare=False)
    markers_digest: str = field(default="", compare=False)
    order: float = field(default=0, compare=False)
    was_named: bool = field(default=False, compare=False)
    ties_for_newest: bool = field(default=False, compare=False)
    recipes: dict[str, Recipe | None] = field(default_factory=dict, compare=False)
    named: list[str] = field(default_factory=list, compare=False)
    left_to_job: list[str] = field(default_factory=list, compare=False)

    @property
    def signatures(self) -> dict[str, str]:
        """Says how each metric was made, in one line."""
        return {key: signature_of(recipe) for key, recipe in self.recipes.items()}

    def to_dict(self) -> dict[str, Any]:
        """The fields, as `--json` prints them."""
        public = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        return {**public, "signatures": self.signatures}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    def to_pandas(self, timeout: float = 600) -> pd.DataFrame:
        """The predictions in index order: `index` and the logged columns.

        They are published after the metrics, so this waits up to `timeout` seconds for them.
        Raises `EvaluationFailed` if there are none, the file has been altered, or a scorer's
        verdicts have changed since this result.
        """
        with within(timeout, self.path):
            return to_frame(open_predictions(self, timeout).read())

    def array(self, column: str, timeout: float = 600) -> Array | list[Any]:
        """A column in index order, as one NumPy array of its logged shape and dtype.

        If the samples differ in shape, it is a list of arrays. `pred/boxes` names a key of a column
        of dicts. bfloat16 comes back as float32, and text as Python's strings. It waits and raises
        as `to_pandas` does, and raises `InputError` for what no array could equal, such as None.
        """
        from writer.format.column_arrays import ArrayColumn

        with within(timeout, self.path):
            return ArrayColumn(open_predictions(self, timeout), column, self.folder).read()


def open_predictions(result: Result, timeout: float) -> pq.ParquetFile:
    folder = result.folder
    if why := explain_withdrawal(folder.list().files):
        raise EvaluationFailed(f"{result.path} failed. {why}")
    published = _await_predictions(folder, timeout)
    if published is None or not isinstance(listed := published.predictions_file, PredictionsFile):
        why = (
            result.error
            or (result.cleaned and CLEANED)
            or "Run `aggregator run` without --no-predictions to write them."
        )
        raise EvaluationFailed(f"{result.path} has no merged predictions. {why}")
    if not _stamps(result.recipes) <= _stamps(published.recipes):
        raise EvaluationFailed(
            f"A scorer's verdicts in {result.path} have changed since this result was made, so the "
            "predictions no longer belong to its metrics. Call `aggregate` again, with the version "
            "of the scorer that you want, and read the predictions before you score with another."
        )
    checksum = 0
    try:
        source = _open_merged_file(folder, listed.bytes)
        while block := source.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    except StoreUnavailable:
        raise
    except OSError:
        source = None
    if source is None or f"{checksum:08x}" != listed.crc32:
        raise EvaluationFailed(
            f"{folder.path_of(paths.PREDICTIONS)} is missing or altered. "
            "Delete it if it is there, then run `aggregator run` to write it again."
        )
    return pq.ParquetFile(source, pre_buffer=False)


def _stamps(recipes: Mapping[str, Recipe | None]) -> set[tuple[str, str]]:
    found = (one for recipe in recipes.values() for one in stamps_in(recipe).items())
    return {(scorer, stamp) for scorer, stamp in found if stamp}


def _open_merged_file(attempt: Folder, size: int) -> pa.NativeFile:
    """Opens the file where it lies, if that is on a disk. From a bucket it is read whole."""
    path = attempt.store.location(attempt.path_of(paths.PREDICTIONS))
    if os.path.isabs(path):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size == size:
            return pa.OSFile(path)
    return pa.BufferReader(attempt.read(paths.PREDICTIONS, size))


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Converts a table to pandas. Tuple ids are stored as structs, and come back as tuples."""
    frame: pd.DataFrame = table.to_pandas()
    if pa.types.is_struct(table[INDEX].type):
        frame[INDEX] = frame[INDEX].map(lambda parts: tuple(parts.values()))
    return frame


def result_of(published: Published, attempt: Folder, run: str) -> Result:
    written = isinstance(published.predictions_file, PredictionsFile)
    if published.cleaned:
        published = replace(published, notes={**published.notes, "cleaned": CLEANED})
    if published.left_to_job:
        why = _LEFT_TO_JOB.format(some_of(published.left_to_job))
        published = replace(published, notes={**published.notes, "left_to_job": why})
    shared = {item.name for item in fields(Result)} & set(published.__struct_fields__)
    return Result(
        run=run,
        path=attempt.path,
        folder=attempt,
        has_numbers=published.state in ("complete", "partial"),
        predictions=attempt.store.location(attempt.path_of(paths.PREDICTIONS)) if written else None,
        **{name: getattr(published, name) for name in shared},
    )


def _await_predictions(attempt: Folder, timeout: float) -> Published | None:
    deadline = time.monotonic() + timeout
    while published := read_published(attempt):
        if not isinstance(published.predictions_file, str):
            return published
        if time.monotonic() >= deadline:
            raise ResultTimeout(
                f"The predictions of {attempt.path} are still unwritten after {timeout:g} s. "
                "If the aggregator stopped, run `aggregator run` to finish them."
            )
        time.sleep(0.05)
    return None
