"""Decides what a worker does next, when workers share the ids by claiming them as they go."""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from writer.errors import WriteError
from writer.format.resumable import workers
from writer.format.resumable.records import Id
from writer.resume.ahead import fetched_ahead
from writer.resume.claims import Claims, Unit
from writer.resume.worker import Worker, storing

# Batches of positions. A loader takes them ahead of the loop, so getting one never waits for
# another worker. Any waiting is done between rounds, when nothing is in hand.
Round = Iterator[list[int]]

_MAX_TIMES_DONE = 3


def shared_rounds(
    worker: Worker, ids: Sequence[Id], order: str, batch_size: int, *, wait: bool
) -> Iterator[Round]:
    """Yields the unclaimed chunks, and then those of workers that have gone, until none is left.

    Without `wait`, it also ends once live workers hold the rest.
    """
    if worker.ledger.is_sealed:
        return
    assert worker.terms.chunk is not None
    claims, heartbeat = Claims(worker, ids, order, worker.terms.chunk), worker.heartbeat
    times_taken, pause, has_worked = Counter[Id](), 0.0, False

    def count(positions: list[int]) -> list[int]:
        nonlocal has_worked
        has_worked |= bool(positions)
        times_taken.update(ids[at] for at in positions)
        if positions and times_taken[ids[positions[0]]] > _MAX_TIMES_DONE:
            raise WriteError(
                f"Id {ids[positions[0]]!r} was committed {_MAX_TIMES_DONE} times, and was damaged "
                f"each time. Check the storage at {worker.attempt.path}, then run the job again."
            )
        return positions

    def take_over(units: Iterable[Unit]) -> Iterator[list[int]]:
        for unit in units:
            worker.flusher.hurry()  # this chunk may be what killed its last holder
            yield count(claims.take(unit))

    unclaimed = fetched_ahead(claims.claim_unclaimed())
    still_ours = (count(positions) for epoch, positions in unclaimed if epoch == heartbeat.epoch)
    yield from _as_round(worker, still_ours, batch_size)
    while worker.is_open:
        worker.flusher.flush()
        heartbeat.stall_at = heartbeat.stall_at if worker.unlogged else math.inf
        if worker.seal_if_complete():
            return
        in_hand = {one for one in list(worker.unlogged) if one in times_taken}
        if has_worked:  # a holder may have died meanwhile
            claims.watch.doubt()
            pause, has_worked = 0.0, False
        with storing(worker.attempt):
            survey = claims.survey(in_hand)
            if survey.free:
                worker.ledger.refresh()  # a holder may have committed just before it left
        if chunks := [unit for unit in survey.free if not unit.is_single]:
            yield from _as_round(worker, take_over(chunks), batch_size)
        elif survey.free:
            # Alone, and with all else durable, so that a death names this id and loses nothing.
            _warn_of_deaths(survey.free[0], ids)
            yield from _as_round(worker, take_over(survey.free[:1]), 1)
        elif not (survey.some_unknown or (wait and survey.some_held and not in_hand)):
            return
        if not has_worked:  # what seemed free may wait on a file that is late
            longest = workers.HEARTBEAT_SECONDS / (2 if survey.some_unknown else 1)
            time.sleep(pause := min(max(0.02, 1.5 * pause), longest))


def _as_round(worker: Worker, chunks: Iterator[list[int]], batch_size: int) -> Iterator[Round]:
    """Cuts chunks into batches. With none it yields no round, so that no loader starts."""

    def batches() -> Round:
        positions = chain.from_iterable(chunks)
        with storing(worker.attempt):
            while batch := list(islice(positions, batch_size)):
                yield batch

    rest = batches()
    if first := next(rest, None):
        yield chain([first], rest)


def _warn_of_deaths(unit: Unit, ids: Sequence[Id]) -> None:
    if unit.deaths:
        warnings.warn(
            f"Trying id {ids[unit.positions[0]]!r} again. Of the workers that took it alone, "
            f"{unit.deaths} died, raised or stalled. If this one does too, fix or replace that "
            "sample, or catch its error and log a value for it.",
            stacklevel=4,
        )
