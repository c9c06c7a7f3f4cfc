"""Keeps a worker's rows out of the evaluation until its check has passed."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from writer.capture.batch import Batch
from writer.commit.encode import encode_batches
from writer.commit.flusher import Flusher
from writer.errors import InputError
from writer.format.columns import INDEX
from writer.format.records import Layout
from writer.format.resumable.ids import Id
from writer.format.resumable.rows import Rows
from writer.format.rows.pieces import Scalars
from writer.resume.evidence import Evidence, Tally
from writer.resume.ids import values_of

# So many times the copies may be overtaken by later samples, and be handed out again.
_MOST_TRIES = 4


class Gate:
    """Takes out the rows that are only copies, and holds the others back while it is undecided.

    A copy is a row of a stored sample that was done again for the check, or of a filler. The gate
    opens once the copies pass, and then calls `on_pass`. If they fail, the error names `subject`.
    """

    def __init__(
        self, flusher: Flusher, draws: int | None, subject: str, on_pass: Callable[[], None]
    ) -> None:
        self._flusher, self._draws = flusher, draws or 1
        self._subject, self._on_pass = subject, on_pass
        self._lock = threading.RLock()  # one thread may log while another asks for a batch
        self._due = Counter[Id]()  # the rows that are still to come as copies
        # A signal handler that closes the Writer clears it at any line, so read it only once.
        self._evidence: Evidence | None = None
        self._is_all_handed_out = self.has_begun = self.wants_more = False
        self._held: list[tuple[Batch, Layout]] = []
        self._held_bytes = self._overtaken_by = self._tries = 0
        self._look_at = 0.0
        self.refusal: InputError | None = None

    @property
    def is_open(self) -> bool:
        return self._evidence is None and self.refusal is None

    @property
    def is_waiting(self) -> bool:
        """Whether some sample that is to be compared has been handed out and not logged."""
        with self._lock:
            evidence = self._evidence
            return evidence is not None and not self._due.keys().isdisjoint(evidence.stored)

    def held_ids(self) -> set[Id]:
        with self._lock:
            return {one for batch, _ in self._held for one in values_of(batch.index)}

    def begin(self, evidence: Evidence) -> None:
        self.raise_if_refused()
        self._evidence, self._is_all_handed_out, self.has_begun = evidence, False, True
        self._due, self._look_at = Counter(), time.monotonic() + self._flusher.max_wait_seconds

    def expect_copies(self, ids: Iterable[Id]) -> None:
        """Notes that the loop will be given these ids, whose rows are not to be stored."""
        with self._lock:
            for one in ids:
                self._due[one] += self._draws

    def is_copy(self, sample: Id) -> bool:
        return sample in self._due

    def take_copies(self, batch: Batch, ids: list[Id], layout: Layout) -> Batch | None:
        """Returns the rows of the batch that are not copies, if there are any."""
        self.raise_if_refused()
        if not any(map(self.is_copy, ids if self._due else ())):
            return batch
        rows = Rows.decode(encode_batches([batch], layout), layout)
        with self._lock:
            is_copy, draws = np.array([self._count_off(one) for one in ids]), rows.draws
            for at in np.flatnonzero(is_copy).tolist():
                if (evidence := self._evidence) and not (draws and draws[at]):
                    evidence.add(ids[at], rows.one_row(at, layout.columns), layout)
            if self._is_all_handed_out:
                self.decide_when_all_are_in()
        if is_copy.all():
            return None
        # A row cannot be taken out of a `Mean`, so the aggregator is left to drop those repeats.
        return batch if batch.batch_values else _as_batch(rows.where(~is_copy), layout)

    def put(self, batch: Batch, layout: Layout, in_flight: int) -> None:
        """Passes a batch on, or holds it. The caller has `in_flight` samples in hand."""
        with self._lock:
            if self._evidence is None:
                return self._flusher.put(batch, layout)
            self._held.append((batch, layout))
            self._held_bytes += batch.nbytes
            self._overtaken_by += batch.rows
            if self._evidence is None:  # a signal handler has decided meanwhile
                return self._pass_held_on()
            # Copies that so many later samples have overtaken may never come.
            is_overtaken = self._overtaken_by > self._draws * (2 * in_flight + 8)
            if is_overtaken:
                self._overtaken_by, self._tries, self.wants_more = 0, self._tries + 1, True
            if self._tries >= _MOST_TRIES or self._held_bytes > self._flusher.buffer_bytes:
                self.decide()
            elif is_overtaken or time.monotonic() > self._look_at:
                self._look_at = time.monotonic() + self._flusher.max_wait_seconds / 8
                self._decide_if_possible()
        return None

    def decide_when_all_are_in(self) -> None:
        with self._lock:
            self._is_all_handed_out = True
            if not self.is_waiting:
                self._decide_if_possible()

    def decide(self) -> None:
        """Decides by the copies that there are. Raises `InputError` if they do not pass."""
        with self._lock:
            self.raise_if_refused()
            self._decide_if_possible()
            if (evidence := self._evidence) is None:
                return
            was_cut_short = not (self._held or self._is_all_handed_out)
            self._shut(
                f"Could not check that nothing has changed since {self._subject} was begun. "
                f"{evidence.show_shortfall()} Log each sample every time that remaining() yields "
                "it, even if it is in writer.done, and run again once its requests succeed. This "
                "worker has added nothing. To go on with no check, pass recheck=False."
            )
            if not was_cut_short:  # a loop that ends early has lost nothing
                self.raise_if_refused()

    def decide_quietly(self) -> None:
        """For a worker that is cut short: keeps the held rows if the copies so far pass."""
        with suppress(InputError):
            self._decide_if_possible()

    def open(self) -> None:
        with self._lock:
            if self._evidence is not None:
                self._evidence, self.wants_more = None, False
                self._on_pass()
                self._pass_held_on()

    def refuse(self, tally: Tally) -> None:
        if (evidence := self._evidence) is None:
            return self.raise_if_refused()
        self._shut(
            f"The model, the prompt or the data has changed since {self._subject} was begun. "
            f"{evidence.show(tally)} This worker has added nothing. To start afresh, give "
            "resume= a new value. To go on all the same, as on another kind of GPU, pass "
            "recheck=False, or recheck= with a list of the columns that must not change."
        )
        return self.raise_if_refused()

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise self.refusal

    def _decide_if_possible(self) -> None:
        with self._lock:
            if (evidence := self._evidence) is None:
                return
            has_enough = evidence.has_enough_pairs(evidence.scheduled)
            if tally := evidence.proof() or (has_enough and evidence.plain_change()):
                self.refuse(tally)
            elif has_enough or evidence.shows_no_change():
                self.open()

    def _pass_held_on(self) -> None:
        self.raise_if_refused()
        while self._held:
            self._flusher.put(*self._held.pop(0))

    def _shut(self, why: str) -> None:
        self.refusal, self._evidence, self._held = InputError(why), None, []

    def _count_off(self, sample: Id) -> bool:
        if (count := self._due.pop(sample, 0)) > 1:
            self._due[sample] = count - 1
        return count > 0


def _as_batch(rows: Rows, layout: Layout) -> Batch:
    columns = {name: Scalars(rows.columns[name], kind) for name, kind in layout.columns.items()}
    return Batch(Scalars(rows.columns[INDEX], layout.index), dict(columns), None)
