"""Stands in for the loaders of a Lightning loop, to learn each batch's index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from writer.loader.copies import with_changes
from writer.loader.indexing import IndexedCollate, indexing_changes
from writer.loader.stand_in import StandIn


class LoaderProxy(StandIn):
    """Yields a loader's batches as `indexed` deals them, and keeps each index to be logged."""

    def __init__(self, loader: Any, no_index_because: str | None = None) -> None:
        super().__init__(loader)
        self.no_index_because = no_index_because or _why_no_index(loader)
        self.indices: dict[int, Any] = {}  # by batch, since Lightning may fetch ahead of the step
        self.load(loader)

    def load(self, loader: Any) -> None:
        """Yields the batches of `loader` from now on. It may be a copy that has fewer."""
        # A step that returns its own ids works with any collate function.
        changes = {} if self.no_index_because else indexing_changes(loader, raises=False)
        self._source = with_changes(loader, **changes) if changes else loader

    def __iter__(self) -> Iterator[Any]:
        self.indices.clear()
        batches: Iterator[Any] = iter(self._source)
        return batches if self.no_index_because else map(self._store_index, enumerate(batches))

    def _store_index(self, numbered: tuple[int, Any]) -> Any:
        batch_idx, pair = numbered
        self.indices[batch_idx] = pair[0]
        user_called_indexed = isinstance(self.collate_fn, IndexedCollate)
        return pair if user_called_indexed else pair[1]

    def __len__(self) -> int:
        return len(self._source)


def _why_no_index(loader: Any) -> str | None:
    kind = type(loader)
    if not issubclass(kind, DataLoader):
        return f"a {kind.__name__} is not a torch DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset has no positions"
    if kind.__iter__ is not DataLoader.__iter__:
        return f"{kind.__name__} has its own __iter__, which may regroup the batches"
    return None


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
