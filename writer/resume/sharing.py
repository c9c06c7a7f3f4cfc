"""Decides what a worker does next, when workers share the batches by claiming them as they go.

Work is never taken from a worker that is live and making progress. If the faster of two copies won,
short generations would win, and the score would be biased. A call that holds the GIL stops the
heartbeat's thread, so its batch may be done twice all the same.
"""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Set
from functools import partial
from itertools import chain, count
from typing import Any

from writer.background import BackgroundCall
from writer.errors import WriteError
from writer.format.resumable import workers
from writer.format.resumable.ids import Id
from writer.format.resumable.order import Order
from writer.loader.dealing import cut
from writer.resume.claims import Chunk, Claims, Survey
from writer.resume.worker import Worker, storing

# Batches of positions. A loader takes them ahead of the loop, so getting one never waits for
# another worker. Any waiting is done between rounds, when nothing is in hand.
Round = Iterator[list[int]]

_MAX_TIMES_TAKEN_OVER = 3
# A worker that waits reads about this many records in the time of one heartbeat.
_READS_A_BEAT = 3
# If live workers hold this many chunks drawn at random, the rest is left to them. Each looks in its
# turn, so the last finds all that is free, and nobody reads the claims of a whole cluster in vain.
_CHUNKS_DRAWN = 16
# A claim that is made early keeps its ids from idle workers, so few are, and none if the wait
# would be this small a share of the work.
_MAX_AHEAD, _NEGLIGIBLE_SHARE = 4, 0.002
# A loader asks for its first batches all at once, which says nothing of the loop's pace.
_MEASURE_FIRST_SECONDS = 0.02


def shared_rounds(worker: Worker, order: Order, batch_size: int, *, wait: bool) -> Iterator[Round]:
    """Yields the unclaimed chunks, and then those of workers that have gone, until none is left.

    Without `wait`, it also ends once live workers hold the rest.
    """
    if worker.ledger.is_sealed:
        return
    claims, heartbeat = Claims(worker, order), worker.heartbeat
    times_taken, pause, has_worked = Counter[int](), 0.0, False

    def as_round(batches: Iterable[list[int]], size: int = batch_size) -> Iterator[Round]:
        """With no batches it yields no round, so that no loader starts."""
        nonlocal has_worked
        rest = _cut(worker, batches, None if order.is_callers else size)
        if first := next(rest, None):
            has_worked = True
            yield chain([first], rest)

    def take_over(chunks: Iterable[Chunk], in_hand: Set[Id]) -> Round:
        for chunk in chunks:
            worker.flusher.hurry()  # this chunk may be what killed its last holder
            for batch in filter(None, claims.take(chunk, in_hand)):
                owed_before.difference_update(order.ids[at] for at in batch)
                times_taken[batch[0]] += 1
                if times_taken[batch[0]] > _MAX_TIMES_TAKEN_OVER:
                    raise WriteError(
                        f"Id {order.ids[batch[0]]!r} was committed {_MAX_TIMES_TAKEN_OVER} times, "
                        f"and was damaged each time. Check the storage at {worker.attempt.path}, "
                        "then run the job again."
                    )
                yield batch

    survey, owed_before = Survey(has_unclaimed=True), set(worker.unlogged)
    while worker.is_open:
        if survey.has_unclaimed:
            found = _claimed_ahead(claims)
            yield from as_round(
                b for epoch, some in found if epoch == heartbeat.epoch for b in some
            )
            if not worker.is_open:
                return
        in_hand = worker.ids_in_hand() - owed_before  # first, since another thread may be logging
        worker.flusher.flush()
        if survey.has_unclaimed and claims.standing_back_seconds:
            with storing(worker.attempt):
                worker.wait_for_seal(claims.standing_back_seconds)
        heartbeat.stall_at = heartbeat.stall_at if worker.unlogged else math.inf
        if worker.seal_if_complete():
            return
        if has_worked:  # a holder may have died meanwhile
            claims.watch.doubt()
            pause, has_worked = 0.0, False
        with storing(worker.attempt):
            # Our own ids in hand could fill a draw, and say nothing of the others.
            survey = claims.survey(in_hand, None if in_hand else _CHUNKS_DRAWN)
            if survey.free:  # a holder may have committed just before it left
                worker.ledger.refresh()
                survey = claims.survey(in_hand)
        if chunks := [chunk for chunk in survey.free if chunk.position is None]:
            yield from as_round(take_over(chunks, in_hand))
        elif survey.free:
            # Alone, and with all else durable, so that a death names this id and loses nothing.
            _warn_of_deaths(survey.free[0], order)
            yield from as_round(take_over(survey.free[:1], in_hand), 1)
        elif not survey.has_unclaimed:
            with storing(worker.attempt):
                if not _wait_for_news(worker, claims, survey, stays=wait and not in_hand):
                    return
            continue
        if not has_worked:  # what seemed free may wait on a file that is late
            time.sleep(pause := min(max(0.02, 1.5 * pause), workers.HEARTBEAT_SECONDS))


