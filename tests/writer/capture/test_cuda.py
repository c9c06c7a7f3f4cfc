"""Tensors on a GPU. The same bodies run on the CPU, and on a stand-in whose copies arrive late."""

import weakref

import numpy as np
import pytest
import torch

from tests.support.devices import NEEDS_CUDA, no_synchronisation
from tests.support.jobs import only_result
from writer import Mean, Sum, Writer


def on_cuda(test):
    for mark in NEEDS_CUDA:
        test = mark(test)
    return test


def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    return [plain(inner) for inner in value] if isinstance(value, list | np.ndarray) else value


def read_back(root, column):
    return plain(list(only_result(root).to_pandas()[column]))


COLUMNS = {
    "dense": (lambda put: put([[1.5, 2], [3, 4]]), [[1.5, 2], [3, 4]]),
    "transposed": (lambda put: put([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
    "with grad": (lambda put: put([1.0, 2.0], requires_grad=True) * 2, [2, 4]),
    "bool": (lambda put: put([True, False]), [True, False]),
    "bfloat16": (lambda put: put([1.0078125, 131072], dtype=torch.bfloat16), [1.0078125, 131072]),
    "scalars": (lambda put: [put(1.5), put(2.5)], [1.5, 2.5]),
    "ragged": (lambda put: [put([[1, 2]]), put([[3, 4], [5, 6]])], [[[1, 2]], [[3, 4], [5, 6]]]),
    "ragged and empty": (lambda put: [put([1, 2])[:0], put([3])], [[], [3]]),
    "dicts": (
        lambda put: [{"scores": put([0.5]), "n": put(1)}, {"scores": put([1.0, 2]), "n": put(2)}],
        [{"scores": [0.5], "n": 1}, {"scores": [1, 2], "n": 2}],
    ),
}


@pytest.mark.parametrize(("make", "expected"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_logged_without_waiting(root, put, make, expected):
    index, values = put([4, 7]), make(put)
    with Writer(root, size=2) as writer, no_synchronisation(index):
        writer.log(index, value=values)
    assert read_back(root, "index") == [4, 7]
    assert read_back(root, "value") == expected


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda put: put([[1, 5], [2, 3]]), [(1, 5), (2, 3)]),
        (lambda put: [put(4), put(7)], [4, 7]),
    ],
    ids=["pairs", "scalars"],
)
def test_an_index_is_logged_without_waiting(root, put, make, expected):
    index, values = make(put), put([1.0, 2.0])
    with Writer(root, size=2) as writer, no_synchronisation(values):
        writer.log(index, value=values)
    assert read_back(root, "index") == expected


def test_batch_values_are_logged_without_waiting(root, put):
    batches = [(put([0, 1]), put(2.0), put(1)), (put([2]), put([6.0]), put(3))]
    with Writer(root, size=3) as writer, no_synchronisation(batches[0][0]):
        for index, loss, tokens in batches:
            writer.log(index, loss=Mean(loss, weight=tokens), tokens=Sum(tokens))
    metrics = only_result(root).metrics
    assert (metrics["mean:loss"], metrics["sum:tokens"]) == (5, 4)


def log_from_one_buffer(root, index, values):
    with Writer(root, size=40) as writer, no_synchronisation(index):
        for _ in range(20):
            writer.log(index, value=values)
            index += 2
            values += 20


def test_values_survive_their_buffer_being_overwritten_at_once(root, put):
    log_from_one_buffer(root, put([0, 1]), put([0.0, 10.0]))
    assert read_back(root, "value") == list(range(0, 400, 10))


def test_no_logged_tensor_is_kept(root, put):
    with Writer(root, size=2) as writer:
        tensors = [put([0, 1]), put([1.0, 2.0]), put([3])]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        writer.log(tensors[0], dense=tensors[1], ragged=[tensors[2], tensors[2]])
        assert all(storage() is not None for storage in storages)
        tensors.clear()
        assert all(storage() is None for storage in storages)


@on_cuda
def test_the_guard_catches_a_synchronisation():
    tensor = torch.ones(1, device="cuda")
    with no_synchronisation(tensor), pytest.raises(RuntimeError, match="synchroniz"):
        tensor.item()


@on_cuda
def test_values_made_on_a_side_stream_survive(root):
    with torch.cuda.stream(torch.cuda.Stream()):
        index = torch.arange(2, device="cuda")
        log_from_one_buffer(root, index, index * 10.0)
    assert read_back(root, "value") == list(range(0, 400, 10))


@on_cuda
def test_gpu_memory_does_not_grow_with_the_batches(root):
    before = torch.cuda.memory_allocated()
    with Writer(root, size=20 * 64) as writer:
        for start in range(0, 20 * 64, 64):
            writer.log(range(start, start + 64), value=torch.ones(1000, 64, device="cuda").T)
            assert torch.cuda.memory_allocated() <= before
