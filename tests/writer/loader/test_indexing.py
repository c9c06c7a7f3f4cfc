import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from tests.support.versions import needs
from writer import InputError, indexed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SIZE = 11
EVERY_ID = list(range(SIZE))


class Tens(Dataset):
    """Sample i is 10 i, so a batch shows which positions it came from."""

    offset = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, key):
        return torch.as_tensor(key) * 10 + self.offset


def ids_of(loader):
    """One epoch's ids, once each has been checked against its sample."""
    ids = []
    for index, batch in loader:
        assert index.dtype == torch.int64
        assert (index * 10).tolist() == batch.reshape(-1).tolist()
        ids += index.tolist()
    return ids


def test_it_is_a_real_loader_with_the_same_settings():
    loader = DataLoader(Tens(), batch_size=4, shuffle=True, num_workers=2, prefetch_factor=3)
    ours = indexed(loader)
    assert type(ours) is DataLoader
    assert ours.sampler is loader.sampler
    assert ours.batch_sampler is loader.batch_sampler
    assert (ours.batch_size, ours.num_workers, ours.prefetch_factor) == (4, 2, 3)
    assert (len(ours), len(ours.dataset), ours.dataset.offset) == (3, SIZE, 0)


def test_the_original_is_untouched():
    loader = DataLoader(Tens(), batch_size=SIZE)
    before = dict(vars(loader))
    assert ids_of(indexed(loader)) == EVERY_ID
    assert vars(loader) == before
    assert next(iter(loader)).tolist() == [10 * one for one in EVERY_ID]


def test_indexing_twice_adds_one_index():
    assert ids_of(indexed(indexed(DataLoader(Tens(), batch_size=4)))) == EVERY_ID


def test_the_collate_function_sees_only_the_samples():
    loader = DataLoader(list("abc"), batch_size=2, collate_fn="+".join)
    batches = [(index.tolist(), batch) for index, batch in indexed(loader)]
    assert batches == [([0, 1], "a+b"), ([2], "c")]


def test_shuffling_gives_the_order_that_the_original_would():
    def shuffled():
        return DataLoader(Tens(), 4, shuffle=True, generator=torch.Generator().manual_seed(0))

    assert ids_of(indexed(shuffled())) == (torch.cat(list(shuffled())) // 10).tolist() != EVERY_ID


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 4, "drop_last": True}, EVERY_ID[:8]),
        ({"batch_size": 2, "sampler": np.array([7, 3, 7])}, [7, 3, 7]),
        ({"batch_size": 2, "sampler": torch.tensor([7, 3, 5])}, [7, 3, 5]),
        ({"batch_sampler": [[9], [2, 4, 1]]}, [9, 2, 4, 1]),
        ({"batch_sampler": [(9, 8), np.array([2]), torch.tensor([4, 1])]}, [9, 8, 2, 4, 1]),
        ({"batch_size": None}, EVERY_ID),
        ({"batch_size": None, "sampler": BatchSampler(EVERY_ID, 4, False)}, EVERY_ID),
        ({"batch_size": None, "sampler": torch.arange(SIZE).split(4)}, EVERY_ID),
    ],
)
def test_samplers(options, expected):
    loader = DataLoader(Tens(), **options)
    assert ids_of(indexed(loader)) == expected
    assert len(indexed(loader)) == len(loader)


@pytest.mark.parametrize("keys", [["b", "a"], [("clip", 2), ("clip", 1)]])
def test_string_and_tuple_keys_are_the_ids(keys):
    dataset = dict(zip(keys, [5, 6], strict=True))
    ((index, batch),) = indexed(DataLoader(dataset, batch_size=2, sampler=keys))
    assert (index, batch.tolist()) == (keys, [5, 6])


def test_a_subset_gives_positions_in_the_subset():
    ((index, batch),) = indexed(DataLoader(Subset(Tens(), [8, 3]), batch_size=2))
    assert (index.tolist(), batch.tolist()) == ([0, 1], [80, 30])


