"""`indexed`: a DataLoader whose batches carry their samples' positions in the dataset.

The positions travel inside the batch. Reading the sampler alongside would go wrong under
prefetching and `in_order=False`.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from writer.errors import InputError
from writer.identity.attempt_id import prefetch_job_token
from writer.loader.collating import CheckedCollate, UntraceableRows
from writer.loader.copies import innermost, kept_copy
from writer.loader.dealing import even_batches

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def indexed(loader: DataLoader[Any], *, keep_batches: bool = False) -> DataLoader[Any]:
    """A loader of the same class and settings that yields `(index, batch)`.

    Where the ranks are padded with repeats, each rank's last sample gets a batch of its own, so
    that a `Mean` is exact. `keep_batches` prevents that, for a model that needs fixed shapes.

    `loader` yields what it did, and shares its sampler with the new one. Calling this at each epoch
    is the same as calling it once. With `batch_size=None`, `index` holds what the sampler gave. A
    subclass whose `__iter__` unpacks batches sees `(index, batch)` too. Raises `InputError` for an
    iterable dataset, whose samples have no positions.
    """
    from torch.utils.data import DataLoader, IterableDataset

    if not isinstance(innermost(loader), DataLoader):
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
    changes = indexing_changes(loader, keep_batches=keep_batches)
    return kept_copy(loader, f"indexed {keep_batches=}", **changes) if changes else loader


def indexing_changes(
    loader: Any, *, keep_batches: bool = False, raises: bool = True
) -> dict[str, Any]:
    """The changes that make a copy of `loader` yield what `indexed` does. There may be none."""
    plain, changes = innermost(loader), dict[str, Any]()
    if isinstance(plain.collate_fn, IndexedCollate):
        keep_batches |= plain.collate_fn.keeps_batches
    else:
        dataset = _unwrapped(plain.dataset)
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        kind = _StatefulIndexedDataset if has_state else IndexedDataset
        changes["dataset"] = kind(dataset, batched=plain.batch_sampler is not None)
        changes["collate_fn"] = collate = IndexedCollate(plain.collate_fn, raises=raises)
        collate.keeps_batches = keep_batches
    if not keep_batches and (batches := even_batches(loader)) is not None:
        changes["batches"] = batches
    return changes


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


class _StatefulIndexedDataset(IndexedDataset):
    """From Python 3.12, torchdata's check for these methods does not ask `__getattr__`."""

    def state_dict(self) -> Any:
        return self._indexed.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._indexed.load_state_dict(state)


def _unwrapped(dataset: Any) -> Any:
    return dataset._indexed if isinstance(dataset, IndexedDataset) else dataset


class IndexedCollate:
    """Collates a batch with the loader's own function, and pairs it with its rows' index.

    If the rows cannot be traced to their samples it raises, or with `raises=False` gives the error
    in place of the index.
    """

    keeps_batches = False  # it is noted here, since a framework may build the loader again

    def __init__(self, collate: Callable[[Any], Any], *, raises: bool = True) -> None:
        self.collate, self._raises = collate, raises
        self._checked = CheckedCollate(collate)

    def __call__(self, fetched: Fetched | FetchedSamples) -> tuple[Any, Any]:
        keys, batch = self._checked(_listed(fetched.key), fetched.data)
        if not isinstance(keys, UntraceableRows):
            return as_index(keys), batch
        if self._raises:
            raise keys
        return keys, batch


def _listed(key: Any) -> Sequence[Any]:
    """The keys that were fetched. With `batch_size=None`, `key` is one sample's or a batch's."""
    key = key.tolist() if hasattr(key, "tolist") else key
    return key if isinstance(key, list | range) else [key]


def as_index(ids: Sequence[Any]) -> Any:
    """A batch's index: a tensor if the ids are integers, and otherwise a list."""
    import torch

    ids = [one.tolist() if hasattr(one, "tolist") else one for one in ids]
    if all(isinstance(one, numbers.Integral) for one in ids):
        return torch.tensor(ids, dtype=torch.int64, device="cpu")
    return ids
