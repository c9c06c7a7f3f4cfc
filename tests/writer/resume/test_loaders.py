"""`remaining` keeps a DataLoader's dataset, batch size, collate function and workers."""

from collections import Counter

import pytest
import torch
from torch.utils import data

from tests.support.jobs import only_result
from tests.support.resuming import SIZE, exact_result, join
from writer import InputError

pytestmark = pytest.mark.usefixtures("fast_heartbeats")
DATASET = [
    {"x": float(number), "pixels": torch.arange(16.0) / 7 + number} for number in range(SIZE)
]


def evaluate(root, loader, batches=None, size=SIZE, **options):
    seen = []
    with join(root, size) as writer:
        for index, batch in writer.remaining(loader, **options):
            writer.log(index, value=batch["x"] ** 2)
            if not all(one in writer.done for one in index):
                seen.append(batch["x"].int().tolist())
            if len(seen) == batches:
                break
    return seen


def reversing(samples):
    return data.default_collate(samples[::-1])


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"drop_last": True},
        {"collate_fn": reversing},
        {"sampler": data.DistributedSampler(DATASET, 5, 1)},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_each_sample_is_loaded_once_over_two_runs(root, options):
    first = evaluate(root, data.DataLoader(DATASET, batch_size=5, **options), batches=2)
    second = evaluate(root, data.DataLoader(DATASET, batch_size=3, **options))
    assert (len(first[0]), len(second[0])) == (5, 3)
    assert sorted(x for batch in first + second for x in batch) == list(range(SIZE))
    rows = exact_result(root).to_pandas()
    assert list(rows["value"]) == [number**2 for number in rows["index"]]


def test_ids_name_the_positions(root):
    ids = [f"q{number}" for number in range(SIZE)]
    loader = data.DataLoader(DATASET, batch_size=4)
    evaluate(root, loader, batches=1, ids=ids)
    evaluate(root, loader, ids=ids)
    rows = only_result(root).to_pandas()
    assert dict(zip(rows["index"], rows["value"], strict=True)) == {
        f"q{n}": n**2 for n in range(SIZE)
    }


@pytest.mark.parametrize("sampler", [[9, 2, 4], data.SubsetRandomSampler([9, 2, 4])])
def test_a_sampler_of_chosen_positions_is_honoured(root, sampler):
    evaluate(root, data.DataLoader(DATASET, batch_size=2, sampler=sampler), size=3)
    assert only_result(root).metrics == {"mean:value": (81 + 4 + 16) / 3}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(DATASET)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (data.DataLoader(Stream()), "writer.done"),
        (data.DataLoader(DATASET[1:]), "23 samples, but size=24"),
        (data.DataLoader(DATASET, batch_sampler=[[0, 1]]), "do not hold each sample once"),
        (
            data.DataLoader(DATASET, sampler=data.WeightedRandomSampler(torch.ones(SIZE), SIZE)),
            "WeightedRandomSampler",
        ),
    ],
)
def test_a_loader_that_cannot_be_honoured_is_refused(root, loader, message):
    with pytest.raises(InputError, match=message):
        evaluate(root, loader)


def test_in_lockstep_every_rank_takes_as_many_batches_and_fillers_are_not_stored(root, monkeypatch):
    evaluate(root, data.DataLoader(DATASET, batch_size=11), batches=1)
    monkeypatch.setattr("writer.resume.lockstep.job_token", lambda: "launch")
    seen = []
    for rank in range(3):
        monkeypatch.setattr("writer.resume.lockstep._loops", Counter())
        with join(root, rank=rank, world_size=3) as writer:
            seen.append([])
            for index, batch in writer.remaining(data.DataLoader(DATASET, 2), lockstep=True):
                writer.log(index, value=batch["x"] ** 2)
                seen[-1].append(len(index))
    assert seen[0] == seen[1] == seen[2]
    assert seen[0][-3:] == [2, 2, 1]  # after the samples that are checked
    result = exact_result(root)
    assert (result.duplicates, result.redone) == (0, 0)
