"""Reads a resumable evaluation's result into the job, and waits while some worker is at it."""

from __future__ import annotations

import time
from itertools import islice

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.messages import some_of
from writer.format.records import read_if_valid
from writer.format.result import Result, read_published, result_of
from writer.format.resumable import workers
from writer.format.resumable.records import Seal
from writer.format.resumable.seal import read_seal
from writer.format.resumable.suspects import explain_suspects
from writer.resume.worker import Worker
from writer.sidecar.process import OwnAggregator
from writer.waiting import explain_unscored


class SealedOutcome:
    """The `Outcome` of an evaluation that is complete once it is sealed."""

    def __init__(self, worker: Worker, aggregator: OwnAggregator) -> None:
        self._worker, self._attempt, self._aggregator = worker, worker.attempt, aggregator
        self._watch, self._live = workers.WorkerWatch(worker.attempt), list[str]()
        self._active_at: float | None = None
        self._look_at = 0.0

    def on_close(self) -> None:
        """Starts the job's own aggregator, if there is anything to score."""
        if self._worker.ledger.is_sealed and self._worker.gate.is_open and self._aggregator.is_due:
            # The seal names the objects with the token of whichever worker opened last.
            seal = read_if_valid(self._attempt, paths.SEAL, Seal)
            if seal or not self._aggregator.has_objects:  # or it is listed, but late to show
                self._aggregator.start(seal.metrics if seal else (), with_reply=True)

    def poll(self) -> Result | None:
        self._worker.gate.raise_if_refused()
        found = self._read()
        if not (found and self._aggregator.has_objects):
            return found
        if not (self._worker.was_sealed or self._aggregator.has_yet_to_add_to(found)):
            return found
        # It is another aggregator's result, or that of an earlier run's objects.
        self._worker.wait_for_seal(0)
        self.on_close()
        return self._read() if self._aggregator.has_replied() else None

    def raise_if_hopeless(self) -> None:
        """Raises `EvaluationFailed` if ids are missing and no worker is live."""
        worker, began = self._worker, time.monotonic()
        if worker.ledger.is_sealed or worker.wait_for_seal(0):
            return self.on_close()
        if began < self._look_at:
            return None
        # While one is live, the others change nothing, and it will look for the end itself.
        sightings = self._watch.look(self._live[:1] or None)
        if self._live and not any(one.state == "live" for one in sightings.values()):
            sightings = self._watch.look()
        self._live = [name for name, one in sightings.items() if one.state == "live"]
        self._active_at = began if self._live or self._active_at is None else self._active_at
        self._look_at = began + workers.HEARTBEAT_SECONDS * (1.1 if self._live else 0.5)
        if any(one.state != "gone" for one in sightings.values()) or worker.seal_if_complete():
            return None
        is_whole = len(worker.ledger.done) >= worker.terms.size and not worker.ledger.unchecked
        if (
            not is_whole and began - self._active_at >= workers.GONE_AFTER_SECONDS
        ):  # one may be starting
            suspects = explain_suspects(self._attempt, worker.ledger.done, sightings)
            raise EvaluationFailed(
                f"{self._attempt.path} is incomplete. {self.explain_wait()} Run the job again with "
                f"the same resume= to do the rest.{f' {suspects}' if suspects else ''}"
            )
        return None

    def explain_wait(self) -> str:
        worker = self._worker
        if worker.ledger.is_sealed:
            return explain_unscored(self._attempt, "Every sample is done")
        worker.ledger.refresh()
        present = sum(one.state != "gone" for one in self._watch.look().values())
        done, size, missing = worker.ledger.done, worker.terms.size, ""
        if worker.allowed:
            some = [*islice((one for one in worker.allowed if one not in done), 8)]
            missing = f" Missing ids: {some_of(some, size - len(done))}."
        return f"{len(done):,} of {size:,} samples are done. Live workers: {present}.{missing}"

    def _read(self) -> Result | None:
        attempt, published = self._attempt, read_published(self._attempt)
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
