"""Calls a scorer for many rows at once, tries failures again, and stores each verdict."""

from __future__ import annotations

import copy
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from aggregator.user_metrics.isolation import waiting_for_scorer
from aggregator.user_metrics.scorers.calls import Answer, BadAnswer, CallFailed
from aggregator.user_metrics.scorers.definition import ScorerMetric
from aggregator.verdicts.samples import Row
from aggregator.verdicts.store import Verdict, VerdictStore
from writer.format.columns import DRAW, INDEX

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
# With this many rows waiting for another try, no new one is begun: the service may be overloaded.
_MAX_PAUSED = 16
# After this many rows in a row have failed for good, the rest would too.
GIVE_UP_AFTER = 100
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _Task:
    row: Row
    tries: int = 0
    due_at: float = 0.0


class _Outcome(NamedTuple):
    task: _Task
    slot: object
    answer: Answer | BaseException


class Calls:
    """One pass over rows. A call keeps its slot until its verdict is durable, so a kill repeats
    at most `concurrency` of them.

    `check` sees each answer before it is stored, and ends the pass by raising.
    """

    def __init__(
        self, scorer: ScorerMetric, store: VerdictStore, check: Callable[[Answer], None]
    ) -> None:
        self.failures: dict[str, str] = {}  # by the row's digest
        self.has_given_up = False
        self._scorer, self._store, self._check = scorer, store, check
        # Not `SimpleQueue`, whose `get` can wait for ever if a signal handler outlasts its timeout.
        self._outcomes = queue.Queue[_Outcome]()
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
            has_room = self._running < self._scorer.terms.concurrency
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
            answer: Answer | BaseException
            try:
                # A copy, since the function may change it and there may be another try.
                answer = self._scorer.call(copy.deepcopy(task.row.sample))
            except BaseException as error:
                answer = error
            self._outcomes.put(_Outcome(task, slot, answer))

        if self._scorer.on_calling_thread:
            call()
        else:
            threading.Thread(target=call, name="gatherless-scorer", daemon=True).start()
        self._running, task.tries = self._running + 1, task.tries + 1

    def _collect(self, seconds: float) -> None:
        """Stores all the verdicts that have come, in one file."""
        outcomes: list[_Outcome] = []
        with suppress(queue.Empty):
            while True:
                outcomes.append(self._outcomes.get(timeout=0 if outcomes else seconds))
        self._running -= len(outcomes)
        verdicts, errors = [], list[BaseException]()
        for task, _, answer in outcomes:
            if isinstance(answer, CallFailed):
                self._note_failure(task, answer)
            elif isinstance(answer, BaseException):
                errors.append(answer)
            else:
                try:
                    self._check(answer)
                    verdicts.append(_verdict_of(task.row, answer))
                except Exception as error:
                    errors.append(error)
        if verdicts:
            self._store.add(verdicts)
            self._failed_in_a_row, self.ended = 0, self.ended + len(verdicts)
        for outcome in outcomes:
            self._scorer.slots.give_back(outcome.slot)
        if errors:
            raise errors[0]

    def _note_failure(self, task: _Task, failure: CallFailed) -> None:
        if task.tries <= self._scorer.terms.retries and not isinstance(failure, BadAnswer):
            pause = math.ldexp(FIRST_PAUSE_SECONDS, min(task.tries - 1, 30))
            jitter = _random.uniform(0.5, 1)
            task.due_at = time.monotonic() + jitter * min(pause, _LONGEST_PAUSE_SECONDS)
            self._paused.append(task)
            return
        self.failures[task.row.digest] = str(failure)
        self._failed_in_a_row, self.ended = self._failed_in_a_row + 1, self.ended + 1
        self.has_given_up |= self._failed_in_a_row >= GIVE_UP_AFTER


_random = random.Random()  # the caller's seeded sequence is left alone


def _verdict_of(row: Row, answer: Answer) -> Verdict:
    sample: dict[str, Any] = row.sample
    return Verdict(sample[INDEX], sample.get(DRAW), row.digest, answer)
