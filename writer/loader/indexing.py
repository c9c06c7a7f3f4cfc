"""`indexed`: a DataLoader whose batches carry their samples' positions in the dataset.

The positions travel inside the batch. Reading the sampler alongside would go wrong under
prefetching and `in_order=False`.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from writer.errors import InputError
from writer.launch.attempt_id import prefetch_job_token
from writer.loader.timing import time_iterators

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def indexed(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader of the same class and settings that yields `(index, batch)`.

    `loader` is left as it was, and shares its sampler with the new one. Raises `InputError` for
    an iterable dataset, whose samples have no positions.
    """
    from torch.utils.data import DataLoader, IterableDataset

    if not isinstance(loader, DataLoader):
        raise InputError(
            f"indexed() takes a torch DataLoader, but got a {type(loader).__name__}. "
            "With any other source, log the samples' own ids: writer.log(batch['id'], ...)."
        )
    if isinstance(loader.dataset, IterableDataset):
        raise InputError(
            "An iterable dataset has no positions to index. Have it yield an id with each sample, "
            "and log the samples' own ids: writer.log(batch['id'], ...)."
        )
    prefetch_job_token()
    if isinstance(loader.collate_fn, IndexedCollate):
        return loader
    dataset = IndexedDataset(_unwrapped(loader.dataset), batched=loader.batch_sampler is not None)
    return with_changes(loader, dataset=dataset, collate_fn=IndexedCollate(loader.collate_fn))


def with_changes(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader` that has these attributes, and starts workers of its own."""
    # A subclass's constructor may take anything, so copy the attributes and do not call it.
    # Lightning would rebuild the loader from the arguments that it saved, without the index.
    copy = object.__new__(type(loader))
    state = vars(copy)
    state.update({k: v for k, v in vars(loader).items() if not k.startswith("__pl_saved")})
    if "base_dataloader" in state:  # Accelerate's loaders leave the fetching to this one
        state["base_dataloader"] = with_changes(state["base_dataloader"], **attributes)
    else:
        state.update(attributes, _iterator=None)
        time_iterators(copy)
    return copy


class Fetched(NamedTuple):
    """What a dataset returned, and the key or keys that it was asked for."""

    key: Any
    data: Any


class FetchedSamples(list[Any]):
    """A batch's samples, with their keys.

    It is still a list, so that another loader over the same dataset can collate it.
    """

    key: list[Any]

    @property
    def data(self) -> list[Any]:
        return list(self)


class IndexedDataset:
    """Attaches the keys to what the loader fetches, and otherwise stands in for the dataset."""

    def __init__(self, dataset: Any, *, batched: bool) -> None:
        vars(self).update(_indexed=dataset, _batched=batched)

    def __len__(self) -> int:
        return len(self._indexed)

    def __getitem__(self, key: Any) -> Any:
        return self._indexed[key] if self._batched else Fetched(key, self._indexed[key])

    def __getitems__(self, keys: Sequence[Any]) -> Fetched | FetchedSamples:
        fetch_many = getattr(self._indexed, "__getitems__", None)
        data = fetch_many(keys) if fetch_many else [self._indexed[key] for key in keys]
        if type(data) not in (list, FetchedSamples):
            return Fetched(list(keys), data)
        samples = FetchedSamples(data)
        samples.key = list(keys)
        return samples

    def __getattr__(self, name: str) -> Any:
        if name == "_indexed" or name.startswith("__"):  # unpickling asks before there is a dataset
            raise AttributeError(name)
        return getattr(self._indexed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._indexed, name, value)  # as a `worker_init_fn` does


def _unwrapped(dataset: Any) -> Any:
    return dataset._indexed if isinstance(dataset, IndexedDataset) else dataset


class IndexedCollate:
    """Collates a batch with the loader's own function, and pairs it with its index."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, fetched: Fetched | FetchedSamples) -> tuple[Any, Any]:
        return _as_index(fetched.key), self.collate(fetched.data)


def _as_index(key: Any) -> Any:
    """Turns the keys that were fetched into a batch's index.

    With `batch_size=None` the key is one sample's, or a whole batch's from the sampler.
    """
    import torch

    key = key.tolist() if hasattr(key, "tolist") else key
    listed = key if isinstance(key, list | range) else [key]
    keys = [one.tolist() if hasattr(one, "tolist") else one for one in listed]
    if all(isinstance(one, numbers.Integral) for one in keys):
        return torch.tensor(keys, dtype=torch.int64, device="cpu")
    return keys
