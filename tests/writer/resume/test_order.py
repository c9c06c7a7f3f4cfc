"""The order in which samples are handed out."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.support.resuming import join, log_squares, run
from writer.format.resumable import order as order_module
from writer.format.resumable.order import Order


def batches_of(order):
    return [list(order.positions(number)) for number in range(order.count)]


def test_every_evaluation_of_the_same_ids_has_one_order_which_is_not_the_datas(root):
    first = run(root / "a", size=42)
    assert run(root / "b", size=42, resume="another model") == first
    assert first != sorted(first) == list(range(42))


def test_the_order_is_the_same_in_every_release():
    # Workers of two releases would otherwise claim different batches under one name.
    assert batches_of(Order(range(9), "seed", 2)) == [[6, 7], [2, 3], [4, 5], [0, 1], [8]]
    assert batches_of(Order(range(5), "seed", 2, shuffle=True)) == [[3, 2], [0, 1], [4]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("most_shuffled", [65_536, 1000], ids=["by batches", "by groups"])
def test_the_first_tenth_is_a_fair_sample_of_sorted_data(monkeypatch, shuffle, most_shuffled):
    monkeypatch.setattr(order_module, "_MOST_SHUFFLED", most_shuffled)
    size, errors = 12_001, []
    for seed in range(30):
        order = Order(range(size), str(seed), 4, shuffle=shuffle)
        early = [at for number in range(order.count // 10) for at in order.positions(number)]
        errors.append(np.mean(early) / size - 0.5)
    assert sorted(np.concatenate(batches_of(order))) == list(range(size))
    units = len(early) if shuffle else min(most_shuffled, order.count) / 10
    standard_error = np.sqrt(0.9 / 12 / units)
    assert abs(np.mean(errors)) < 3 * standard_error / np.sqrt(len(errors))
    assert 0.6 < np.std(errors) / standard_error < 1.4


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("own", [None, [[3, 0], [1], [2, 4, 5], *([n] for n in range(6, 23))]])
def test_the_unfinished_batches_are_those_with_a_marked_sample(monkeypatch, shuffle, own):
    monkeypatch.setattr(order_module, "_MOST_SHUFFLED", 4)
    order = Order(range(23), "seed", 2, shuffle=shuffle, batches=own)
    for marks in np.random.default_rng(0).random((20, 23)) < 0.2:
        expected = [n for n, batch in enumerate(batches_of(order)) if marks[batch].any()]
        assert order.with_any(marks).tolist() == expected


def test_a_loader_that_shuffles_has_its_samples_shuffled_alike_in_every_evaluation(root):
    def batches(resume, shuffle):
        found = []
        with join(root / resume, 40, resume) as writer:
            for index, batch in writer.remaining(DataLoader(range(40), 4, shuffle=shuffle)):
                assert index.tolist() == batch.tolist()
                found.append(index.tolist())
                log_squares(writer, found[-1])
        return found

    shuffled, neighbours = batches("a", True), [list(range(n, n + 4)) for n in range(0, 40, 4)]
    assert batches("b", True) == shuffled
    assert sorted(np.concatenate(shuffled)) == list(range(40))
    assert not any(sorted(batch) in neighbours for batch in shuffled)
    assert sorted(batches("c", False)) == neighbours
