"""`indexed(loader)` at each epoch behaves as the bare loader does."""

import copy
import gc
import os
import weakref

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from writer import indexed

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")
SAMPLES = list(range(6))
PERSISTENT = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


def process_id(samples):
    return os.getpid()


def ids(loader):
    return [at for index, _ in loader for at in index.tolist()]


def state_after_a_batch(**options):
    loader = StatefulDataLoader(SAMPLES, 2, **options)
    next(iter(loader))
    return loader.state_dict()


def test_persistent_workers_serve_every_epoch():
    loader = DataLoader(SAMPLES, 3, collate_fn=process_id, **PERSISTENT)
    assert len({pid for _ in range(3) for _, pid in indexed(loader)}) == 1
    loader.collate_fn = sum
    assert [total for _, total in indexed(loader)] == [3, 12]


def test_the_copy_goes_with_its_loader_and_not_with_copies_of_that():
    loader = DataLoader(SAMPLES, 3, num_workers=1, persistent_workers=True)
    kept = weakref.ref(indexed(loader))
    assert indexed(copy.copy(loader)) is not kept()
    assert indexed(copy.deepcopy(loader)) is not kept()
    assert indexed(loader) is kept()
    gc.disable()
    try:
        del loader
        assert kept() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, PERSISTENT])
@pytest.mark.parametrize("asked_first", [False, True])
def test_a_loaded_state_resumes_once(options, asked_first):
    loader = StatefulDataLoader(SAMPLES, 2, **options)
    for _ in range(2):
        loader.load_state_dict(state_after_a_batch(**options))
        if asked_first:
            loader.state_dict()
        assert [ids(indexed(loader)) for _ in range(2)] == [SAMPLES[2:], SAMPLES]
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("options", [{}, PERSISTENT])
def test_the_state_of_either_loader_follows(options):
    loader = StatefulDataLoader(SAMPLES, 2, **options)
    assert ids(indexed(loader)) == SAMPLES
    next(iter(indexed(loader)))
    for state in (loader.state_dict(), indexed(loader).state_dict()):
        resumed = StatefulDataLoader(SAMPLES, 2, **options)
        resumed.load_state_dict(state)
        resumed = indexed(resumed)
        assert ids(resumed) == SAMPLES[2:]


def test_accelerate_counts_the_epochs():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    Accelerator(cpu=True)

    def shuffled():
        loader = DataLoader(list(range(20)), 20, shuffle=True)
        return prepare_data_loader(loader, use_seedable_sampler=True, data_seed=0)

    bare, ours = shuffled(), shuffled()
    epochs = [[at for batch in bare for at in batch.tolist()] for _ in range(2)]
    assert [ids(indexed(ours)) for _ in range(2)] == epochs
    assert epochs[0] != epochs[1]
    ours.set_epoch(1)
    assert ids(indexed(ours)) == epochs[1]


def test_a_stateful_loader_that_accelerate_prepares():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    Accelerator(cpu=True)
    first, second = (
        prepare_data_loader(DataLoader(SAMPLES, 2), use_stateful_dataloader=True) for _ in range(2)
    )
    next(iter(indexed(first)))
    second.load_state_dict(indexed(first).state_dict())
    assert [ids(indexed(second)) for _ in range(2)] == [SAMPLES[2:], SAMPLES]