def _claimed_ahead(claims: Claims) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields new claims, and makes the next in the background if that would hold up the loop."""
    found, ahead = claims.claim_unclaimed(), deque[BackgroundCall[Any]]()

    def claim(after: BackgroundCall[Any] | None = None) -> tuple[Any, float]:
        if after:
            after.result()
        began = time.perf_counter()
        return next(found, None), time.perf_counter() - began

    slowest = working = 0.0
    for done in count():
        claimed, seconds = ahead.popleft().result() if ahead else claim()
        if claimed is None:
            return
        slowest = max(seconds, 0.9 * slowest) if done else 0.0  # the first one also lists
        share = slowest * done / working if working > _MEASURE_FIRST_SECONDS else 0
        if share > _NEGLIGIBLE_SHARE and not claims.is_near_the_end:
            for _ in range(len(ahead), min(_MAX_AHEAD, math.ceil(3 * share))):
                ahead.append(BackgroundCall(partial(claim, ahead[-1] if ahead else None), "claims"))
        began = time.perf_counter()
        yield claimed
        working += time.perf_counter() - began


def _wait_for_news(worker: Worker, claims: Claims, survey: Survey, *, stays: bool) -> bool:
    """Waits while others hold all that is left. Tells whether there may be more for us to do.

    A worker that `stays` looks the more rarely the more workers there are, since a look reads a
    record of each. Any other leaves once it has seen that they are live.
    """
    beat, began = workers.HEARTBEAT_SECONDS, time.monotonic()
    undecided = {name: one for name, one in survey.holders.items() if one.state == "unknown"}
    while undecided:
        slowness = max(one.heartbeat.slowness if one.heartbeat else 1 for one in undecided.values())
        if worker.wait_for_seal(1.1 * beat * slowness):
            return False
        undecided = claims.watch.look(undecided)
        if any(one.state == "gone" for one in undecided.values()):
            return True
        undecided = {name: one for name, one in undecided.items() if one.state == "unknown"}
    if not stays:
        return False
    reads = len(worker.ledger.unfinished_workers) + 3 * len(survey.holders)
    return not worker.wait_for_seal(beat * (1 + reads / _READS_A_BEAT) - (time.monotonic() - began))


def _cut(worker: Worker, batches: Iterable[list[int]], size: int | None) -> Round:
    """Cuts batches again, to `size`. With None, they stay as they are."""
    with storing(worker.attempt):
        yield from cut(chain.from_iterable(batches), size) if size else filter(None, batches)


def _warn_of_deaths(chunk: Chunk, order: Order) -> None:
    if chunk.deaths and chunk.position is not None:
        warnings.warn(
            f"Trying id {order.ids[chunk.position]!r} again. Of the workers that took it alone, "
            f"{chunk.deaths} died, raised or stalled. If this one does too, fix or replace that "
            "sample, or catch its error and log a value for it.",
            stacklevel=4,
        )
