"""Accuracy, and a dict for each sample, from all ranks in one table.

torchrun --standalone --nproc-per-node 3 examples/per_sample_records.py evals/records
aggregator export evals/records -o records.jsonl
"""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from writer import Writer, indexed


def main(root: str) -> None:
    dist.init_process_group("gloo")
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    # The model is the distance to each digit's mean image.
    centres = torch.stack([images[:1000][labels[:1000] == digit].mean(0) for digit in range(10)])
    dataset = TensorDataset(images[1000:], labels[1000:])
    loader = DataLoader(dataset, 64, sampler=DistributedSampler(dataset, shuffle=False))

    with Writer(root, size=len(dataset), metrics=["accuracy"]) as writer:
        for index, (x, y) in indexed(loader):
            distances = (x[:, None] - centres).norm(dim=2)
            records = [
                {"file": f"digit-{sample}.png", "nearest": row.argsort()[:3], "ink": image.sum()}
                for sample, row, image in zip(index.tolist(), distances, x, strict=True)
            ]
            writer.log(index, pred=distances.argmin(dim=1), target=y, record=records)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
