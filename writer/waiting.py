"""Reads an attempt's result back into the job."""

from __future__ import annotations

import time

from writer.errors import EvaluationFailed, ResultTimeout
from writer.format import paths
from writer.format.progress import read_progress
from writer.format.records import Scoring, read_if_valid
from writer.format.result import Result, read_published, result_of
from writer.format.storage import Folder
from writer.sidecar import Sidecar


def poll_result(attempt: Folder) -> Result | None:
    published = read_published(attempt)
    if published is None:
        return None
    if published.state == "failed":
        raise EvaluationFailed(f"{attempt.path} failed. {published.error}")
    return result_of(published, attempt, run=attempt.parent.parent.parent.name)


def await_result(attempt: Folder, timeout: float | None, sidecar: Sidecar | None) -> Result:
    started = time.monotonic()
    pause = 0.01
    while (result := poll_result(attempt)) is None:
        # Listing also makes NFS forget that the result was absent a moment ago.
        files = attempt.list().files
        if paths.ranks_with("abort", files) and (
            why := read_progress(attempt, files).explain_abort()
        ):
            raise EvaluationFailed(f"{attempt.path} failed. {why}")
        if sidecar:
            sidecar.raise_if_stopped()
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            raise ResultTimeout(
                f"No result for {attempt.path} after {timeout:g} s. {_explain(attempt, files)}"
            )
        time.sleep(pause if timeout is None else min(pause, timeout - waited))
        pause = min(pause * 1.3, 0.5)
    return result


def _explain(attempt: Folder, files: list[str]) -> str:
    progress = read_progress(attempt, files)
    if not progress.all_committed:
        return progress.explain_wait()
    if scoring := read_if_valid(attempt, paths.SCORING, Scoring):
        return (
            f"Every rank has committed, and an aggregator on {scoring.host} has begun to score it. "
            "Wait longer, or check that it is still running."
        )
    return (
        "Every rank has committed, but no aggregator is running on it. Unless one is busy with "
        f"earlier evaluations, start `aggregator watch {attempt.parent.parent.parent.path}`, or "
        "pass aggregate=True to Writer."
    )
