"""One process's part in a resumable evaluation, from joining it to leaving it."""

from __future__ import annotations

import atexit
import logging
import math
import os
import secrets
import socket
import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from writer.capture.batch import Batch
from writer.commit.announcer import Announcer
from writer.commit.claim import become_newest
from writer.commit.flusher import Flusher
from writer.errors import GatherlessError, InputError, SetupError, WriteError
from writer.format import paths
from writer.format.columns import DRAW
from writer.format.hiding import say_what_is_hidden
from writer.format.job_metrics import without_token
from writer.format.messages import describe_value, some_of
from writer.format.records import Layout, Shard, read_if_valid
from writer.format.result import identity_of
from writer.format.resumable import workers
from writer.format.resumable.ids import Id, IdSet
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Commits, Seal, Terms
from writer.format.resumable.seal import is_covered, require_create_once, seal
from writer.format.resumable.terms import agree_on, join_terms, terms_of
from writer.identity.rank import resolve_rank
from writer.resume import commits, sigterm
from writer.resume.commits import AFTER_FAILURE, Committer, DrawCounter, draws_of
from writer.resume.gate import Gate
from writer.resume.heartbeat import HeartbeatWriter, Lease
from writer.resume.ids import values_of
from writer.resume.reuse import Reuse, shards_that_count
from writer.storage.folder import Folder

# A shard is cut a little early, so that it is durable by the time that `commit_seconds` are up.
_SHARE_OF_COMMIT_SECONDS = 0.8
_MAX_INDEX_BYTES = 128 << 20

_open_workers: set[Worker] = set()
os.register_at_fork(after_in_child=_open_workers.clear)


