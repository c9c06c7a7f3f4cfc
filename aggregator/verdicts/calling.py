"""Calls a scorer for many rows at once, tries failures again, and stores each verdict."""

from __future__ import annotations

import copy
import hashlib
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from aggregator.custom.isolation import waiting_for_scorer
from aggregator.custom.scorers.calls import Answer, BadAnswer, CallFailed, Sample
from aggregator.custom.scorers.definition import ScorerMetric
from aggregator.shards.shard_file import Columns
from aggregator.verdicts.store import Verdict, VerdictStore
from writer.format.arrays import ids_at
from writer.format.columns import DRAW, INDEX

# Python's objects take many times the memory of Arrow's.
_CONVERTED_BYTES = 1 << 20
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
# With this many rows waiting for another try, no new one is begun: the service may be overloaded.
_MAX_PAUSED = 16
# After this many rows in a row have failed for good, the rest would too.
GIVE_UP_AFTER = 100
_POLL_SECONDS = 0.02
_random = random.Random()  # the caller's seeded sequence is left alone


class Row(NamedTuple):
    """One sample, and what its verdict is stored under."""

    digest: str
    sample: Sample


def rows_of(columns: Columns) -> Iterator[Row]:
    count = len(columns[INDEX])
    step = max(1, count * _CONVERTED_BYTES // max(1, sum(one.nbytes for one in columns.values())))
    for start in range(0, count, step):
        values = {name: column.slice(start, step).to_pylist() for name, column in columns.items()}
        values[INDEX] = ids_at(columns[INDEX], np.arange(start, min(start + step, count)))
        for cells in zip(*values.values(), strict=True):
            sample = dict(zip(values, cells, strict=True))
            encoded = msgspec.msgpack.encode(_canonical(sample))
            yield Row(hashlib.sha256(encoded).hexdigest()[:32], sample)


def _canonical(value: Any) -> Any:
    """Leaves out what changes when a shard's types are widened to the evaluation's."""
    if isinstance(value, dict):
        cells = {key: _canonical(value[key]) for key in sorted(value)}
        return {key: cell for key, cell in cells.items() if cell is not None} or None
    if isinstance(value, list):
        return [_canonical(one) for one in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if is_whole else value


@dataclass(eq=False)
class _Task:
    row: Row
    tries: int = 0
    due_at: float = 0.0
    slot: object = None


class Calls:
    """Scores some rows.

    A call keeps its slot until its verdict is stored, so a kill repeats at most `concurrency`.
    `check` sees each answer before it is stored, and ends the pass by raising.
    """

    def __init__(
        self, scorer: ScorerMetric, store: VerdictStore, check: Callable[[Answer], None]
    ) -> None:
        self.failures: dict[str, str] = {}  # by the row's digest
        self.has_given_up = False
        self._scorer, self._store, self._check = scorer, store, check
        # Not `SimpleQueue`, whose `get` can wait for ever if a signal handler outlasts its timeout.
        self._outcomes = queue.Queue[tuple[_Task, Answer | BaseException]]()
        self._paused: list[_Task] = []
        self._running = self._failed_in_a_row = self.ended = 0

    def make(self, rows: Iterator[Row], should_go_on: Callable[[], bool]) -> None:
        """Gives each row a verdict or a failure, unless it gives up or is told to stop."""
        with waiting_for_scorer():
            try:
                self._start_all(rows, should_go_on)
            except OSError:
                raise
            except Exception:  # such as a shard that is late: the calls under way still count
                self._finish(should_go_on)
                raise
            else:
                self._finish(should_go_on)
            finally:
                with suppress(Exception):
                    self._collect(0)
                self._scorer.slots.leave(self)
        self._store.tidy()

    def _start_all(self, rows: Iterator[Row], should_go_on: Callable[[], bool]) -> None:
        task, has_more = None, True
        while (task or has_more or self._paused or self._running) and should_go_on():
            if self.has_given_up:
                return
            task = task or self._take_due()
            if not task and has_more and len(self._paused) < _MAX_PAUSED:
                has_more = (row := next(rows, None)) is not None
                task = _Task(row) if row else None
            has_room = self._running < self._scorer.concurrency
            if task and has_room and (slot := self._scorer.slots.take(self)):
                self._start(task, slot)
                task = None
                if self._scorer.on_calling_thread:
                    self._collect(0)
            else:
                self._collect(_POLL_SECONDS)

    def _finish(self, on_wait: Callable[[], object]) -> None:
        self._scorer.slots.stop_waiting(self)
        while self._running:
            on_wait()
            self._collect(_POLL_SECONDS)

    def _take_due(self) -> _Task | None:
        task = min(self._paused, key=lambda one: one.due_at, default=None)
        if task is None or task.due_at > time.monotonic():
            return None
        self._paused.remove(task)
        return task

    def _start(self, task: _Task, slot: object) -> None:
        def call() -> None:
            try:
                # A copy, since the function may change it and there may be another try.
                self._outcomes.put((task, self._scorer.call(copy.deepcopy(task.row.sample))))
            except BaseException as error:
                self._outcomes.put((task, error))

        task.tries, task.slot = task.tries + 1, slot
        if self._scorer.on_calling_thread:
            call()
        else:
            threading.Thread(target=call, name="gatherless-scorer", daemon=True).start()
        self._running += 1

    def _collect(self, seconds: float) -> None:
        """Stores all the verdicts that have come, in one file."""
        outcomes: list[tuple[_Task, Answer | BaseException]] = []
        with suppress(queue.Empty):
            while True:
                outcomes.append(self._outcomes.get(timeout=0 if outcomes else seconds))
        self._running -= len(outcomes)
        verdicts, errors = [], list[BaseException]()
        for task, answer in outcomes:
            if isinstance(answer, CallFailed):
                self._note_failure(task, answer)
            elif isinstance(answer, BaseException):
                errors.append(answer)
            else:
                try:
                    self._check(answer)
                    digest, sample = task.row
                    verdicts.append(Verdict(sample[INDEX], sample.get(DRAW), digest, answer))
                except Exception as error:
                    errors.append(error)
        if verdicts:
            self._store.add(verdicts)
            self._failed_in_a_row, self.ended = 0, self.ended + len(verdicts)
        for task, _ in outcomes:
            self._scorer.slots.give_back(task.slot)
        if errors:
            raise errors[0]

    def _note_failure(self, task: _Task, failure: CallFailed) -> None:
        if task.tries <= self._scorer.retries and not isinstance(failure, BadAnswer):
            pause = math.ldexp(FIRST_PAUSE_SECONDS, min(task.tries - 1, 30))
            jitter = _random.uniform(0.5, 1)
            task.due_at = time.monotonic() + jitter * min(pause, _LONGEST_PAUSE_SECONDS)
            self._paused.append(task)
            return
        self.failures[task.row.digest] = str(failure)
        self._failed_in_a_row, self.ended = self._failed_in_a_row + 1, self.ended + 1
        self.has_given_up |= self._failed_in_a_row >= GIVE_UP_AFTER
