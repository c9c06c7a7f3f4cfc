"""FOLDER PORT early|late: under mp.spawn, rank 1 opens its Writer once rank 0 has exited."""

import sys

import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

from tests.writer.identity.scripts.common import evaluate, report, wait_for
from writer import indexed


def work(rank, port, when):
    report(f"no-group-{rank}", evaluate("no-group"))
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    if when == "early":
        indexed(DataLoader(range(6)))
    report(f"ready-{rank}")
    wait_for("ready-1" if rank == 0 else "rank-0-exited")
    report(f"rank-{rank}", evaluate())


if __name__ == "__main__":
    job = mp.spawn(work, args=tuple(sys.argv[2:]), nprocs=2, join=False)
    job.processes[0].join()
    report("rank-0-exited")
    while not job.join():
        pass
