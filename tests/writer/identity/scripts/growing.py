"""FOLDER: one node's rank 0 commits and its rank 1 stalls, until a second node joins the job."""

import signal

import torch.distributed as dist

from tests.writer.identity.scripts.common import evaluate, report, wait_for

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
if world_size == 2:
    if rank == 0:
        report("first", evaluate(value=1))
    signal.pause()
report(f"second-{rank}", evaluate(value=2))
for other in range(world_size):
    wait_for(f"second-{other}")
