"""How far each rank of an unfinished attempt has come, and how to say so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from writer.format import paths
from writer.format.messages import name_ranks, some_of
from writer.format.records import Abort, Progress, Start, crc32, read_if_valid
from writer.format.resumable.records import read_each
from writer.storage.folder import Folder

RankState = Literal[
    "not started", "running", "silent", "stopped", "aborted", "committed", "live", "gone", "unknown"
]
ONE_EVALUATION_A_STEP = (
    "Give each evaluation a step= or name= of its own, or pass model= so that the ranks' weights "
    "are compared."
)


@dataclass(frozen=True)
class RankProgress:
    """How far one rank has come, or one worker of a resumable evaluation (live or gone)."""

    rank: int
    state: RankState
    host: str | None = None
    rows: int = 0
    elapsed_seconds: float = 0.0
    reason: str | None = None
    written_at: float = 0.0
    silent_seconds: float | None = None
    idle_seconds: float | None = None

    @property
    def is_at_work(self) -> bool:
        return self.state in ("running", "live")

    @property
    def may_be_at_work(self) -> bool:
        return self.is_at_work or self.state == "unknown"

    @property
    def is_logging(self) -> bool:
        return self.is_at_work and self.idle_seconds is None

    @property
    def rate(self) -> float:
        return self.rows / self.elapsed_seconds if self.elapsed_seconds > 0 else 0.0


@dataclass(frozen=True)
class AttemptProgress:
    """The ranks that have not committed. `world_size` is None until a valid record gives it."""

    world_size: int | None
    unfinished: list[RankProgress]
    hosts: list[str]
    starts: Mapping[int, Start]

    @property
    def all_committed(self) -> bool:
        return self.world_size is not None and not self.unfinished

    @property
    def digest(self) -> str:
        """Changes whenever a rank starts, reports or ends."""
        return crc32(repr([(r.rank, r.state, r.written_at) for r in self.unfinished]).encode())

    def explain_abort(self) -> str | None:
        aborted = [rank for rank in self.unfinished if rank.state == "aborted"]
        if not aborted:
            return None
        first, others = aborted[0], [rank.rank for rank in aborted[1:]]
        also = f" So did {name_ranks(others)}." if others else ""
        return (
            f"The writer of rank {first.rank} on {first.host} stopped without committing: "
            f"{first.reason}.{also} Fix that, then run the evaluation again."
        )

    def explain_wait(self, attempt: Folder) -> str:
        if self.world_size is None:
            return "No rank has left a readable start record yet."
        missing = name_ranks([rank.rank for rank in self.unfinished])
        text = f"Missing the marker of {missing} (world size {self.world_size})."
        running = [rank for rank in self.unfinished if rank.state == "running"]
        if running:
            seen = (f"rank {r.rank} on {r.host} has reported {r.rows:,} rows" for r in running[:4])
            text += f" So far {', '.join(seen)}. If the job has ended, run the evaluation again."
        if absent := [rank.rank for rank in self.unfinished if rank.state == "not started"]:
            text += f" There is no trace of {name_ranks(absent)}."
            if split := self.explain_split(attempt):
                return f"{text} {split}"
            text += f" {self.explain_absence()}"
        return text

    def explain_absence(self) -> str:
        """Says what to do about ranks that have left no trace in any attempt."""
        text = "Every rank must open a Writer with the same root, name and step."
        if len(self.starts) == 1:
            text = (
                f"If only rank {min(self.starts)} evaluates, pass rank=0, world_size=1 to its "
                f"Writer. Otherwise e{text[1:]}"
            )
        if self.hosts:
            text += (
                f" Only host{'s' if len(self.hosts) > 1 else ''} {some_of(self.hosts)} wrote "
                "here: if the job has other hosts, check that this directory is shared with them."
            )
        return text

    def explain_split(self, attempt: Folder) -> str | None:
        """Names the other attempt of this step in which a rank that is absent here has started."""
        absent = {rank.rank for rank in self.unfinished if rank.state == "not started"}
        if not absent or not self.starts:
            return None
        ours, found = next(iter(self.starts.values())), []
        for name in attempt.parent.list().folders:
            other = attempt.parent / name
            there = set(paths.ranks_with("start", other.list().files))
            if other == attempt or not absent & there:
                continue
            start = read_if_valid(other, paths.record_file(min(absent & there), "start"), Start)
            if start and start.world_size == self.world_size:
                has_gaps_for_us = not there & self.starts.keys()
                same_launch = ours.launch is not None and ours.launch == start.launch
                if has_gaps_for_us or same_launch:
                    found.append((has_gaps_for_us, start.sequence, name, start.rank))
        if not found:
            return None
        *_, name, rank = max(found)
        return (
            f"Rank {rank} did open the attempt {paths.from_folder_name(name)!r} of this step, so "
            "unless it is still to come, the ranks have split: one has retried or skipped an "
            "evaluation, or was started apart from the others. Give each evaluation a name or step "
            "of its own, or an attempt= that is the same on every rank. For ranks to retry on "
            "their own, pass resume=."
        )


def explain_withdrawal(files: Sequence[str]) -> str | None:
    """Says why an attempt with these files has no result, whatever was published, if it is so."""
    if reopened := paths.ranks_with("reopened", files):
        return (
            f"This step was opened twice by {name_ranks(reopened)}, so the ranks may have been "
            f"running different evaluations here. {ONE_EVALUATION_A_STEP} If you know that they "
            "were not, delete the *.reopened.json files to get this result."
        )
    if claimed_twice := paths.ranks_with("conflict", files):
        return (
            f"A second process claimed {name_ranks(claimed_twice)}, so two jobs may have "
            "written here. Give each process its own rank, and each rerun a new attempt=."
        )
    return None


def has_all_rows(attempt: Folder, files: Sequence[str]) -> bool:
    """Tells whether an attempt is sealed, or every rank has a marker. If in doubt, it says yes."""
    if paths.is_resumable(attempt.name):
        return paths.SEAL in files
    ranks = paths.ranks_with("marker", files)
    markers = (read_if_valid(attempt, paths.record_file(rank, "marker"), Start) for rank in ranks)
    first = next(filter(None, markers), None)
    return len(ranks) >= (first.world_size if first else 1)


def read_progress(attempt: Folder, files: Sequence[str]) -> AttemptProgress:
    committed = set(paths.ranks_with("marker", files))
    started = set(paths.ranks_with("start", files))

    def read_start(rank: int) -> Start | None:
        file = paths.record_file(rank, "start" if rank in started else "marker")
        return read_if_valid(attempt, file, Start)

    ranks = sorted(started | committed)
    read = zip(ranks, read_each(attempt, read_start, ranks), strict=True)
    starts = {rank: start for rank, start in read if start}
    world_size = max((start.world_size for start in starts.values()), default=None)
    aborted = set(paths.ranks_with("abort", files))
    unfinished = read_each(
        attempt,
        lambda rank: _read_rank(attempt, rank, starts.get(rank), aborted=rank in aborted),
        [rank for rank in range(world_size or 0) if rank not in committed],
    )
    return AttemptProgress(
        world_size, unfinished, sorted({start.host for start in starts.values()}), starts
    )


def _read_rank(attempt: Folder, rank: int, start: Start | None, *, aborted: bool) -> RankProgress:
    if aborted and (abort := read_if_valid(attempt, paths.record_file(rank, "abort"), Abort)):
        return RankProgress(
            rank, "aborted", abort.host, reason=abort.reason, written_at=abort.written_at
        )
    if start is None:
        return RankProgress(rank, "not started")
    progress = read_if_valid(attempt, paths.record_file(rank, "progress"), Progress)
    last = progress or Progress(rows=0, elapsed_seconds=0.0, written_at=start.written_at)
    return RankProgress(
        rank,
        "running",
        start.host,
        last.rows,
        last.elapsed_seconds,
        written_at=last.written_at,
        idle_seconds=last.idle_seconds,
    )
