"""Deals batches to ranks so that a repeat has a batch of its own, and each step has one size.

A repeat cannot be taken out of a `Mean`, but a whole batch can. And a step may gather per-sample
tensors, which needs the same number of samples on every rank.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from writer.loader.copies import batcher_of
from writer.loader.stand_in import StandIn


class Filler(list[Any]):
    """A batch that keeps a rank in step. It repeats rank 0's first sample."""


def cut(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def deal(batches: Iterable[Any], ranks: int, *, recut: bool) -> Iterator[list[Any]]:
    """Yields each step's batches, one for each rank.

    With `recut`, the samples of the last step are shared evenly, and those left over go one each
    in a further step. Read rank by rank, the samples keep their order.
    """
    steps = cut(batches, ranks)
    if not (last := next(steps, None)):
        return
    filler = Filler(last[0][:1])
    for following in steps:
        yield last
        last = following
    if recut:
        rest = [*chain.from_iterable(last)]
        if each := len(rest) // ranks:
            yield [*cut(rest[: each * ranks], each)]
        last = [*cut(rest[each * ranks :], 1)]
    if last:
        yield last + [filler] * (ranks - len(last))


def even_batches(loader: Any) -> Any:
    """The batches to load in place of the loader's, or None if it does not pad them."""
    from torch.utils.data import BatchSampler

    batcher = batcher_of(loader)
    # Whoever sets `drop_last` wants no short batch.
    if isinstance(batcher, StandIn) or getattr(batcher, "drop_last", False):
        return None
    if hasattr(batcher, "even_batches"):  # Accelerate's BatchSamplerShard
        return RankShare(batcher) if batcher.even_batches else None
    if not isinstance(batcher, BatchSampler) or not getattr(batcher, "batch_size", None):
        return None
    if hasattr(loader, "slice_fn"):  # Accelerate's DataLoaderDispatcher
        return _Dispatched(batcher, loader.state.num_processes, loader.split_batches)
    sampler: Any = getattr(batcher, "sampler", None)  # a DistributedSampler, or one like it
    if hasattr(sampler, "dataset") and getattr(sampler, "total_size", 0) > len(sampler.dataset):
        return _LastAlone(sampler, whole=batcher)
    return None


class _LastAlone(StandIn):
    """A distributed sampler pads a rank with one sample at most, which is its last."""

    def __init__(self, sampler: Any, whole: Any = None, **settings: Any) -> None:
        from torch.utils.data import BatchSampler

        # To predict, Lightning builds a batch sampler again from BatchSampler's arguments.
        super().__init__(BatchSampler(sampler, **settings) if whole is None else whole)

    def _others(self) -> Any:
        others = object.__new__(type(self.whole))
        vars(others).update(vars(self.whole), sampler=_AllButLast(self.sampler))
        return others

    def __len__(self) -> int:
        return len(self._others()) + 1

    def __iter__(self) -> Iterator[Any]:
        others = self._others()
        yield from filter(len, others)
        yield from cut(others.sampler.last, 1)


class _AllButLast(StandIn):
    last: Iterable[Any] = ()

    def __len__(self) -> int:
        return len(self.whole) - 1

    def __iter__(self) -> Iterator[Any]:
        keys = list(self.whole)
        self.last = keys[-1:]
        return iter(keys[:-1])


class RankShare(StandIn):
    """One rank's batches, or a stream's samples in batches, where Accelerate would fill the last.

    `filler` is this rank's, once it has been dealt one.
    """

    filler: Filler | None = None

    def __len__(self) -> int:
        return len(self.whole) + _extra_steps(
            self.batch_sampler, self.num_processes, self.split_batches
        )

    def __iter__(self) -> Iterator[Any]:
        from accelerate.state import GradientState

        ranks, size, self.filler = self.num_processes, self.batch_size, None
        batches = getattr(self.whole, "batch_sampler", None)
        if batches is None:
            batches = cut(self.dataset, size)
        if self.split_batches:
            batches = cut(chain.from_iterable(batches), size // ranks)
        loader = GradientState().active_dataloader
        for step in deal(batches, ranks, recut=size is not None):
            if getattr(loader, "batch_sampler", None) is self:
                # `gather_for_metrics` keeps so many rows of the last step.
                loader.remainder = sum(len(one) for one in step if not isinstance(one, Filler))
            if isinstance(batch := step[self.process_index], Filler):
                self.filler = batch
            yield batch


class _Dispatched(StandIn):
    """Every rank's batches, which Accelerate joins on rank 0, pads, and cuts into equal parts."""

    def __init__(self, whole: Any, ranks: int, is_split: bool) -> None:
        super().__init__(whole)
        self._ranks, self._parts = ranks, 1 if is_split else ranks

    def __len__(self) -> int:
        extra = _extra_steps(self.whole, self._ranks, self._parts == 1)
        return len(self.whole) + extra * self._parts

    def __iter__(self) -> Iterator[Any]:
        size = self.batch_size * self._parts // self._ranks
        for step in deal(cut(chain.from_iterable(self.whole), size), self._ranks, recut=True):
            real = [one for one in step if not isinstance(one, Filler)]
            yield from real if self._parts > 1 else [[*chain.from_iterable(real)]]


def _extra_steps(batcher: Any, ranks: int, is_split: bool) -> int:
    """Is 1 if `deal` makes two steps of the last one."""
    if not getattr(batcher, "batch_size", None) or not hasattr(batcher, "sampler"):
        return 0
    rest = len(batcher.sampler) % (batcher.batch_size * (1 if is_split else ranks))
    return int(rest > ranks and rest % ranks > 0)
