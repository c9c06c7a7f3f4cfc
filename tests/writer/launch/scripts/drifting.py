"""FOLDER: three ranks that fall out of step, and that only seem to. Model A gives 1, and B 2."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import torch
import torch.distributed as dist

from tests.support.processes import eventually
from tests.writer.launch.scripts.common import FOLDER, evaluate, log_share, open_writer

RANK = int(os.environ["RANK"])


def try_model_a(name, fails, **options):
    with suppress(MemoryError), open_writer(name, **options) as writer:
        log_share(writer, 1)
        if fails:
            raise MemoryError


def rank_1_retries_alone():
    try_model_a("lone retry", RANK == 1)
    if RANK == 1:
        evaluate("lone retry", 1)
    evaluate("lone retry", 2)
    evaluate("lone retry", 3)


def rank_1_skips(name, group=None):
    if RANK != 1:
        evaluate(name, 1)
    dist.barrier(group)
    evaluate(name, 2)


def all_agree_to_retry(name, group=None):
    try_model_a(name, RANK == 1)
    dist.all_reduce(torch.ones(1), group=group)
    evaluate(name, 1)
    evaluate(name, 2)


def all_agree_through_the_store():
    store = dist.distributed_c10d._get_default_store()
    try_model_a("store", RANK == 1)
    store.set(f"outcome of {RANK}", "bad" if RANK == 1 else "good")
    if b"bad" in [store.get(f"outcome of {rank}") for rank in range(3)]:
        evaluate("store", 1)


def move_on():
    try_model_a("all fail", True)
    evaluate("all fail", 2)
    try_model_a("meta moves on", RANK == 1, meta={"model": "A", "pid": os.getpid()})
    for _ in range(2):
        evaluate("meta moves on", 2, meta={"model": "B", "pid": os.getpid()})


def ordinary_jobs():
    pair = dist.new_group([0, 1])
    for _ in range(3):
        if RANK > 0:
            dist.recv(torch.ones(1), RANK - 1)
        if RANK < 2:
            dist.send(torch.ones(1), RANK + 1)
            dist.all_reduce(torch.ones(1), group=pair)
        evaluate("pipeline", 2)
    evaluate("by rank", 2, meta={"host": f"node{RANK}", "when": time.time(), "localRank": RANK})
    share = {"n_batches": 3 + RANK, "batch_size": 8 >> RANK, "log": f"logs/rank{RANK}.txt"}
    evaluate("by share", 2, meta={**share, "model": "lora_rank1"})
    with open_writer("some ranks", ranks=[0, 2]) as writer:
        writer.log(range(RANK // 2, 6, 2), value=[2.0] * 3)
    writer = open_writer("late open") if RANK else None  # as if rank 0 had no batch
    dist.barrier()
    with writer or open_writer("late open") as writer:
        log_share(writer, 2)


def beside_a_thread_that_runs_collectives():
    group = dist.new_group([0, 1, 2])
    dist.barrier(group)
    thread = threading.Thread(target=dist.barrier, args=[group])
    if RANK == 1:
        thread.start()
        eventually(lambda: group._get_sequence_number_for_group() == 2)
    evaluate("thread", 2)
    if RANK != 1:
        thread.start()
    thread.join()


def in_a_new_group():
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=3)
    evaluate("replaced", 2)
    dist.barrier()
    dist.destroy_process_group()


def main():
    if RANK == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":  # not in torch 2.4
        with open_writer("before the group", ranks=[0]) as writer:
            writer.log(range(6), value=[1.0] * 6)
    dist.init_process_group("gloo")
    everyone = dist.new_group([0, 1, 2])
    evaluate("after the group", 2)
    dist.barrier()  # a rank that is still starting adds keys to the store, as an agreement would
    rank_1_retries_alone()
    rank_1_skips("skip")
    all_agree_to_retry("agreed")
    all_agree_to_retry("agreed in another group", everyone)
    dist.barrier()
    all_agree_through_the_store()
    move_on()
    ordinary_jobs()
    beside_a_thread_that_runs_collectives()
    rank_1_skips("skip after sends")
    rank_1_skips("skip in another group", everyone)
    if RANK != 2:
        evaluate("replaced", 1)
    dist.barrier()
    dist.destroy_process_group()
    if RANK == 2:
        subprocess.run([sys.executable, "-m", __spec__.name, FOLDER, "replacement"], check=True)
    else:
        in_a_new_group()


if sys.argv[2:]:
    in_a_new_group()
else:
    main()
