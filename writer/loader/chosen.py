"""Reads what a DataLoader covers, so that `resume=` can choose its batches for it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from writer.errors import InputError
from writer.loader.copies import innermost
from writer.loader.stand_in import StandIn

_PLAIN = "a loader with only a batch size, or with a list of positions as its sampler"


def cannot_resume(reason: str, fix: str) -> InputError:
    return InputError(f"This evaluation cannot take resume=, because {reason}. {fix}")


@dataclass
class Chosen:
    """Gives a loader whatever `batches` of keys it has at the time. One may not collate."""

    batches: Any
    collates: bool

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        # A generator, since a loader may make an iterator and drop it unused.
        yield from self.batches if self.collates else chain.from_iterable(self.batches)


class Sampling(NamedTuple):
    """What a loader covers, how it is batched, and which replica of the model this rank is of."""

    keys: Any
    batch_size: int | None
    batches: list[list[int]] | None = None
    shuffles: bool = False
    rank: int = 0
    world_size: int = 1


def sampling_of(loader: Any) -> Sampling:
    """Raises `InputError` if the loader does more than order, batch and split its dataset."""
    from torch.utils.data import BatchSampler, RandomSampler

    loader = innermost(loader)
    batcher = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)  # Lightning's
    shard = batcher = batcher.whole if isinstance(batcher, StandIn) else batcher
    if is_shard := hasattr(shard, "even_batches"):  # Accelerate's
        batcher = shard.batch_sampler
    sampler: Any = getattr(loader if batcher is None else batcher, "sampler", None)
    is_split = hasattr(sampler, "num_replicas")
    place = (sampler.rank, sampler.num_replicas) if is_split else (0, 1)
    place = (shard.process_index, shard.num_processes) if is_shard else place
    parts = place[1] if is_shard and shard.split_batches else 1
    is_wrapped = type(getattr(sampler, "dataset", None)).__name__ == "_DatasetSamplerWrapper"
    own = sampler.dataset._sampler if is_wrapped else sampler  # as Lightning and Fabric split it
    if batcher is None or type(batcher) is BatchSampler:
        size = 1 if batcher is None else max(1, batcher.batch_size // parts)
        return Sampling(_keys(own, loader.dataset), size, None, type(own) is RandomSampler, *place)
    if parts > 1:
        raise cannot_resume(
            "the batches of its own batch sampler are split", "Leave split_batches unset."
        )
    keys = range(len(loader.dataset))
    if is_split:  # what is left is split anew, so the batches must be those of all ranks
        batcher = copy.copy(batcher)
        batcher.sampler = keys if own is sampler else own
    first, second = (sorted(list(map(int, batch)) for batch in batcher) for _ in range(2))
    if first != second or sorted(chain.from_iterable(first)) != list(keys):
        raise cannot_resume(
            f"a {type(batcher).__name__} makes the batches, and they do not hold each sample once "
            "and in the same way every time",
            f"Seed it, and have it cover the whole dataset. Or use {_PLAIN}.",
        )
    return Sampling(keys, None, first, False, *place)


def _keys(sampler: Any, dataset: Any) -> Any:
    """The keys that a sampler covers on all ranks together."""
    from torch.utils import data

    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if isinstance(sampler, list | tuple | range) or hasattr(sampler, "ndim"):
        return sampler
    if any(kind.__name__ == "LengthGroupedSampler" for kind in type(sampler).__mro__):
        return list(sampler)  # the Trainer's, whose order saves padding
    covered = None
    if isinstance(sampler, data.DistributedSampler):
        covered = len(sampler.dataset)  # type: ignore[arg-type]
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        covered = None if getattr(sampler, "replacement", False) else len(sampler)
    if covered != len(dataset):
        raise cannot_resume(f"a {type(sampler).__name__} chooses the samples", f"Use {_PLAIN}.")
    return range(len(dataset))
