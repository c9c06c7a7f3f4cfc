"""An Accelerate evaluation loop with no `gather_for_metrics`.

torchrun --standalone --nproc-per-node 3 examples/accelerate_loop.py evals/accelerate
aggregator run evals/accelerate
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from writer import Writer, indexed


def make_model_and_data() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    model, x = nn.Linear(8, 4).double(), torch.randn(101, 8).double()
    return model, TensorDataset(x, (model(x) + torch.randn(101, 4) / 2).argmax(dim=1))


def main(root: str) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, dataset = make_model_and_data()
    model, loader = accelerator.prepare(model, DataLoader(dataset, batch_size=16))

    with torch.no_grad(), Writer(root, size=len(dataset), model=model) as writer:
        for index, (x, y) in indexed(loader):
            writer.log(index, logits=model(x), target=y)
    accelerator.wait_for_everyone()  # rank 0 may host the store that a slower rank still needs
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
