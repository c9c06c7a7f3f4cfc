"""Any world size, batch size and order of arrival gives the bits that one process gets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aggregator.metrics.registry import all_metrics
from tests.support.jobs import only_result, share_out, write_ranks
from tests.support.slow_mark import some_quick
from writer import Writer

SIZE = 131
TASKS = {"many": "classification", "two": "classification", "tags": "multilabel"}
TASKS |= {"words": "tokens", "value": "regression"}
NAMES = [
    *(
        m.name + "@2" * ("k" in m.options)
        for m in all_metrics()
        if set(m.tasks) & set(TASKS.values())
    ),
    *("mean:loss", "sum:loss"),
]


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 20, SIZE)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    return {
        "many": {
            "logits": normal(SIZE, 37),
            "target": np.arange(SIZE) % 37,
            "weight": rng.random(SIZE),
        },
        "two": {"logits": normal(SIZE), "target": rng.integers(2, size=SIZE)},
        "tags": {"logits": normal(SIZE, 9), "target": rng.integers(2, size=(SIZE, 9))},
        "words": {
            "logits": [normal(length, 5) for length in lengths],
            "target": [rng.integers(5, size=length) for length in lengths],
        },
        "value": {"pred": normal(SIZE, 3), "target": normal(SIZE, 3)},
        "loss": normal(SIZE, 11),
    }


@pytest.fixture(scope="module")
def one_process(columns, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    write_ranks(root, share_out(columns, np.arange(SIZE), 1, SIZE), size=SIZE, task=TASKS)
    result = only_result(root, NAMES)
    assert sum(value is not None for value in result.metrics.values()) > 200
    return result


def pad_tokens(batch):
    """As a collator does: to the batch's longest, so that the padding depends on the batch."""
    words = batch["words"]
    gaps = [max(map(len, words["target"])) - len(target) for target in words["target"]]
    logits = [
        np.pad(one, ((0, gap), (0, 0))) for one, gap in zip(words["logits"], gaps, strict=True)
    ]
    targets = [
        np.pad(t, (0, g), constant_values=-100) for t, g in zip(words["target"], gaps, strict=True)
    ]
    return {**batch, "words": {"logits": np.stack(logits), "target": np.stack(targets)}}


def check_layout(root, columns, expected, world_size, batch_size, seed):
    rng = np.random.default_rng(seed)
    shares = share_out(columns, rng.permutation(SIZE), world_size, batch_size)
    for rank in rng.permutation(world_size):
        with Writer(
            root, size=SIZE, rank=rank, world_size=world_size, attempt="a", task=TASKS
        ) as writer:
            for at in rng.permutation(len(shares[rank])):
                index, batch = shares[rank][at]
                writer.log(index, **pad_tokens(batch))
    result = only_result(root, NAMES)
    assert (result.metrics, result.tables) == (expected.metrics, expected.tables)
    assert result.duplicates == -SIZE % world_size


@pytest.mark.parametrize("world_size", some_quick(range(1, 65), quick=(1, 2, 3, 8, 17)))
def test_every_world_size(root, columns, one_process, world_size):
    check_layout(root, columns, one_process, world_size, batch_size=8, seed=world_size)


@pytest.mark.slow
@settings(max_examples=15)
@given(world_size=st.integers(1, 64), batch_size=st.integers(1, SIZE), seed=st.integers(0, 2**32))
def test_any_batches_in_any_order(
    tmp_path_factory, columns, one_process, world_size, batch_size, seed
):
    check_layout(tmp_path_factory.mktemp("any"), columns, one_process, world_size, batch_size, seed)
