"""FOLDER: three ranks that fall out of step, and that only seem to. Model A gives 1, and B 2."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import torch
import torch.distributed as dist

from tests.writer.identity.scripts.common import (
    FOLDER,
    evaluate,
    log_share,
    model_of,
    open_writer,
    report,
)

RANK = int(os.environ["RANK"])


def try_model_a(name, fails, **options):
    with suppress(MemoryError), open_writer(name, **options) as writer:
        log_share(writer, 1)
        if fails:
            raise MemoryError


def with_model(name, value):
    return evaluate(name, value, model=model_of(value))


def out_of_step():
    said = {"no step": [evaluate("no step", value) for value in range(1, 10)]}
    if RANK != 1:
        evaluate("skip", 1)
    said["skip"] = evaluate("skip", 2)
    if RANK != 1:
        with_model("skip with a model", 1)
    with_model("skip with a model", 2)
    try_model_a("lone retry", RANK == 1, model=model_of(1))
    for value in [1, 2, 3][RANK != 1 :]:
        with_model("lone retry", value)
    evaluate("model on one rank", 2, model=model_of(2) if RANK == 0 else None)
    report(f"rank-{RANK}", said)


def in_step():
    try_model_a("agreed", RANK == 1, model=model_of(1))
    dist.all_reduce(torch.ones(1))
    for name in ("agreed", "raw and ema"):
        with_model(name, 1)
        with_model(name, 2)
    for value in (1, 2):
        evaluate("given ids", value, attempt=f"model{value}")
    evaluate("meta", 2, meta={"host": f"node{RANK}", "when": time.time(), "lr": 0.1})
    with open_writer("some ranks", ranks=[0, 2]) as writer:
        writer.log(range(RANK // 2, 6, 2), value=[2.0] * 3)
    writer = open_writer("late open") if RANK else None  # as if rank 0 had no batch
    dist.barrier()
    with writer or open_writer("late open") as writer:
        log_share(writer, 2)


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
    evaluate("after the group", 2)
    out_of_step()
    in_step()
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
