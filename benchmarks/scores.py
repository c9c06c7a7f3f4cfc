"""Seeded classification scores, logged as DistributedSampler would share them out."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from writer import Writer

WIDE_CLASSES = 1000
WIDE_METRICS = "accuracy,accuracy@5,f1_macro,log_loss"
TALL_METRICS = "accuracy,log_loss,auroc"
Batch = tuple[Any, dict[str, Any]]


def wide_batches(size: int, rank: int, ranks: int) -> Iterator[Batch]:
    """Each row's scores follow from its index, so a repeat equals its original."""
    noise = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(noise, WIDE_CLASSES)
    for index in _share(size, rank, ranks, 256):
        logits, target = windows[index * 7919 % len(windows)], index % min(WIDE_CLASSES, size)
        logits[np.arange(len(index)), target] += 3
        yield index, {"logits": logits, "target": target}


def tall_batches(size: int, rank: int, ranks: int) -> Iterator[Batch]:
    random = np.random.default_rng(0)
    target = random.integers(2, size=size)
    logits = random.standard_normal(size, np.float32) + target.astype(np.float32) - 0.5
    probs = 1 / (1 + np.exp(-logits))
    for index in _share(size, rank, ranks, 4096):
        yield index, {"probs": probs[index], "target": target[index]}


def write_scores(root: Path, shape: str, size: int, ranks: int = 8) -> None:
    batches = {"wide": wide_batches, "tall": tall_batches}[shape]
    for rank in range(ranks):
        with Writer(root, size=size, rank=rank, world_size=ranks, attempt="a") as writer:
            for index, columns in batches(size, rank, ranks):
                writer.log(index, **columns)


def _share(size: int, rank: int, ranks: int, batch_size: int) -> list[Any]:
    share = np.arange(rank, -(-size // ranks) * ranks, ranks) % size
    return np.split(share, range(batch_size, len(share), batch_size))
