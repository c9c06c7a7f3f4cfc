"""How many samples an evaluation must hold. Every rank must reach the same answer alone."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def dataset_size(loader: Any) -> int | None:
    # A stream's len() may be one rank's share, or an estimate.
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        dataset: Any = loader.dataset
        return len(dataset) if hasattr(dataset, "__len__") else None
    return None


def may_stop_short(loader: Any, limit: float) -> bool:
    """Whether `limit` may end the loop before every sample is seen.

    It is a fraction or a count of batches. len(loader) can differ between ranks.
    """
    if isinstance(limit, float):
        return limit < 1
    size = dataset_size(loader)
    if size is None or loader.batch_size is None:
        return True
    return bool(limit * loader.batch_size * getattr(loader.sampler, "num_replicas", 1) < size)
