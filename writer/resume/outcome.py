"""Reads a resumable evaluation's result into the job, and waits while some worker is at it."""

from __future__ import annotations

import time
from collections.abc import Callable

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.messages import some_of
from writer.format.result import Result, read_published, result_of
from writer.format.resumable import workers
from writer.format.resumable.seal import read_seal
from writer.format.resumable.suspects import explain_suspects
from writer.format.storage import Folder
from writer.resume.worker import Worker
from writer.sidecar import Sidecar
from writer.waiting import explain_unscored, wait_for


def poll_sealed(attempt: Folder) -> Result | None:
    """Returns the result that was made from the attempt's seal. Raises `EvaluationFailed`."""
    published = read_published(attempt)
    # Listing also makes NFS forget that the result was absent a moment ago.
    if paths.SEAL not in attempt.list().files or published is None:
        return None
    if published.state == "failed":
        raise EvaluationFailed(f"{attempt.path} failed. {published.error}")
    try:
        if read_seal(attempt).nonce not in published.nonces:
            return None
    except FileNotFoundError:  # it is listed, but late to show
        return None
    return result_of(published, attempt, run=attempt.parent.parent.parent.name)


def await_sealed(
    worker: Worker,
    timeout: float | None,
    poll: Callable[[], Result | None],
    start_aggregator: Callable[[], Sidecar | None],
) -> Result:
    """Waits for the result. Raises `EvaluationFailed` if ids are missing and no worker is live."""
    attempt, watch = worker.attempt, workers.WorkerWatch(worker.attempt)
    active_at, live = time.monotonic(), list[str]()

    def look() -> Result | None:
        nonlocal active_at
        began = time.monotonic()
        # Before the commits are read, since a worker commits before it leaves.
        sightings = {} if worker.ledger.is_sealed else watch.look(live[:1] or None)
        if live and not any(one.state == "live" for one in sightings.values()):
            sightings = watch.look()
        # While one is live, the others' heartbeats change nothing.
        live[:] = [name for name, one in sightings.items() if one.state == "live"]
        if worker.seal_if_complete():
            if not (result := poll()) and (sidecar := start_aggregator()):
                sidecar.raise_if_stopped()
            return result
        present = any(one.state != "gone" for one in sightings.values())
        active_at = began if live else active_at
        if not present and began - active_at >= workers.GONE_AFTER_SECONDS:  # one may be starting
            suspects = explain_suspects(attempt, worker.ledger.done, sightings)
            raise EvaluationFailed(
                f"{attempt.path} is incomplete. {explain()} Run the job again with the same "
                f"resume= to do the rest.{f' {suspects}' if suspects else ''}"
            )
        return None

    def explain() -> str:
        if worker.ledger.is_sealed:
            return explain_unscored(attempt, "Every sample is done")
        present = sum(one.state != "gone" for one in watch.look().values())
        done, size = worker.ledger.done, worker.terms.size
        missing = (
            f" Missing ids: {some_of(sorted(worker.allowed - done))}." if worker.allowed else ""
        )
        return f"{len(done):,} of {size:,} samples are done. Live workers: {present}.{missing}"

    return wait_for(attempt, look, explain, timeout)