def test_set_epoch_reaches_the_sampler():
    sampler = DistributedSampler(Tens(), num_replicas=2, rank=1)
    loader = indexed(DataLoader(Tens(), batch_size=4, sampler=sampler))
    first = ids_of(loader)
    loader.sampler.set_epoch(1)
    assert first != ids_of(loader) == list(sampler)


def test_a_batched_fetch_is_used():
    class Batched(Tens):
        def __getitem__(self, key):
            raise AssertionError("fetched one at a time")

        def __getitems__(self, keys):
            return torch.tensor(keys) * 10

    assert ids_of(indexed(DataLoader(Batched(), 4, collate_fn=torch.clone))) == EVERY_ID


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers(start):
    loader = DataLoader(
        Tens(), 4, True, num_workers=1, persistent_workers=True, multiprocessing_context=start
    )
    ours = indexed(loader)
    first, second = ids_of(ours), ids_of(ours)
    assert first != second
    assert sorted(first) == sorted(second) == EVERY_ID


def test_workers_that_the_original_has_started_stay_its_own():
    loader = DataLoader(
        Tens(), SIZE, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    (before,) = loader
    assert ids_of(indexed(loader)) == EVERY_ID
    (after,) = loader
    assert torch.equal(before, after)


@needs("torch", "2.6", "in_order=")
def test_batches_that_arrive_out_of_order_keep_their_ids():
    released = multiprocessing.get_context("fork").Event()

    class SlowStart(Tens):
        def __getitem__(self, key):
            assert key != 0 or released.wait(120)
            return super().__getitem__(key)

    loader = DataLoader(
        SlowStart(), 2, num_workers=2, in_order=False, multiprocessing_context="fork"
    )
    batches = iter(indexed(loader))
    first = ids_of([next(batches)])
    released.set()
    assert first == [2, 3]
    assert sorted(first + ids_of(batches)) == EVERY_ID


def test_worker_init_fn_reads_and_sets_the_datasets_attributes():
    def shift(_):
        get_worker_info().dataset.offset += 3

    loader = DataLoader(
        Tens(), SIZE, num_workers=1, worker_init_fn=shift, multiprocessing_context="fork"
    )
    ((index, batch),) = indexed(loader)
    assert torch.equal(batch, index * 10 + 3)


def test_a_subclass_keeps_its_class_and_behaviour():
    class Repeating(DataLoader):
        def __init__(self, *, times):
            super().__init__(Tens(), batch_size=4)
            self.times = times

        def __iter__(self):
            for _ in range(self.times):
                yield from super().__iter__()

    ours = indexed(Repeating(times=2))
    assert type(ours) is Repeating
    assert ids_of(ours) == EVERY_ID * 2


@pytest.mark.parametrize("index_first", [False, True])
def test_a_loader_that_accelerate_prepares(index_first):
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderShard, prepare_data_loader

    Accelerator(cpu=True)
    loader = DataLoader(Tens(), batch_size=4)
    prepared = prepare_data_loader(
        indexed(loader) if index_first else loader, num_processes=2, process_index=1
    )
    ours = indexed(prepared)
    assert type(ours) is DataLoaderShard
    assert (len(ours), ids_of(ours)) == (3, [4, 5, 6, 7, 9, 0])
    if not index_first:
        assert next(iter(prepared)).tolist() == [40, 50, 60, 70]


def test_an_iterable_dataset_is_told_to_log_its_own_ids():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(EVERY_ID)

    with pytest.raises(InputError, match=r"iterable dataset.*log the samples' own ids"):
        indexed(DataLoader(Stream()))


def test_anything_but_a_loader_is_refused():
    with pytest.raises(InputError, match="takes a torch DataLoader, but got a Tens"):
        indexed(Tens())


def test_its_dataset_serves_another_loader():
    dataset = indexed(DataLoader(list(range(10, 14)), batch_size=3)).dataset
    assert (dataset[1], [x.tolist() for x in DataLoader(dataset, 2)]) == (11, [[10, 11], [12, 13]])
    again = indexed(DataLoader(torch.utils.data.Subset(dataset, [3, 1]), batch_size=2))
    assert [(index.tolist(), x.tolist()) for index, x in again] == [([0, 1], [13, 11])]
