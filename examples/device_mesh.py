"""A classifier whose classes are sharded over a 2 x 2 mesh, logged with no `full_tensor()`.

torchrun --standalone --nproc-per-node 4 examples/device_mesh.py evals/mesh
aggregator run evals/mesh
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from writer import Writer, indexed


def make_model_and_data() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    model, x = nn.Linear(16, 10).double(), torch.randn(101, 16).double()
    return model, TensorDataset(x, (model(x) + torch.randn(101, 10) / 3).argmax(dim=1))


def main(root: str) -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, dataset = make_model_and_data()
    by_class = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    model = parallelize_module(model, mesh["tensor"], by_class)
    loader = DataLoader(
        dataset, 8, sampler=DistributedSampler(dataset, 2, mesh.get_local_rank("data"))
    )

    with torch.no_grad(), Writer(root, size=len(dataset)) as writer:
        for index, (x, y) in indexed(loader):
            writer.log(index, logits=model(x), target=y)  # each rank holds 5 of the 10 classes
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
