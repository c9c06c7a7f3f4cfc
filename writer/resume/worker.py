"""One process's part in a resumable evaluation, from joining it to leaving it."""

from __future__ import annotations

import atexit
import math
import os
import secrets
import time
import warnings
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from writer.capture.batch import Batch
from writer.commit.claim import become_newest
from writer.commit.flusher import Flusher
from writer.errors import GatherlessError, InputError, WriteError
from writer.format import paths
from writer.format.columns import DRAW
from writer.format.hiding import say_what_is_hidden
from writer.format.job_metrics import without_token
from writer.format.messages import some_of
from writer.format.records import Layout, encode_record, read_if_valid
from writer.format.resumable import workers
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Id, Seal, Terms, Version2
from writer.format.resumable.seal import seal_if_complete
from writer.format.resumable.terms import agree_on, join_terms, terms_of
from writer.format.storage import Folder
from writer.resume.commits import Committer, DrawCounter
from writer.resume.heartbeat import HeartbeatWriter
from writer.resume.ids import values_of

# A shard is cut a little early, so that it is durable by the time that `commit_seconds` are up.
_SHARE_OF_COMMIT_SECONDS = 0.8
# Where nothing would redo a damaged shard before the job ends, this much is verified beforehand.
_VERIFY_EARLY_BYTES = 256 << 20

_open_workers: set[Worker] = set()
os.register_at_fork(after_in_child=_open_workers.clear)


