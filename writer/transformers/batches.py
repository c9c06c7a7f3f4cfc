"""The Trainer's batches, each with its samples' ids and without Accelerate's padding.

A repeat cannot be taken out of a batch's loss, and a collator that masks at random gives it other
labels. So the repeats are left out before the model sees them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from writer.errors import InputError
from writer.frameworks.key import cannot_resume
from writer.frameworks.lockstep_writer import Sampling, sampling_of
from writer.libraries.private import Need
from writer.loader.collating import CheckedCollate, UntraceableRows
from writer.loader.copies import kept_copy
from writer.loader.indexing import as_index, indexed

_ACCELERATE = Need("accelerate", "attach_writer", "open a Writer in a loop of your own")


class Batches:
    """Yields a loader's batches without the repeats that pad them.

    `index` is the latest batch's, or None if it is not to be logged.

    Every rank takes as many steps as it would have, since a sharded model needs them all.
    """

    def __init__(self, loader: Any, id_column: str) -> None:
        from torch.utils.data import IterableDataset

        self._loader, self._id_column = loader, id_column
        self._is_dispatched = _is_accelerates(loader, "DataLoaderDispatcher")
        dataset = loader.dataset
        self._is_stream = isinstance(dataset, IterableDataset)
        whole = dataset.dataset if _is_accelerates(dataset, "IterableDatasetShard") else dataset
        self.size = _length(whole)
        self.index: Any = None
        self._left: Any = None

    def __len__(self) -> int:
        return len(self._loader if self._left is None else self._left)

    def unprepared(self) -> tuple[Any, Sampling]:
        """The loader without Accelerate's split, and how that splits it. Raises `InputError`."""
        from torch.utils.data import DataLoader

        loader = getattr(self._loader, "base_dataloader", self._loader)
        if self._is_stream or not isinstance(loader, DataLoader):
            raise cannot_resume(
                "its samples have no positions",
                "Use a map-style dataset, or a Writer in a loop of your own.",
            )
        if self._is_dispatched:
            raise cannot_resume("rank 0 loads every batch", "Leave dispatch_batches unset.")
        shard: Any = loader.batch_sampler
        is_split = _is_accelerates(shard, "BatchSamplerShard")
        sampling = sampling_of(
            loader,
            _ACCELERATE.get(shard, "batch_sampler") if is_split else shard,
            _listed_if_grouped,
        )
        if is_split:
            _ACCELERATE.check(shard, "num_processes", "process_index", "split_batches")
            sampling = sampling._replace(rank=shard.process_index, world_size=shard.num_processes)
            if shard.split_batches:
                if sampling.batch_size is None:
                    raise cannot_resume(
                        "the batches of its own batch sampler are split",
                        "Leave split_batches unset.",
                    )
                batch_size = max(1, sampling.batch_size // shard.num_processes)
                sampling = sampling._replace(batch_size=batch_size)
        return loader, sampling

    def load_only(self, left: Any) -> None:
        """Yields the batches of `left`, a copy of the unprepared loader, in place of all."""
        self._left = left

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        if self._left is not None:
            device = getattr(self._loader, "device", None)
            for index, batch in indexed(self._left):
                self.index = index
                yield batch if device is None else send_to_device(batch, device)
            return
        pairs: Any
        if self._is_stream:
            pairs = kept_copy(self._loader, f"ids in {self._id_column}", self._collate_with_ids)
        else:
            pairs = indexed(self._loader)
        if self._is_dispatched:
            pairs = _without_dispatched_repeats(pairs)
        elif _is_accelerates(pairs.batch_sampler, "BatchSamplerShard"):
            pairs = _without_sampled_repeats(pairs)
        else:
            pairs = _pairs_of(pairs)
        for self.index, batch in pairs:
            yield batch

    def _collate_with_ids(self) -> dict[str, Any]:
        collate = CheckedCollate(self._loader.collate_fn)
        return {"collate_fn": _CollateWithIds(collate, self._id_column, self._is_dispatched)}


def _is_accelerates(value: Any, kind: str) -> bool:
    return isinstance(value, _ACCELERATE.load("accelerate.data_loader", kind))


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, AttributeError):  # a stream may have none
        return None


def _listed_if_grouped(sampler: Any) -> Any:
    is_grouped = any(kind.__name__ == "LengthGroupedSampler" for kind in type(sampler).__mro__)
    return list(sampler) if is_grouped else sampler


def _pairs_of(loader: Any) -> Iterator[Any]:
    for pair in loader:
        if pair is None:  # how Accelerate 1.3 says that this rank has no batches
            loader.end()
            return
        yield pair


def _without_sampled_repeats(loader: Any) -> Any:
    _ACCELERATE.check(loader.batch_sampler, "even_batches")
    uneven = copy.copy(loader.batch_sampler)
    uneven.even_batches = False
    steps = 0
    for pair in _pairs_of(kept_copy(loader, "uneven", lambda: {"batch_sampler": uneven})):
        steps += 1
        yield pair
    if loader.batch_sampler.even_batches and steps < len(loader):
        _, filler = loader.collate_fn(loader.dataset.__getitems__([0]))
        yield None, filler


def _without_dispatched_repeats(loader: Any) -> Any:
    rank, world_size = loader.state.process_index, loader.state.num_processes
    for index, batch in loader:
        _ACCELERATE.check(loader, "remainder", "end_of_dataloader", "slice_fn")
        # At the end, `remainder` is the number of real rows in all the ranks' batches together.
        real = loader.remainder - rank * len(index) if loader.end_of_dataloader else len(index)
        if real > 0:
            yield loader.slice_fn(
                (index, batch), slice(real), process_index=rank, num_processes=world_size
            )
        elif len(index):
            yield None, batch


@dataclass(frozen=True)
class _CollateWithIds:
    """Collates a stream's samples and returns their ids, which the Trainer's collator strips."""

    collate: CheckedCollate
    column: str
    is_dispatched: bool

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, Any]:
        if not all(isinstance(one, Mapping) and self.column in one for one in samples):
            raise InputError(
                f"A streaming dataset has no positions, and its samples have no {self.column!r}. "
                f"Have each sample carry a unique {self.column!r}, or name the key that does with "
                "attach_writer(..., id_column=...). The model is not given it."
            )
        ids, batch = self.collate(
            [one[self.column] for one in samples],
            [{k: one[k] for k in one if k != self.column} for one in samples],
        )
        if isinstance(ids, UntraceableRows):
            raise ids
        ids = as_index(ids)
        if self.is_dispatched and isinstance(ids, list):
            raise InputError(
                f"Accelerate can dispatch only integer ids, but {self.column!r} holds {ids[0]!r}. "
                "Pass accelerator_config={'dispatch_batches': False} to TrainingArguments."
            )
        return ids, batch
