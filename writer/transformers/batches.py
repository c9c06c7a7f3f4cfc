"""The Trainer's batches, each with its samples' ids.

A collator that masks at random gives a repeat other labels. So each repeat is in a batch of its
own, which is not logged.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from writer.errors import InputError
from writer.libraries.private import Need
from writer.loader.chosen import Sampling, cannot_resume, sampling_of
from writer.loader.collating import CheckedCollate, UntraceableRows
from writer.loader.copies import batcher_of, innermost, kept_copy
from writer.loader.dealing import Filler, RankShare
from writer.loader.indexing import as_index, indexed
from writer.loader.stand_in import StandIn

_ACCELERATE = Need("accelerate", "attach_writer", "open a Writer in a loop of your own")


class TrainerLoader(StandIn):
    """Yields a loader's batches. `index` is the latest one's, or None if it is not to be logged."""

    def __init__(self, loader: Any, id_column: str) -> None:
        from torch.utils.data import IterableDataset

        super().__init__(loader)
        self._is_dispatched = _is_accelerates(loader, "DataLoaderDispatcher")
        dataset = loader.dataset
        self._is_stream = isinstance(dataset, IterableDataset)
        is_padded = _is_accelerates(dataset, "IterableDatasetShard")
        self.size = _length(dataset.dataset if is_padded else dataset)
        self.index: Any = None
        self._device = None
        if self._is_stream:
            collate = CheckedCollate(loader.collate_fn)
            changes: dict[str, Any] = {
                "collate_fn": _CollateWithIds(collate, id_column, self._is_dispatched)
            }
            if is_padded:
                changes.update(dataset=RankShare(dataset), batch_sampler=None)
            self._pairs: Any = kept_copy(loader, f"ids in {id_column}", **changes)
        else:
            self._pairs = indexed(loader)

    def __len__(self) -> int:
        return len(self.whole if self._is_stream else self._pairs)

    def unprepared(self) -> tuple[Any, Sampling]:
        """The loader without Accelerate's split, and how that splits it. Raises `InputError`."""
        if self._is_stream:
            raise cannot_resume(
                "its samples have no positions",
                "Use a map-style dataset, or a Writer in a loop of your own.",
            )
        if self._is_dispatched:
            raise cannot_resume("rank 0 loads every batch", "Leave dispatch_batches unset.")
        return innermost(self.whole), sampling_of(self.whole)

    def load_only(self, left: Any) -> None:
        """Yields the batches of `left`, a copy of the unprepared loader, in place of all."""
        self._pairs, self._device = indexed(left), getattr(self.whole, "device", None)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        pairs = _repeats_apart(self._pairs) if self._is_dispatched else self._pairs
        for pair in pairs:
            if pair is None:  # how Accelerate 1.3 says that this rank has no batches
                self._pairs.end()
                return
            index, batch = pair
            filler = getattr(batcher_of(self._pairs), "filler", None)
            self.index = None if filler and list(index) == filler else index
            yield batch if self._device is None else send_to_device(batch, self._device)


def _is_accelerates(value: Any, kind: str) -> bool:
    return isinstance(value, _ACCELERATE.load("accelerate.data_loader", kind))


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, AttributeError):  # a stream may have none
        return None


def _repeats_apart(loader: Any) -> Iterator[Any]:
    """Cuts every rank's last dispatched batch where the one that is partly repeated needs it."""
    rank, ranks = loader.state.process_index, loader.state.num_processes
    for pair in loader:
        _ACCELERATE.check(loader, "remainder", "end_of_dataloader", "slice_fn")
        if not loader.end_of_dataloader:
            yield pair
        elif size := len(pair[0]):
            # `remainder` is the number of real rows in all the ranks' batches together.
            full, some = divmod(loader.remainder, size)
            for rows, real in (range(some), full + 1), (range(some, size), full):
                if rows:
                    loader.remainder = real * len(rows)  # for `gather_for_metrics`
                    part = slice(rows.start, rows.stop)
                    index, batch = loader.slice_fn(
                        pair, part, process_index=rank, num_processes=ranks
                    )
                    yield index if rank < real else None, batch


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
        return None if isinstance(samples, Filler) else ids, batch
