"""FOLDER: the evaluations of one training job on three ranks, each under its own name."""

import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.writer.identity.scripts.common import (
    FOLDER,
    evaluate,
    log_share,
    model_of,
    open_writer,
    report,
    wait_for,
)
from tests.writer.identity.scripts.guard import collectives
from writer import Mean, Writer, indexed


def rank_0_finishes_first(rank):
    if rank > 0:
        wait_for("rank-0-closed")
    evaluate("first")
    if rank == 0:
        report("rank-0-closed", [file.name for file in FOLDER.glob("evals/first/0/*/*.json")])


def uneven_ranks(rank):
    with open_writer("uneven") as writer:
        for ids in ([[0, 1], [2], [3, 4]], [[5]], [])[rank]:
            writer.log(ids, value=[float(one**2) for one in ids])


def padded_loader():
    dataset = torch.arange(7.0)
    loader = indexed(DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset)))
    with Writer(FOLDER / "evals", size=7, name="padded", metrics="mean:value") as writer:
        for index, values in loader:
            writer.log(index, value=values, loss=Mean(values.mean()))
    writer.poll()


def some_ranks_then_all(name, rank, how_many):
    if rank < how_many:
        evaluate(name, value=1, rank=rank, world_size=how_many)
        report(f"{name}-{rank}")
    wait_for(f"{name}-0")
    return evaluate(name, value=2)


def one_rank_raises(rank):
    try:
        with open_writer("raised") as writer:
            log_share(writer)
            if rank == 1:
                raise MemoryError("the batch is too large")
    except MemoryError:
        pass


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with collectives() as by_the_writer:
        rank_0_finishes_first(rank)
        uneven_ranks(rank)
        padded_loader()
        one_rank_raises(rank)
        attempts = {
            "alone": some_ranks_then_all("alone", rank, 1),
            "pair": some_ranks_then_all("pair", rank, 2),
            "twice": [evaluate("twice", value, model=model_of(value)) for value in (1, 2)],
        }
    planted = {}
    for name, call in {
        "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
        "thread": lambda: on_a_thread(dist.barrier),
        "method": lambda: dist.group.WORLD.allreduce([torch.ones(1)]).wait(),
    }.items():
        with collectives() as planted[name]:
            call()
    report(f"rank-{rank}", {"collectives": by_the_writer, "planted": planted, **attempts})
    dist.barrier()  # torch 2.4 can hang if the group goes straight after a collective on a tensor
    dist.destroy_process_group()


main()
