"""FOLDER: evaluates sharded models in lockstep. On 4 ranks it is killed, and on 2 it finishes."""

import os
import signal
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.writer.resume.squares_job import note, wait_until_durable
from writer import InputError, Writer

SIZE, BATCH_SIZE = 49, 4


def make_model_and_data():
    """Small whole numbers, so that no way of splitting a sum changes it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(torch.randint(-2, 3, parameter.shape))
    return model, TensorDataset(torch.randint(-3, 4, (SIZE, 6)).float(), torch.randint(4, (SIZE,)))


def evaluate(root, model, *, batches=None, die_at=None, **place):
    """Returns the ids that were done, the check's batches, and the new batches."""
    loader, seen, checked = DataLoader(make_model_and_data()[1], BATCH_SIZE), [], []
    with Writer(root, size=SIZE, resume="key", commit_seconds=0.05, **place) as writer:
        done = {*writer.done}
        dist.barrier()  # or it could hold what a quicker rank has added since
        for index, (x, y) in islice(writer.remaining(loader, lockstep=True), batches):
            logits = model(x)
            if len(seen) == die_at:
                wait_until_durable(root, writer, [one for ids in seen for one in ids])
                dist.barrier()
                if dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(600)  # until torchrun ends the rest
            writer.log(index, logits=logits, target=y)
            (checked if done.issuperset(index.tolist()) else seen).append(index.tolist())
    return {"done": sorted(done), "checked": checked, "new": seen}


def tensor_parallel(folder, is_first_launch):
    from torch.distributed.tensor import Replicate, Shard, parallel

    replicas = dist.get_world_size() // 2
    mesh = dist.device_mesh.init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("dp", "tp"))
    place = {"rank": mesh["dp"].get_local_rank(), "world_size": replicas}
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel(use_local_output=False)}
    model = parallel.parallelize_module(make_model_and_data()[0], mesh["tp"], plan)
    assert model(torch.zeros(1, 6)).placements == (Replicate(),)
    batches = 1 if is_first_launch else None
    seen = {"resumed": evaluate(folder / "tp-resumed", model, batches=batches, **place)}
    if is_first_launch:
        seen["whole"] = evaluate(folder / "tp-whole", model, **place)
        try:
            evaluate(
                folder / "sliced", lambda x: model(x).redistribute(placements=[Shard(1)]), **place
            )
        except InputError as error:
            seen["sliced"] = str(error)
    return seen


def fully_sharded(folder, is_first_launch):
    from torch.distributed.fsdp import fully_shard

    model, _ = make_model_and_data()
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)  # so each forward pass gathers each layer's weights
    if is_first_launch:
        return evaluate(folder / "fsdp", model, die_at=2)
    try:
        return evaluate(folder / "fsdp", lambda x: model(x.flip(1)))
    except InputError as error:
        return {"refusal": str(error), **evaluate(folder / "fsdp", model)}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, world_size = Path(sys.argv[1]), dist.get_world_size()
    with torch.no_grad():
        for name, scenario in (("tp", tensor_parallel), ("fsdp", fully_sharded)):
            seen = scenario(folder, is_first_launch=world_size == 4)
            note(folder, f"{name}-{dist.get_rank()}-of-{world_size}", seen)
    dist.barrier()
    dist.destroy_process_group()
