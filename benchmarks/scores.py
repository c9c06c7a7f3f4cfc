"""Seeded classification scores, logged as DistributedSampler would share them out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtri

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
    for index in _share(size, rank, ranks, 4096):
        yield index, tall_rows(index)


def tall_rows(index: Any) -> dict[str, Any]:
    """Normal logits about a fair coin's target. They follow from a hash, so any size streams."""
    bits = index.astype(np.uint64) + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(31)
    target = (bits & np.uint64(1)).astype(np.int64)
    logits = ndtri(((bits >> np.uint64(12)) + 0.5) / 2**52) + target - 0.5
    return {"probs": (1 / (1 + np.exp(-logits))).astype(np.float32), "target": target}


def write_scores(root: Path, shape: str, size: int, ranks: int = 8) -> None:
    with ProcessPoolExecutor(min(ranks, os.cpu_count() or 1)) as pool:
        list(pool.map(partial(_write_rank, root, shape, size, ranks), range(ranks)))


def _write_rank(root: Path, shape: str, size: int, ranks: int, rank: int) -> None:
    batches = {"wide": wide_batches, "tall": tall_batches}[shape]
    with Writer(root, size=size, rank=rank, world_size=ranks, attempt="a") as writer:
        for index, columns in batches(size, rank, ranks):
            writer.log(index, **columns)


def _share(size: int, rank: int, ranks: int, batch_size: int) -> Iterator[Any]:
    padded, step = -(-size // ranks) * ranks, ranks * batch_size
    for start in range(rank, padded, step):
        yield np.arange(start, min(start + step, padded), ranks) % size
