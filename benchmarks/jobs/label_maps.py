"""Logs synthetic label maps, and prints what that cost and the answers that they should give."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from writer import Writer

CLASSES = 19
_DISTINCT = 4
_PIXELS_A_REGION = 48  # along each side


def scene(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A prediction and its target: regions with curved borders, about which the two disagree."""
    coarse = [2 + side // _PIXELS_A_REGION for side in shape]
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    truth = torch.randn(CLASSES, 1, 1, *coarse)
    maps = []
    for scores in (truth + 0.3 * torch.randn_like(truth), truth):
        best, labels = torch.full(shape, -torch.inf), torch.zeros(*shape, dtype=torch.int64)
        for label, one in enumerate(scores):  # an argmax that holds one class at a time
            fine = torch.nn.functional.interpolate(one, shape, mode=mode)[0, 0]
            labels.masked_fill_(fine > best, label)
            best = torch.maximum(best, fine)
        maps.append(labels[None])
    return maps[0], maps[1]


def answers(scenes: Sequence[tuple[Tensor, Tensor]], count: int) -> dict[str, float]:
    tables = [torch.bincount((CLASSES * t + p).ravel(), minlength=CLASSES**2) for p, t in scenes]
    table = torch.stack([tables[n % len(scenes)] for n in range(count)]).sum(0).double()
    table = table.reshape(CLASSES, CLASSES)
    both, summed = table.diag(), table.sum(0) + table.sum(1)
    return {
        "miou": (both / (summed - both)).nanmean().item(),
        "dice": (2 * both / summed).nanmean().item(),
        "pixel_accuracy": (both.sum() / table.sum()).item(),
    }


def main(root: str, dtype: str, model_seconds: float, count: int, shape: Sequence[int]) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    scenes = [scene(shape) for _ in range(min(count, _DISTINCT))]
    typed = [[one.to(getattr(torch, dtype)) for one in pair] for pair in scenes]
    logging, copying = [], []
    with Writer(root, size=count, task="segmentation") as writer:
        for number in range(count):
            index, (pred, target) = torch.tensor([number]), typed[number % len(typed)]
            if model_seconds and number % 10 == 0:
                began = time.perf_counter()
                copies = pred.clone(), target.clone()
                copying.append(time.perf_counter() - began)
                del copies
            time.sleep(model_seconds)
            began = time.perf_counter()
            writer.log(index, pred=pred, target=target)
            logging.append(time.perf_counter() - began)
    found = {
        "log_ms": 1e3 * statistics.mean(logging),
        "clone_ms": 1e3 * statistics.mean(copying or [0]),
        "raw_bytes": 2 * count * pred.nbytes,
        "answers": answers(scenes, count),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), [*map(int, sys.argv[5:])])
