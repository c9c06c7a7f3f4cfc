"""Reads an attempt's result back into the job."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

from writer.errors import EvaluationFailed, ResultTimeout
from writer.format import paths
from writer.format.progress import explain_withdrawal, read_progress
from writer.format.records import Abandoned, Scoring, Start, read_if_valid
from writer.format.result import Published, Result, read_published, result_of
from writer.sidecar.process import OwnAggregator
from writer.storage.buckets.limits import deadline, is_outage, within
from writer.storage.folder import Folder


class Outcome(Protocol):
    """How a job learns of its result. There is one for each rule of completion."""

    def on_close(self) -> None: ...

    def poll(self) -> Result | None:
        """The result, or None if there is none yet. Raises `EvaluationFailed`."""

    def raise_if_hopeless(self) -> None:
        """Raises `EvaluationFailed` if waiting is of no use. It is called after each `poll`."""

    def explain_wait(self) -> str: ...


class RanksOutcome:
    """The `Outcome` of an evaluation that is complete once every rank has committed.

    `own` is None on a rank that logs nothing.
    """

    def __init__(self, attempt: Folder, own: Start | None, aggregator: OwnAggregator) -> None:
        self._attempt, self._own, self._aggregator = attempt, own, aggregator
        self._files: list[str] = []
        self._dismissed: Abandoned | None = None

    def on_close(self) -> None:
        """Does nothing, since the job's own aggregator has been following it from the start."""

    def poll(self) -> Result | None:
        attempt, own, published = self._attempt, self._own, read_published(self._attempt)
        # Second, to show any earlier withdrawal. It also makes NFS forget that a file was absent.
        files = self._files = attempt.list().files
        if why := explain_withdrawal(files) or (
            own and _explain_removal(attempt, published, files, own)
        ):
            raise EvaluationFailed(f"{attempt.path} failed. {why}")
        if published is None:
            return None
        if published.state == "failed":
            raise EvaluationFailed(f"{attempt.path} failed. {published.error}")
        first = own or read_if_valid(attempt, paths.record_file(0, "marker"), Start)
        if first is None or first.nonce not in published.nonces:
            return None
        result = result_of(published, attempt, run=attempt.parent.parent.parent.name)
        return None if self._aggregator.has_yet_to_add_to(result) else result

    def raise_if_hopeless(self) -> None:
        """Reads the ranks' records if one has aborted, or once for each record of abandonment."""
        attempt, files = self._attempt, self._files
        abandoned = read_if_valid(attempt, paths.ABANDONED, Abandoned)
        committed = set(paths.ranks_with("marker", files))
        aborted = set(paths.ranks_with("abort", files)) - committed
        if not aborted and abandoned in (None, self._dismissed):
            return
        progress = read_progress(attempt, files)
        if why := progress.explain_abort():
            raise EvaluationFailed(f"{attempt.path} failed. {why}")
        if abandoned and abandoned.digest == progress.digest:
            raise EvaluationFailed(f"{attempt.path} is abandoned. {abandoned.reason}")
        self._dismissed = abandoned

    def explain_wait(self) -> str:
        progress = read_progress(self._attempt, self._attempt.list().files)
        if progress.all_committed:
            return explain_unscored(self._attempt, "Every rank has committed")
        if len(progress.starts) == 1:  # or the job's exit would wait for the others too
            self._aggregator.give_up()
        return progress.explain_wait(self._attempt)


def _explain_removal(
    attempt: Folder, published: Published | None, files: list[str], own: Start
) -> str | None:
    records = (paths.record_file(own.rank, kind) for kind in ("marker", "start", "abort"))
    if file := next((file for file in records if file in files), None):
        found = published and read_if_valid(attempt, file, Start)
        if not found or found.nonce == own.nonce:
            return None
    return "Its files have been deleted, or replaced by a rerun's. Run the evaluation again."


def wait_for(
    attempt: Folder, outcome: Outcome, aggregator: OwnAggregator, timeout: float | None
) -> Result:
    """Polls until there is a result. Raises `ResultTimeout` or `EvaluationFailed`."""
    started, pause = time.monotonic(), 0.01
    with within(timeout, attempt.path):
        while (result := outcome.poll()) is None:
            outcome.raise_if_hopeless()
            aggregator.raise_if_stopped()
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise ResultTimeout(
                    f"No result for {attempt.path} after {timeout:g} s. {outcome.explain_wait()}"
                )
            time.sleep(pause if timeout is None else min(pause, timeout - waited))
            # In a bucket each look costs money, so a long wait may grow by a fifth, up to 3 s.
            pause = min(pause * 1.3, max(0.5, min(waited / 5, 3) if attempt.is_in_bucket else 0))
    return result


def look_once(look: Callable[[], Result | None]) -> Result | None:
    """Calls `look`, but does not wait for a store that is silent."""
    try:
        with deadline(0):
            return look()
    except OSError as error:
        if is_outage(error):
            return None
        raise


def explain_unscored(attempt: Folder, state: str) -> str:
    """Says whether an aggregator is at work on an attempt that has all its rows."""
    if (published := read_published(attempt)) and published.left_to_job:
        return (
            f"{state}, and another aggregator has scored it, but the job's own has not yet added "
            "the metrics that were given as objects. Wait longer."
        )
    if scoring := read_if_valid(attempt, paths.SCORING, Scoring):
        return (
            f"{state}, and an aggregator on {scoring.host} has begun to score it. "
            "Wait longer, or check that it is still running."
        )
    return (
        f"{state}, but no aggregator is running on it. Unless one is busy with "
        f"earlier evaluations, start `aggregator watch {attempt.parent.parent.parent.path}`, or "
        "pass aggregate=True to Writer."
    )
