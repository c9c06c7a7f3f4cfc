"""How far an evaluation without a result has come, whether or not it can be resumed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from aggregator.directory.discovery import Attempt
from aggregator.results.status import Phase, Status, read_all_statuses, totals_of
from writer.format import paths
from writer.format.progress import RankProgress
from writer.format.records import Start, read_if_valid
from writer.format.result import Result
from writer.storage.folder import Folder

# Samplers pad a rank's share, some of them to a whole batch.
_SHARE_TOLERANCE = 0.1


@dataclass(frozen=True)
class EvaluationProgress:
    """An evaluation's ranks and totals. `share` is the rows that each rank is expected to log."""

    size: int | None = None
    ranks: Sequence[RankProgress] = ()
    totals: dict[str, float | None] | None = None
    share: int | None = None
    quiet_seconds: float | None = None


def progress_of(status: Status) -> EvaluationProgress:
    """Adds up the ranks of a status that was read with a watch. It may read one more record."""
    activity, evaluation = status.activity, status.evaluation
    ranks = [*activity.ranks, *activity.committed]
    is_still = status.phase is Phase.WRITING and not any(rank.may_be_at_work for rank in ranks)
    quiet = activity.quiet_seconds if is_still or status.phase is Phase.ABANDONED else None
    if totals := status.record.progress:
        return EvaluationProgress(totals["size"], ranks, totals, quiet_seconds=quiet)
    source = evaluation or _first_record(status.attempt)
    size, draws = (source.size, source.draws or 1) if source else (None, 1)
    if status.phase not in (Phase.WRITING, Phase.ABANDONED, Phase.COMMITTED):
        return EvaluationProgress(size, ranks)
    share = _even_share(ranks, size * draws) if size and ranks else None
    logged = sum(rank.rows for rank in ranks) // draws
    done = logged if size is None else size if evaluation else min(logged, size)
    totals = totals_of(ranks, done, size, draws)
    totals["seconds_left"] = _seconds_left(ranks, share, size * draws) if size else None
    return EvaluationProgress(size, ranks, totals, share, quiet)


def with_progress(
    results: Sequence[Result], top: Folder, stale_after: float
) -> tuple[list[Result], dict[str, EvaluationProgress]]:
    """Marks abandoned results as `aggregator status` does, and gives each one's progress."""
    lacking = {one.path for one in results if not one.has_numbers}
    statuses = read_all_statuses(top, stale_after, everything=False) if lacking else []
    found = {one.attempt.folder.path: one for one in statuses}
    # A failed result is kept, since its failure may not have been stored.
    waiting = {one.path for one in results if one.state == "waiting"}
    unfinished = {
        path: found[path].result()
        for path in waiting & found.keys()
        if found[path].phase in (Phase.WRITING, Phase.ABANDONED)
    }
    progress = {path: progress_of(found[path]) for path in lacking & found.keys()}
    return [unfinished.get(one.path, one) for one in results], progress


def _first_record(attempt: Attempt) -> Start | None:
    """Reads a marker if there is one, since an older writer's start record has no size."""
    for kind in ("marker", "start"):
        if ranks := paths.ranks_with(kind, attempt.files):
            return read_if_valid(attempt.folder, paths.record_file(ranks[0], kind), Start)
    return None


def _even_share(ranks: Sequence[RankProgress], rows: int) -> int | None:
    """Divides the rows evenly, unless some rank shows that the job does not."""
    share = math.ceil(rows / len(ranks))
    slack = max(1, share * _SHARE_TOLERANCE)
    is_uneven = any(
        rank.rows > share + slack or (rank.state == "committed" and rank.rows < share - slack)
        for rank in ranks
    )
    return None if is_uneven else share


def _seconds_left(ranks: Sequence[RankProgress], share: int | None, rows: int) -> float | None:
    """Estimates when the last rank ends. Returns None if any of them is stalled."""
    unfinished = [rank for rank in ranks if rank.state != "committed"]
    if not unfinished or not all(rank.is_logging and rank.rate for rank in unfinished):
        return None
    if share:
        return max(max(0, share - rank.rows) / rank.rate for rank in unfinished)
    left = rows - sum(rank.rows for rank in ranks)
    return left / sum(rank.rate for rank in unfinished) if left > 0 else None
