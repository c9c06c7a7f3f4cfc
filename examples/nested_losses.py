"""A nested dict of losses, averaged over ranks that run different numbers of batches.

torchrun --standalone --nproc-per-node 3 examples/nested_losses.py evals/losses
aggregator run evals/losses
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

from writer import Mean, Writer

SAMPLES = 100


def make_errors() -> torch.Tensor:
    return torch.randn(SAMPLES, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def losses_of(errors: torch.Tensor) -> dict[str, Any]:
    """As a detector returns them: each is already a mean over the batch."""
    box = {"l1": errors.abs().mean(), "l2": errors.square().mean()}
    return {"box": box, "total": box["l1"] + box["l2"]}


def main(root: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks, errors = dist.get_rank(), dist.get_world_size(), make_errors()
    # Very uneven shares, so that a mean of the ranks' means would be wrong.
    share = torch.arange(SAMPLES * rank**2 // ranks**2, SAMPLES * (rank + 1) ** 2 // ranks**2)
    with Writer(root, size=SAMPLES) as writer:
        for index in torch.split(share, 8):
            writer.log(index, loss=Mean(losses_of(errors[index])))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
