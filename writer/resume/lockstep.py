"""Splits what is left evenly over a launch's ranks, for a forward pass with collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from writer.errors import InputError
from writer.format import paths
from writer.format.records import read_record
from writer.format.resumable.records import Id, LockstepPlan, create_or_read
from writer.resume.sharing import Round
from writer.resume.worker import Worker, storing, verify_if_small


def lockstep_rounds(
    worker: Worker,
    ids: Sequence[Id],
    order: str,
    batch_size: int,
    launch: str,
    rank: int,
    world_size: int,
) -> Iterator[Round]:
    """Yields this rank's batches. Every rank gets as many, of which the last may be a filler.

    The plan is followed even if others finish the evaluation meanwhile, or a peer would hang.
    """
    with storing(worker.attempt):
        plan = _agree_on_plan(worker, ids, order, batch_size, f"{launch}.json")
    if (plan.order, plan.batch_size) != (order, batch_size):
        raise InputError(
            "With lockstep=True, every rank must give remaining() the same ids in the same order, "
            f"and the same batch size. This rank has batches of {batch_size}, and the first to "
            f"arrive had {plan.batch_size}."
        )
    left = [at for start, stop in plan.runs for at in range(start, stop)]
    worker.heartbeat.join_team(f"{launch}-{rank}")
    ours = left[rank::world_size]
    starts = range(0, len(left[::world_size]), batch_size)
    batches = [ours[start : start + batch_size] for start in starts]
    if batches and not batches[-1]:
        batches[-1], worker.fillers = left[:1], {ids[left[0]]}  # rank 0's, which never runs out
    if batches:
        yield iter(batches)


def _agree_on_plan(
    worker: Worker, ids: Sequence[Id], order: str, batch_size: int, file: str
) -> LockstepPlan:
    plans, ledger = worker.attempt / paths.PLANS, worker.ledger
    with suppress(FileNotFoundError):
        return read_record(plans, file, LockstepPlan)
    worker.flusher.flush()
    if not worker.seal_if_complete():
        verify_if_small(ledger)
    is_left = [not ledger.is_sealed and one not in ledger.done for one in ids]
    edges = np.flatnonzero(np.diff(np.array([False, *is_left, False]))).tolist()
    runs = list(zip(edges[::2], edges[1::2], strict=True))
    plan = LockstepPlan(order=order, batch_size=batch_size, runs=runs)
    return create_or_read(plans, file, plan)
