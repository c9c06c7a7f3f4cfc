"""Reads an attempt's result back into the job."""

from __future__ import annotations

import time
from collections.abc import Callable

from writer.errors import EvaluationFailed, ResultTimeout
from writer.format import paths
from writer.format.buckets.limits import deadline, is_outage, within
from writer.format.job_metrics import Message, lacks_job_metrics, with_job_metrics
from writer.format.progress import explain_withdrawal, read_progress
from writer.format.records import Abandoned, Marker, Scoring, Start, read_if_valid
from writer.format.result import Published, Result, digest_of, read_published, result_of
from writer.format.storage import Folder
from writer.sidecar import Sidecar


def poll_result(attempt: Folder, own: Start | None, *, has_objects: bool = False) -> Result | None:
    """The result that was made from the marker of `own`, which is None on a rank that logs nothing.

    With `has_objects`, it must hold the job's own metrics. Raises `EvaluationFailed`.
    """
    published = read_published(attempt)
    return _accept(attempt, published, attempt.list().files, own, has_objects)


def _accept(
    attempt: Folder,
    published: Published | None,
    files: list[str],
    own: Start | None,
    has_objects: bool,
) -> Result | None:
    """`files` is listed after `published` is read, so that it shows any earlier withdrawal."""
    if why := explain_withdrawal(files) or (
        own and _explain_removal(attempt, published, files, own)
    ):
        raise EvaluationFailed(f"{attempt.path} failed. {why}")
    if published is None:
        return None
    if published.state == "failed":
        raise EvaluationFailed(f"{attempt.path} failed. {published.error}")
    if not _is_made_from(attempt, published, files, own):
        return None
    result = result_of(published, attempt, run=attempt.parent.parent.parent.name)
    return with_job_metrics(result) if has_objects else result


def _explain_removal(
    attempt: Folder, published: Published | None, files: list[str], own: Start
) -> str | None:
    records = (paths.record_file(own.rank, kind) for kind in ("marker", "start", "abort"))
    if file := next((file for file in records if file in files), None):
        found = published and read_if_valid(attempt, file, Start)
        if not found or found.nonce == own.nonce:
            return None
    return "Its files have been deleted, or replaced by a rerun's. Run the evaluation again."


def _is_made_from(
    attempt: Folder, published: Published, files: list[str], own: Start | None
) -> bool:
    if published.nonces:
        own = own or read_if_valid(attempt, paths.record_file(0, "marker"), Start)
        return own is not None and own.nonce in published.nonces
    # An older aggregator gives only the digest.
    ranks = paths.ranks_with("marker", files)
    read = (read_if_valid(attempt, paths.record_file(rank, "marker"), Marker) for rank in ranks)
    return digest_of(filter(None, read)) == published.markers_digest


def _raise_if_hopeless(attempt: Folder, files: list[str], dismissed: set[Abandoned | None]) -> None:
    """Reads the ranks' records if one has aborted, or once for each record of abandonment."""
    abandoned = read_if_valid(attempt, paths.ABANDONED, Abandoned)
    committed = set(paths.ranks_with("marker", files))
    aborted = set(paths.ranks_with("abort", files)) - committed
    if not aborted and (not abandoned or abandoned in dismissed):
        return
    progress = read_progress(attempt, files)
    if why := progress.explain_abort():
        raise EvaluationFailed(f"{attempt.path} failed. {why}")
    if abandoned and abandoned.digest == progress.digest:
        raise EvaluationFailed(f"{attempt.path} is abandoned. {abandoned.reason}")
    dismissed.add(abandoned)


def await_result(
    attempt: Folder,
    own: Start | None,
    timeout: float | None,
    sidecar: Sidecar | None,
    *,
    has_objects: bool = False,
) -> Result:
    dismissed: set[Abandoned | None] = set()

    def look() -> Result | None:
        published = read_published(attempt)
        # Listing also makes NFS forget that the result was absent a moment ago.
        files = attempt.list().files
        if result := _accept(attempt, published, files, own, has_objects):
            return result
        _raise_if_hopeless(attempt, files, dismissed)
        if sidecar:
            sidecar.raise_if_stopped()
        return None

    def explain() -> str:
        progress = read_progress(attempt, attempt.list().files)
        if progress.all_committed:
            return explain_unscored(attempt, "Every rank has committed")
        if sidecar and len(progress.starts) == 1:  # or the job's exit would wait for the others too
            sidecar.expect(Message(attempt.path, is_given_up=True))
        return progress.explain_wait(attempt)

    return wait_for(attempt, look, explain, timeout)


def wait_for(
    attempt: Folder,
    look: Callable[[], Result | None],
    explain: Callable[[], str],
    timeout: float | None,
) -> Result:
    """Calls `look` until it gives a result. Raises `ResultTimeout`, with what `explain` says."""
    started, pause = time.monotonic(), 0.01
    with within(timeout, attempt.path):
        while (result := look()) is None:
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise ResultTimeout(
                    f"No result for {attempt.path} after {timeout:g} s. {explain()}"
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
    if (published := read_published(attempt)) and lacks_job_metrics(published):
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
