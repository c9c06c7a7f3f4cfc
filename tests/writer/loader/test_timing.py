"""Timing a loader is optional, and never breaks the loop."""

import copy
import gc
import itertools
import pickle
import weakref
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from writer import indexed
from writer.loader import timing

SAMPLES = [10, 11, 12, 13]
PAIRS = [([0, 1], [10, 11]), ([2, 3], [12, 13])]
# Making the iterator, two batches, and finding the end.
TIMED, UNTIMED = 4, 0


@pytest.fixture(autouse=True)
def each_wait_takes_one_second(monkeypatch):
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(timing.waited, "seconds", 0)


def run(loader):
    before = timing.waited.seconds
    pairs = [(index.tolist(), batch.tolist()) for index, batch in loader]
    return pairs, timing.waited.seconds - before


def fetch(loader):
    for keys in loader.batch_sampler:
        yield loader.collate_fn(loader.dataset.__getitems__(keys))


class Slotted:
    __slots__ = ("batches",)

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


def test_only_the_indexed_loader_is_timed():
    original = DataLoader(SAMPLES, 2)
    loader = indexed(original)
    assert type(loader) is DataLoader
    assert run(loader) == (PAIRS, TIMED)
    assert len(list(original)) == 2
    assert timing.waited.seconds == TIMED


@pytest.mark.parametrize("wrap", [Slotted, iter, itertools.chain])
def test_any_kind_of_iterator_is_timed(wrap):
    class Custom(DataLoader):
        def _get_iterator(self):
            return wrap(fetch(self))

    assert run(indexed(Custom(SAMPLES, 2))) == (PAIRS, TIMED)


def test_a_loader_without_the_private_method_runs_untimed(monkeypatch):
    class Custom(DataLoader):
        def __iter__(self):
            return self._get_iterator() if hasattr(self, "_get_iterator") else fetch(self)

    monkeypatch.delattr(DataLoader, "_get_iterator")
    assert run(indexed(Custom(SAMPLES, 2))) == (PAIRS, UNTIMED)


def test_the_private_method_may_take_arguments():
    class Custom(DataLoader):
        def __iter__(self):
            return self._get_iterator(Slotted, source=fetch)

        def _get_iterator(self, wrap, *, source):
            return wrap(source(self))

    assert run(indexed(Custom(SAMPLES, 2))) == (PAIRS, TIMED)


def test_an_iterator_that_serves_every_epoch_is_timed_once():
    class Reused(Slotted):
        pass

    iterator = Reused(None)

    class Custom(DataLoader):
        def _get_iterator(self):
            iterator.batches = fetch(self)
            return iterator

    loader = indexed(Custom(SAMPLES, 2))
    assert [run(loader) for _ in range(3)] == [(PAIRS, TIMED)] * 3


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_outlives_the_loader_that_it_was_made_from(duplicate):
    loader = duplicate(indexed(DataLoader(SAMPLES, 2)))
    assert type(loader) is DataLoader
    assert run(loader) == (PAIRS, TIMED)


def test_a_copy_iterates_with_its_own_attributes():
    first = indexed(DataLoader(SAMPLES, 2))
    second = copy.copy(first)
    second.collate_fn = lambda fetched: first.collate_fn(fetched)[::-1]
    assert run(second)[0] == [pair[::-1] for pair in PAIRS]
    assert run(first)[0] == PAIRS


def test_a_loader_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(indexed(DataLoader(SAMPLES, 2)))
        assert reference() is None
    finally:
        gc.enable()
