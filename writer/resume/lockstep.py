"""Splits what is left evenly over a launch's ranks, for a forward pass with collectives.

The split is fixed when the loop starts. So two launches at once do the same samples, and a sample
that kills its rank is not singled out.
"""

from __future__ import annotations

import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from writer.errors import InputError, SetupError
from writer.format import paths
from writer.format.records import read_record
from writer.format.resumable.ids import runs_of
from writer.format.resumable.order import Order
from writer.format.resumable.records import LockstepPlan, create_or_read
from writer.identity.attempt_id import job_token
from writer.identity.rank import environment_number, process_group, resolve_rank
from writer.loader.dealing import Filler, cut, deal
from writer.resume.recheck import Recheck
from writer.resume.sharing import Round
from writer.resume.worker import Worker, storing

_loops: Counter[tuple[str, str]] = Counter()
os.register_at_fork(after_in_child=_loops.clear)


class Launch(NamedTuple):
    """This process's place among ranks that go in lockstep. `id` is the same for all of them."""

    id: str
    rank: int
    world_size: int


def next_launch(worker: Worker) -> Launch:
    rank, world_size = resolve_rank(*worker.place)
    # Tensor-parallel peers of a single replica have a world size of 1, and share a plan too.
    has_peers = world_size > 1 or process_group() or (environment_number("WORLD_SIZE") or 1) > 1
    try:
        token = job_token() if has_peers else secrets.token_hex(6)
    except SetupError as error:
        raise SetupError(
            "With lockstep=True, the ranks must be able to tell this launch from an earlier "
            "one. Call torch.distributed.init_process_group before remaining()."
        ) from error
    _loops[worker.attempt.path, token] += 1
    return Launch(f"{token}-{world_size}-{_loops[worker.attempt.path, token]}", rank, world_size)


def lockstep_rounds(
    worker: Worker, order: Order, batch_size: int, launch: Launch
) -> Iterator[Round]:
    """Yields this rank's batches. Every rank gets as many, of which the last may be a filler.

    The plan is followed even if others finish the evaluation meanwhile, or a peer would hang.
    """
    recheck = Recheck(worker, order, batch_size, peers=launch.world_size)
    with storing(worker.attempt):
        plan = _agree_on_plan(worker, order, batch_size, recheck, f"{launch.id}.json")
        if (plan.order, plan.batch_size) != (order.name, batch_size):
            raise InputError(
                "With lockstep=True, every rank must give remaining() the same ids in the same "
                f"order, and the same batch size. This rank has batches of {batch_size}, and the "
                f"first to arrive had {plan.batch_size}."
            )
        recheck.follow(plan)
    worker.heartbeat.slow_down_for(launch.world_size)
    worker.heartbeat.join_team(f"{launch.id}-{launch.rank}")
    is_left = np.zeros(len(order.ids), bool)
    for first, last in plan.runs:
        is_left[first : last + 1] = True
    left = [
        [at for at in order.positions(n) if is_left[at]] for n in order.with_any(is_left).tolist()
    ]
    batches = left if order.is_callers else cut(chain.from_iterable(left), batch_size)
    steps = deal(batches, launch.world_size, recut=not order.is_callers)
    ours = [step[launch.rank] for step in steps]
    if ours and isinstance(ours[-1], Filler):
        worker.gate.expect_copies([order.ids[ours[-1][0]]])
    if plan.again or ours:
        yield chain(plan.again, ours)


def _agree_on_plan(
    worker: Worker, order: Order, batch_size: int, recheck: Recheck, file: str
) -> LockstepPlan:
    plans, ledger = worker.attempt / paths.PLANS, worker.ledger
    with suppress(FileNotFoundError):
        return read_record(plans, file, LockstepPlan)
    worker.flusher.flush()
    worker.seal_if_complete()  # it finds damage, if that is all that is left
    left = np.flatnonzero(~ledger.done.mask(order.ids) & (not ledger.is_sealed))
    plan = LockstepPlan(order=order.name, batch_size=batch_size, runs=runs_of(left).tolist())
    return create_or_read(plans, file, recheck.added_to(plan))
