"""Has a DataLoader load batches that are chosen as it goes, in place of its sampler's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from writer.errors import InputError
from writer.loader.indexing import indexed, with_changes

_FIX = (
    "Use a loader with no sampler, or give the positions to evaluate as a list: sampler=[...]. "
    "Or pass remaining() the ids, and load each batch yourself."
)


class _Feed:
    """Stands in for a sampler, and yields whatever it was last given."""

    def __init__(self) -> None:
        self.items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.items  # a loader may make an iterator and drop it unused


class ChosenBatches:
    """A loader's dataset, collate function and workers. `keys` are what its sampler covers.

    `batches` are the caller's own, or those of a batch sampler of its own, or None. Raises
    `InputError` for a sampler that does more than order or split the dataset.
    """

    def __init__(self, loader: Any, batches: Any = None) -> None:
        from torch.utils.data import IterableDataset, RandomSampler

        if isinstance(loader.dataset, IterableDataset):
            raise InputError(
                "An iterable dataset has no positions, so remaining() cannot choose among them. "
                "Loop over it yourself, and skip the samples whose ids are in writer.done."
            )
        if "base_dataloader" in vars(loader):
            raise InputError(
                "A loader that Accelerate has prepared splits the data itself. Give remaining() "
                "the loader from before prepare(), and move each batch to the device yourself."
            )
        batcher, self._feed = loader.batch_sampler, _Feed()
        self._is_batched = batcher is not None
        if batches is not None and batcher is None:
            raise InputError("batches= needs a loader that collates. Give it any batch_size.")
        self.batches = own_batches(batcher) if batches is None else batches
        self.keys: Sequence[Any] = range(len(loader.dataset))
        self.batch_size, self.shuffles = 1, False
        if self.batches is None:
            sampler = (loader if batcher is None else batcher).sampler
            self.batch_size = 1 if batcher is None else batcher.batch_size
            self.keys, self.shuffles = (
                keys_of(sampler, loader.dataset),
                type(sampler) is RandomSampler,
            )
        role = "batch_sampler" if self._is_batched else "sampler"
        self._loader = with_changes(indexed(loader), **{role: self._feed})

    def load(self, batches: Iterator[list[Any]]) -> Iterator[Any]:
        """Yields `(index, batch)` for each list of keys."""
        self._feed.items = batches if self._is_batched else (keys[0] for keys in batches)
        return iter(self._loader)


def own_batches(batcher: Any) -> list[list[int]] | None:
    """The batches of a batch sampler that is not torch's own. Raises `InputError` if they vary."""
    from torch.utils.data import BatchSampler

    if batcher is None or type(batcher) is BatchSampler:
        return None
    first, second = (sorted(list(map(int, batch)) for batch in batcher) for _ in range(2))
    if first != second:
        raise InputError(
            f"This {type(batcher).__name__} makes other batches each time, so workers could not "
            "share them. Seed it, or make the batches once and pass them as batches=."
        )
    return first


def keys_of(sampler: Any, dataset: Any) -> Sequence[Any]:
    """The keys that a sampler covers on all ranks together. Raises `InputError` if unknown."""
    from torch.utils import data

    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if isinstance(sampler, list | tuple | range) or hasattr(sampler, "ndim"):
        return sampler  # type: ignore[no-any-return]
    covered = None
    if isinstance(sampler, data.DistributedSampler):
        covered = len(sampler.dataset)  # type: ignore[arg-type]
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        covered = None if getattr(sampler, "replacement", False) else len(sampler)
    if covered != len(dataset):
        raise InputError(
            f"remaining() cannot tell which samples this {type(sampler).__name__} covers. {_FIX}"
        )
    return range(len(dataset))
