"""Turns whatever state an attempt is in into a `Result`. One bad attempt never raises."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from contextlib import suppress

from aggregator.directory.discovery import Attempt
from aggregator.pipeline.summarise import ShardSummary, SummaryKey
from aggregator.results.publish import current_result, publish_result
from aggregator.settings import Settings
from aggregator.shards.evaluation import Evaluation, TransientFailure
from aggregator.shards.markers import Unfinished, open_evaluation
from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.messages import some_of
from writer.format.records import NewerFormat, replace_record
from writer.format.result import Published, Result, State, identity_of, read_published, result_of

# NFS caches a listing, or a file's absence, for up to 60 s.
SHARD_GRACE_SECONDS = 120.0


class Patience:
    """Remembers since when each attempt has lacked a shard that its markers list."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def lasts_for(self, path: str) -> bool:
        now = time.monotonic()
        return now - self._since.setdefault(path, now) < SHARD_GRACE_SECONDS

    def is_running_for(self, path: str) -> bool:
        return path in self._since and self.lasts_for(path)

    def forget(self, path: str) -> None:
        self._since.pop(path, None)


@dataclasses.dataclass(frozen=True)
class Settled:
    """`retry` says that the outcome may change although no file does."""

    result: Result
    retry: bool = False


def settle(
    attempt: Attempt,
    settings: Settings,
    patience: Patience | None = None,
    ready: Mapping[SummaryKey, ShardSummary] | None = None,
) -> Settled:
    """Compute and publish whatever is due. With `patience`, a missing shard may be only late."""
    evaluation, retry = None, False
    try:
        evaluation = open_evaluation(attempt.folder, attempt.files)
        published = publish_result(evaluation, attempt.files, settings, ready or {})
        if patience:
            patience.forget(attempt.folder.path)
    except Unfinished as unfinished:
        published = _no_number(attempt, "waiting", str(unfinished), unfinished.world_size)
    except EvaluationFailed as failure:
        retry = isinstance(failure, TransientFailure) and _is_only_late(attempt, patience)
        published = _no_number(attempt, "waiting" if retry else "failed", str(failure), evaluation)
        if not retry and not isinstance(failure, NewerFormat):
            _publish_failure(attempt, published)
    except OSError as error:
        why = (
            f"Cannot publish the result: {error}. Check the space and permissions, or use --output."
        )
        published, retry = _no_number(attempt, "failed", why, evaluation), True
    except Exception as error:
        why = f"Unexpected {type(error).__name__}: {error}. The shards are untouched."
        published = _no_number(attempt, "failed", why, evaluation)
        _publish_failure(attempt, published)
    return Settled(_in_standing(published, attempt), retry)


def inspect(attempt: Attempt) -> Result:
    """The attempt's state as it stands. Reads no shard and writes nothing."""
    try:
        evaluation = open_evaluation(attempt.folder, attempt.files)
    except Unfinished as unfinished:
        published = _no_number(attempt, "waiting", str(unfinished), unfinished.world_size)
    except EvaluationFailed as failure:
        published = _no_number(attempt, "failed", str(failure), None)
    else:
        found = read_published(attempt.folder)
        failed = found if found and found.state == "failed" else None
        why = "Every rank has committed. Run `aggregator run` or `aggregator watch` to score it."
        published = (
            current_result(evaluation) or failed or _no_number(attempt, "waiting", why, evaluation)
        )
    return _in_standing(published, attempt)


def _is_only_late(attempt: Attempt, patience: Patience | None) -> bool:
    return patience is not None and patience.lasts_for(attempt.folder.path)


def _no_number(
    attempt: Attempt, state: State, error: str, ranks: Evaluation | int | None
) -> Published:
    name, step, attempt_id = identity_of(attempt.folder)
    world_size = ranks.world_size if isinstance(ranks, Evaluation) else ranks
    return Published(
        name=name, step=step, attempt=attempt_id, state=state, world_size=world_size, error=error
    )


def _publish_failure(attempt: Attempt, failure: Published) -> None:
    """Tells the job, which may be waiting. Numbers published earlier are never overwritten."""
    before = read_published(attempt.folder)
    if before is None or (before.state == "failed" and before != failure):
        with suppress(OSError):  # the failure is reported here either way
            replace_record(attempt.folder, paths.METRICS, failure)


def _in_standing(published: Published, attempt: Attempt) -> Result:
    result = result_of(published, attempt.folder, attempt.run)
    if attempt.superseded:
        return dataclasses.replace(result, state="superseded")
    if attempt.tied_with:
        tie = (
            f"This attempt ties with {some_of(attempt.tied_with)} for newest, so separate "
            "jobs are sharing this root. Give each job its own root."
        )
        return dataclasses.replace(result, notes={**result.notes, "attempt": tie})
    return result
