"""Keeps a worker's rows out of the evaluation until its check has passed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from writer.capture.batch import Batch
from writer.commit.encode import encode_batches
from writer.commit.flusher import Flusher
from writer.errors import InputError
from writer.format import arrays
from writer.format.columns import INDEX
from writer.format.records import Layout
from writer.format.resumable.ids import Id
from writer.format.resumable.rows import Rows
from writer.format.rows.pieces import Scalars
from writer.resume.evidence import Evidence, Tally
from writer.resume.ids import values_of


class Gate:
    """Takes out the rows that are only copies, and holds the others back while it is undecided.

    `on_pass` is called if the check passes. `subject` names the evaluation in a refusal.
    """

    def __init__(
        self, flusher: Flusher, draws: int | None, subject: str, on_pass: Callable[[], None]
    ) -> None:
        self._flusher, self._draws, self._subject, self._on_pass = (
            flusher,
            draws or 1,
            subject,
            on_pass,
        )
        self._due = Counter[Id]()  # the rows that are still to come as copies
        self._evidence: Evidence | None = None
        self._is_all_handed_out = False
        self._held: list[tuple[Batch, Layout]] = []
        self._held_bytes = self._held_rows = 0
        self.refusal: InputError | None = None
        self.has_begun = False

    @property
    def is_open(self) -> bool:
        return self._evidence is None and self.refusal is None

    @property
    def is_waiting(self) -> bool:
        """Whether some sample that is to be compared has been handed out and not logged."""
        return self._evidence is not None and any(one in self._evidence.stored for one in self._due)

    def held_ids(self) -> set[Id]:
        return {one for batch, _ in list(self._held) for one in values_of(batch.index)}

    def begin(self, evidence: Evidence) -> None:
        self.raise_if_refused()
        self._evidence, self._is_all_handed_out, self.has_begun = evidence, False, True

    def expect(self, ids: Iterable[Id]) -> None:
        for one in ids:
            self._due[one] += self._draws

    def is_copy(self, sample: Id) -> bool:
        return sample in self._due

    def take_copies(self, batch: Batch, ids: list[Id], layout: Layout) -> Batch | None:
        """Returns the rows of the batch that are not copies, if there are any."""
        self.raise_if_refused()
        if not self._due or not (is_copy := np.array([self._count_off(one) for one in ids])).any():
            return batch
        evidence = self._evidence
        if not is_copy.all() or (evidence and any(one in evidence.stored for one in ids)):
            rows = Rows.decode(encode_batches([batch], layout), layout)
            draws = rows.draws
            for at in np.flatnonzero(is_copy).tolist() if evidence else ():
                if evidence and not (draws and draws[at]):
                    copy = {
                        n: arrays.take_rows(rows.columns[n], np.array([at])) for n in layout.columns
                    }
                    evidence.add(ids[at], copy, layout)
            if self._is_all_handed_out:
                self.decide_when_all_are_in()
        if is_copy.all():
            return None
        # A row cannot be taken out of a `Mean`, so the aggregator is left to drop those repeats.
        return batch if batch.batch_values else _as_batch(rows.where(~is_copy), layout)

    def put(self, batch: Batch, layout: Layout, in_flight: int) -> None:
        """Passes a batch on, or holds it. The caller has `in_flight` samples in hand."""
        if self._evidence is None:
            return self._flusher.put(batch, layout)
        self._held.append((batch, layout))
        self._held_bytes, self._held_rows = (
            self._held_bytes + batch.nbytes,
            self._held_rows + batch.rows,
        )
        # Copies that so many later samples have overtaken may never come.
        is_late = self._held_rows > self._draws * (4 * (in_flight + len(self._due)) + 64)
        if is_late or self._held_bytes > self._flusher.buffer_bytes:
            self.decide()
        return None

    def decide_when_all_are_in(self) -> None:
        self._is_all_handed_out = True
        if not self.is_waiting:
            self.decide()

    def decide(self) -> None:
        """Decides by the copies that there are. Raises `InputError` if they show a change."""
        self.raise_if_refused()
        if (evidence := self._evidence) and (tally := evidence.proof() or evidence.plain_change()):
            self.refuse(tally)
        self.open()

    def decide_if_sure(self) -> None:
        """For a worker that is cut short: keeps the held rows only if the copies so far agree."""
        evidence = self._evidence
        if (
            evidence
            and len(evidence.copies) >= min(8, len(evidence.stored))
            and evidence.all_agree()
        ):
            self.open()

    def open(self) -> None:
        if (evidence := self._evidence) is None:
            return
        self._evidence = None
        if evidence.copies or not evidence.stored:
            self._on_pass()
        while self._held:
            self._flusher.put(*self._held.pop(0))

    def refuse(self, tally: Tally) -> NoReturn:
        assert self._evidence is not None
        self.refusal = InputError(
            f"The model, the prompt or the data has changed since {self._subject} was begun. "
            f"{self._evidence.show(tally)} This worker has added nothing. To start afresh, give "
            "resume= a new value. To go on all the same, as on another kind of GPU, pass "
            "recheck=False, or recheck= with a list of the columns that must not change."
        )
        self._evidence, self._held = None, []
        raise self.refusal

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise self.refusal

    def _count_off(self, sample: Id) -> bool:
        if (count := self._due.pop(sample, 0)) > 1:
            self._due[sample] = count - 1
        return count > 0


def _as_batch(rows: Rows, layout: Layout) -> Batch:
    columns = {name: Scalars(rows.columns[name], kind) for name, kind in layout.columns.items()}
    return Batch(Scalars(rows.columns[INDEX], layout.index), dict(columns), None)