class Worker:
    """Checks and commits what one process logs, and knows which ids it still owes.

    Raises `InputError` if it disagrees with the work so far, and `WriteError`.
    """

    def __init__(
        self,
        attempt: Folder,
        terms: Terms,
        *,
        metrics: list[str],
        meta: Any,
        buffer_bytes: int,
        commit_seconds: float,
    ) -> None:
        self.attempt, self.nonce, self.ledger = attempt, secrets.token_hex(6), Ledger(attempt)
        with storing(attempt):
            self.ledger.refresh()
            self.terms = agree_on(attempt, join_terms(attempt, terms_of(self.ledger), terms))
            attempt.delete(paths.REMOVING)  # or `clean` would go on with what it was cut short in
            if become_newest(attempt):
                say_what_is_hidden(attempt)
            with suppress(FileExistsError):
                if paths.VERSION_2_MARKER not in self.ledger.files:
                    attempt.create(paths.VERSION_2_MARKER, encode_record(Version2()))
            self.heartbeat = HeartbeatWriter(attempt, self.nonce)
        self._files_at_opening = self.ledger.files
        self._metrics, self._watch = metrics, workers.WorkerWatch(attempt)
        after = len(paths.worker_files(self.ledger.files)["commit"])
        committer = Committer(attempt, self.nonce, self.heartbeat.host, terms, metrics, meta, after)
        wait = _SHARE_OF_COMMIT_SECONDS * commit_seconds
        self.flusher = Flusher(attempt, committer, buffer_bytes, max_wait_seconds=wait)
        self.allowed: Set[Id] | None = None  # the ids given to `remaining`
        self.fillers: set[Id] = set()
        self.unlogged: set[Id] = set()  # yielded, and not logged with all their draws
        self.stall_seconds = math.inf
        self._counter = DrawCounter(terms.draws)
        self.layout: Layout | None = None
        self._epoch_in_hand: int | None = None
        _open_workers.add(self)

    def put(self, batch: Batch, layout: Layout) -> None:
        """Checks a batch against the terms, and buffers it. Raises `InputError` or `WriteError`."""
        ids = values_of(batch.index)
        if self.allowed is not None and (strays := [one for one in ids if one not in self.allowed]):
            raise InputError(
                f"The ids {some_of(strays)} are not among those given to remaining(). Log the "
                "index that it yields, or give it the samples' own ids as ids=."
            )
        if self.ledger.is_sealed and len(self.ledger.done) >= self.terms.size:
            self._refuse_excess(len({*ids} - self.ledger.done))
        self._check_draws(batch, layout)
        if layout != self.layout:
            with storing(self.attempt):
                self.terms = agree_on(self.attempt, replace(self.terms, layout=layout))
            self.layout = layout
        is_filler = self.fillers.issuperset(ids)
        if not (self.ledger.is_sealed or is_filler):
            self.flusher.put(batch, layout)
        finished, _ = self._counter.add(ids, batch)
        self.unlogged.difference_update(finished)
        self._report_in_hand()
        self.heartbeat.samples += 0 if is_filler else len(finished)
        self.expect_progress()

    @property
    def is_open(self) -> bool:
        """Whether it is open in this process. A fork's copy has none of the threads."""
        return self in _open_workers

    def hand_out(self, ids: Iterable[Id]) -> None:
        """Notes that the loop has been given these ids."""
        self.unlogged.update(one for one in ids if one not in self.fillers)
        self._epoch_in_hand = self.heartbeat.epoch
        self._report_in_hand()

    def expect_progress(self) -> None:
        self.heartbeat.stall_at = time.monotonic() + self.stall_seconds

    def done_at_opening(self) -> Set[Id]:
        ledger = Ledger(self.attempt)
        with storing(self.attempt):
            ledger.refresh(self._files_at_opening)
            verify_if_small(ledger)
        return ledger.done

    def seal_if_complete(self) -> bool:
        with storing(self.attempt):
            if self.terms.ids is None and self._stream_may_go_on():
                return False
            return seal_if_complete(self.ledger, self.terms)

    def close(self, error: BaseException | None = None) -> None:
        """Commits what was logged, gives up the claims, and seals a complete evaluation."""
        _open_workers.discard(self)
        try:
            self.flusher.finish()
        finally:
            # An interrupt or an exit says nothing against the samples in hand.
            is_fault = isinstance(error, Exception) and not isinstance(error, GatherlessError)
            self.heartbeat.close(self._epoch_in_hand if is_fault else None)
        is_sealed = self.seal_if_complete()
        self.heartbeat.announcer.close()
        if error is None and is_sealed:
            self._refuse_excess(len(self.ledger.done) - self.terms.size if self.layout else 0)
            self._warn_of_new_metrics()
        elif error is None and (owed := self.unlogged - self.ledger.done):
            warnings.warn(
                f"remaining() yielded the ids {some_of(sorted(owed))}, but they were not logged"
                f"{' with all their draws' * bool(self.terms.draws)}. The evaluation stays "
                "incomplete until some worker logs them, so log a value even for a sample that "
                "fails to load.",
                stacklevel=4,
            )

    def _stream_may_go_on(self) -> bool:
        """Tells whether a live worker may yet show that a stream has more than `size` ids."""
        self.ledger.refresh()
        while not self.ledger.is_sealed and len(self.ledger.done) >= self.terms.size:
            states = {one.state for name, one in self._watch.look().items() if name != self.nonce}
            if "live" in states or "unknown" not in states:
                return "live" in states
            time.sleep(workers.HEARTBEAT_SECONDS / 10)
        return False

    def _refuse_excess(self, count: int) -> None:
        if count > 0:
            raise InputError(
                f"There are more distinct ids than size={self.terms.size:,}, so any number in "
                f"{self.attempt.path} is of only some samples. size= counts the samples of all "
                "workers together. Correct it, and change resume=."
            )

    def _warn_of_new_metrics(self) -> None:
        seal = self._metrics and read_if_valid(self.attempt, paths.SEAL, Seal)
        if not seal:
            return
        named = {*map(without_token, seal.metrics)}
        if new := [name for name in map(without_token, self._metrics) if name not in named]:
            warnings.warn(
                f"{self.attempt.path} was completed without the metrics {some_of(new)}. To add "
                "them, name them in `aggregator run --metrics`.",
                stacklevel=5,
            )

    def _report_in_hand(self) -> None:
        # In lockstep the integrations take all their ids at once, which begins none of them.
        self.heartbeat.in_hand = len(self.unlogged) * (self.heartbeat.team == self.nonce)

    def _check_draws(self, batch: Batch, layout: Layout) -> None:
        if layout.slicing:
            raise InputError(
                "With resume=, a DTensor cannot be logged in slices, since workers commit apart. "
                "Log whole rows: redistribute it to Replicate() or Shard(0)."
            )
        if DRAW not in batch.columns:
            return
        if (draws := self.terms.draws) is None:
            raise InputError(
                "With resume=, a `draw` column needs draws=n on the Writer, or an id would count "
                "as done after its first draw."
            )
        if strays := [one for one in values_of(batch.columns[DRAW]) if one not in range(draws)]:
            raise InputError(
                f"Column 'draw' holds {some_of(strays)}, but draws={draws}. Number each id's "
                f"draws from 0 to {draws - 1}."
            )


def verify_if_small(ledger: Ledger) -> None:
    if not ledger.is_sealed and ledger.nbytes <= _VERIFY_EARLY_BYTES:
        ledger.verify(record_damage=True)


@contextmanager
def storing(attempt: Folder) -> Iterator[None]:
    """Turns the storage's errors into a `WriteError` that says what is kept."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(
            f"Could not use {attempt.path}: {error}. {Committer.after_failure}"
        ) from error


@atexit.register
def _close_forgotten_workers() -> None:
    for worker in list(_open_workers):
        with suppress(GatherlessError):
            worker.close(SystemExit())