class Worker:
    """Checks and commits what one process logs, and knows which ids it still owes.

    `place` is the rank and world size that the caller gave, if any. Raises `InputError` if it
    disagrees with the work so far, and `WriteError`.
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
        place: tuple[int | None, int | None],
        recheck: bool | Collection[str],
        reuse: Any,
    ) -> None:
        self.attempt, self.nonce, self.ledger = attempt, secrets.token_hex(6), Ledger(attempt)
        self.place, self.recheck, self.opened_at = place, recheck, time.time()
        self.knows_weights = terms.weights is not None
        self._reuse = None if reuse is None else Reuse(attempt, reuse)
        self._announcer, self._lease = Announcer(attempt), Lease(attempt, "seal")
        record = Commits(
            identity=identity_of(attempt),
            worker=self.nonce,
            host=socket.gethostname(),
            terms=terms,
            metrics=metrics,
            meta=meta,
            shards=[],
        )
        with storing(attempt):
            self.terms = self._join(record)
            self.heartbeat = HeartbeatWriter(
                attempt / paths.WORKERS, self.nonce, self._announcer.note_activity
            )
        after = 1 + sum(author.commits for author in self.ledger.authors.values())
        self._committer = Committer(attempt, replace(record, after=after))
        wait = _SHARE_OF_COMMIT_SECONDS * commit_seconds
        self.flusher = Flusher(self._committer, buffer_bytes, max_wait_seconds=wait)
        shown = describe_value("resume", terms.key)
        subject = self._reuse.shown if self._reuse and self.ledger.unchecked else shown
        self.gate = Gate(self.flusher, terms.draws, subject, self._accept_reused)
        self.was_sealed, self._done_at_opening = self.ledger.is_sealed, self.ledger.done
        self._authors_at_opening = set(self.ledger.authors)
        self.allowed: IdSet | None = None  # the ids given to `remaining`
        self.unlogged: set[Id] = set()  # yielded, and not logged with all their draws
        self.stall_seconds = math.inf
        self.layout: Layout | None = None
        self._counter, self._watch = DrawCounter(terms.draws), workers.WorkerWatch(attempt)
        self._epoch_in_hand: int | None = None
        self._has_looked = False  # for whether the evaluation is complete, since the last row
        _open_workers.add(self)
        sigterm.on_sigterm(self._save)
        reused = f", with those of {subject}" * (subject != shown)
        done = f"{len(self.ledger.done):,} of {terms.size:,} samples are done{reused}"
        self.say(f"{shown}: {done}, in {attempt.parent.path}.")

    def _join(self, record: Commits) -> Terms:
        attempt, ledger = self.attempt, self.ledger
        ours = self._reuse.joined_to(record.terms) if self._reuse else record.terms
        if not (attempt.is_in_bucket or paths.SEAL in attempt.list().files):
            require_create_once(attempt)
        ledger.refresh()
        if self._reuse and ledger.authors:
            self._reuse.require_accepted()
        if (
            ledger.record_count >= commits.MAX_RECORDS
            and not ledger.is_sealed
            and not is_covered(ledger, ours)
        ):
            raise _at_the_limit(attempt)
        terms = agree_on(attempt, join_terms(attempt, terms_of(ledger), ours))
        if paths.REMOVING in attempt.store.list(attempt.path)[1]:
            attempt.delete(paths.REMOVING)  # or `clean` would go on with what it was cut short in
        if become_newest(attempt):
            say_what_is_hidden(attempt)
        if self._reuse and not ledger.is_sealed:
            ledger.unchecked = self._reuse.copy(record, terms.layout)
            ledger.refresh()
        return terms

    @property
    def is_open(self) -> bool:
        """Whether it is open in this process. A fork's copy has none of the threads."""
        return self in _open_workers

    def say(self, line: str) -> None:
        """Logs a line, once for all the ranks of a launch."""
        with suppress(SetupError):
            if resolve_rank(*self.place)[0]:
                return
        logging.getLogger("gatherless").warning("%s", line)

    def put(self, batch: Batch, layout: Layout) -> None:
        """Checks a batch against the terms, and buffers it. Raises `InputError` or `WriteError`."""
        ids = self._checked_ids(batch, layout)
        if layout != self.layout:
            self._require_a_way_to_notice_changes(layout)
            with storing(self.attempt):
                self.terms = agree_on(self.attempt, replace(self.terms, layout=layout))
            self.layout = layout
        self.expect_progress()
        # What the others have logged may be of wider types, such as text where we have only None.
        if (new := self.gate.take_copies(batch, ids, self.terms.layout or layout)) is None:
            return
        if not self.gate.has_begun:  # a stream has no samples to be given again
            self._accept_reused()
        self._has_looked = False
        if not self.ledger.is_sealed:
            self.gate.put(
                new, layout if new is batch else self.terms.layout or layout, len(self.unlogged)
            )
        finished, _ = self._counter.add(
            ids if new is batch else values_of(new.index), draws_of(new)
        )
        self.unlogged.difference_update(finished)
        self._report_in_hand()
        self.heartbeat.samples += len(finished)
        sigterm.wait_if_ending()

    def hand_out(self, ids: Iterable[Id]) -> None:
        """Notes that the loop has been given these ids."""
        self.unlogged.update(one for one in ids if not self.gate.is_copy(one))
        self._epoch_in_hand = self.heartbeat.epoch
        self._report_in_hand()

    def ids_in_hand(self) -> set[Id]:
        return set(self.unlogged) | self.gate.held_ids()

    def expect_progress(self) -> None:
        self.heartbeat.stall_at = time.monotonic() + self.stall_seconds

    def shards_to_check(self) -> list[Shard]:
        """The shards of the workers that were here before us. Unchecked reused ones come alone."""
        reused = self.ledger.unchecked
        return [
            shard
            for worker, shards in shards_that_count(self.ledger).items()
            if (
                worker.endswith(reused.folder[:6]) if reused else worker in self._authors_at_opening
            )
            for shard in shards
        ]

    def done_at_opening(self) -> Set[Id]:
        """The ids that were durable. If those are all, it looks for damaged shards first."""
        if len(self._done_at_opening) >= self.terms.size and not self.seal_if_complete():
            return self.ledger.done
        return self._done_at_opening

    def seal_if_complete(self) -> bool:
        """Reads what is new, and tells whether the evaluation is sealed by now."""
        ledger = self.ledger
        with storing(self.attempt):
            ledger.refresh()
            is_ready = self.gate.is_open and not ledger.unchecked and is_covered(ledger, self.terms)
            if is_ready and not ledger.is_sealed and not self._stream_may_go_on():
                with self._lease.taken(lambda: self.wait_for_seal(0)) as is_ours:
                    if is_ours:
                        seal(ledger, self.terms)
        self._has_looked = True
        return ledger.is_sealed

    def wait_for_seal(self, seconds: float) -> bool:
        began = time.monotonic()
        while paths.SEAL not in (files := self.attempt.list().files):
            if (waited := time.monotonic() - began) >= seconds:
                return False
            beat = workers.HEARTBEAT_SECONDS
            time.sleep(min(seconds - waited, max(beat / 10, waited / 4), 2 * beat))
        self.ledger.files = files
        return True

    def commit(self, *_: object) -> None:
        """Commits what was logged, gives up the claims, and seals a complete evaluation."""
        try:
            self.gate.decide()
            if not self.gate.has_begun:
                self._accept_reused()
        finally:
            self._leave(None)
        if self.ledger.is_sealed:
            self._refuse_excess(len(self.ledger.done) - self.terms.size if self.layout else 0)
            self._warn_of_new_metrics()
        elif owed := [one for one in self.unlogged if one not in self.ledger.done]:
            warnings.warn(
                f"remaining() yielded the ids {some_of(sorted(owed))}, but they were not logged"
                f"{' with all their draws' * bool(self.terms.draws)}, so the evaluation is "
                "incomplete. Run it again to do only those. If a request fails, leave its sample "
                "unlogged like this: a pred of None counts as done.",
                stacklevel=4,
            )

    def abort(self, error: BaseException) -> None:
        """Commits what was logged all the same. A failure to do so only warns."""
        try:
            self._leave(error)
        except WriteError as failure:
            if not isinstance(error, WriteError):
                warnings.warn(str(failure), stacklevel=4)

    def _leave(self, error: BaseException | None) -> None:
        if not self.is_open:
            return
        _open_workers.discard(self)
        try:
            self.gate.decide_quietly()
            self.flusher.finish()
            self._committer.close()
        finally:
            sigterm.forget(self._save)
            # An interrupt or an exit says nothing against the samples in hand.
            is_fault = isinstance(error, Exception) and not isinstance(error, GatherlessError)
            self.heartbeat.unlogged = sorted(self.unlogged)[:8] if error is None else []
            self.heartbeat.close(self._epoch_in_hand if is_fault else None)
        if not self._has_looked:
            # A signal handler may have interrupted the ledger that we had.
            unchecked, self.ledger = self.ledger.unchecked, Ledger(self.attempt)
            self.ledger.unchecked = unchecked
            self.seal_if_complete()
        self._announcer.close()

    def _save(self) -> None:
        self.gate.decide_quietly()
        self.flusher.flush()
        self.heartbeat.release()

    def _accept_reused(self) -> None:
        if self._reuse and (copied := self.ledger.unchecked):
            with storing(self.attempt):
                self._reuse.accept(copied)
            self.ledger.accept_unchecked()
            self._has_looked = False

    def _stream_may_go_on(self) -> bool:
        """Tells whether a live worker may yet show that a stream has more than `size` ids."""
        while self.terms.ids is None:
            states = {one.state for name, one in self._watch.look().items() if name != self.nonce}
            if "live" in states or "unknown" not in states:
                return "live" in states
            time.sleep(workers.HEARTBEAT_SECONDS / 4)
        return False

    def _checked_ids(self, batch: Batch, layout: Layout) -> list[Id]:
        if self._committer.is_at_the_limit:
            raise _at_the_limit(self.attempt)
        if batch.index.nbytes > _MAX_INDEX_BYTES:
            raise InputError("With resume=, a batch's ids may take 128 MiB. Log smaller batches.")
        ids = values_of(batch.index)
        if self.allowed is not None and (strays := [one for one in ids if one not in self.allowed]):
            raise InputError(
                f"The ids {some_of(strays)} are not among those given to remaining(). Log the "
                "index that it yields, or give it the samples' own ids as ids=."
            )
        if self.ledger.is_sealed and len(self.ledger.done) >= self.terms.size:
            self._refuse_excess(sum(one not in self.ledger.done for one in ids))
        self._check_draws(batch, layout)
        return ids

    def _require_a_way_to_notice_changes(self, layout: Layout) -> None:
        if not (layout.columns.keys() - {DRAW} or self.knows_weights or self.recheck is False):
            raise InputError(
                "Only a Mean or a Sum is logged, so a later run with this resume= could not notice "
                "that the model has changed. Log one value for each sample, or pass model= if the "
                "model is not sharded. To go on with no check, pass recheck=False."
            )

    def _refuse_excess(self, count: int) -> None:
        if count > 0:
            raise InputError(
                f"There are more distinct ids than size={self.terms.size:,}, so any number in "
                f"{self.attempt.path} is of only some samples. size= counts the samples of all "
                "workers together. Correct it, and change resume=."
            )

    def _warn_of_new_metrics(self) -> None:
        ours = self._committer.record.metrics
        if not (sealed := ours and read_if_valid(self.attempt, paths.SEAL, Seal)):
            return
        named = {*map(without_token, sealed.metrics)}
        if new := [name for name in map(without_token, ours) if name not in named]:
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


def _at_the_limit(attempt: Folder) -> InputError:
    return InputError(
        f"{attempt.path} has {commits.MAX_RECORDS:,} records of commits, which is the limit. What "
        "is done is kept, and `aggregator export --allow-partial` writes it. Split the data into "
        "several evaluations, or use fewer workers that each do more."
    )


@contextmanager
def storing(attempt: Folder) -> Iterator[None]:
    """Turns the storage's errors into a `WriteError` that says what is kept."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"Could not use {attempt.path}: {error}. {AFTER_FAILURE}") from error


@atexit.register
def _close_forgotten_workers() -> None:
    for worker in list(_open_workers):
        with suppress(GatherlessError):
            worker.abort(SystemExit())
