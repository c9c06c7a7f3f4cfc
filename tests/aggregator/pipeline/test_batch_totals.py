"""Values that are logged once for a batch, with `Mean` and `Sum`."""

import numpy as np
import pytest
import torch

from tests.support.jobs import only_result, write_ranks
from writer import Mean, Sum, Writer


def test_batch_values_over_uneven_ranks(root):
    def batch(ids, loss, tokens):
        losses = Mean({"box": torch.tensor(loss), "deep": {"mask": 2 * loss}})
        return ids, {
            "loss": losses,
            "nll": Mean(loss, weight=torch.tensor(tokens)),
            "n": Sum(tokens),
        }

    write_ranks(
        root, [[batch([0, 1, 2], 1.0, 1), batch([3], 5.0, 0)], [batch([4], 2.0, 3)]], size=5
    )
    result = only_result(root)
    assert result.metrics == {
        "mean:loss/box": 2,
        "mean:loss/deep/mask": 4,
        "mean:nll": 1.75,
        "sum:n": 4,
    }
    assert result.notes == {}


def test_a_batch_value_is_null_only_if_a_repeat_shares_its_batch(root):
    first = [([0, 1], {"loss": Mean(1.0)})]
    write_ranks(
        root / "apart", [first, [([2], {"loss": Mean(4.0)}), ([0], {"loss": Mean(9.0)})]], size=3
    )
    apart = only_result(root / "apart")
    assert (apart.metrics, apart.notes) == ({"mean:loss": 2.0}, {})
    write_ranks(root / "mixed", [first, [([2, 0], {"loss": Mean(4.0)})]], size=3)
    mixed = only_result(root / "mixed")
    assert mixed.metrics == {"mean:loss": None}
    assert mixed.notes["mean:loss"].startswith("1 of 2 batches are partly repeats")


@pytest.mark.parametrize(("redone", "total"), [([[2, 3], [4]], 10), ([[1, 2], [3, 4]], None)])
def test_workers_that_redo_samples_must_have_had_the_same_batches(root, redone, total):
    options = {"size": 5, "resume": "key"}
    with Writer(root, **options) as first, Writer(root, **options) as second:
        for writer, batches in ((first, [[0, 1], [2, 3]]), (second, redone)):
            for ids in batches:
                writer.log(ids, ids=Sum(sum(ids)), each=ids)
    metrics = only_result(root, "sum:each").metrics
    assert (metrics["sum:ids"], metrics["sum:each"]) == (total, 10)


def test_a_mean_over_no_tokens_has_no_say(root):
    batches = [([0], {"nll": Mean(np.nan, weight=0)}), ([1], {"nll": Mean(3.0, weight=2)})]
    write_ranks(root, [batches], size=2)
    assert only_result(root).metrics == {"mean:nll": 3.0}


def test_a_mean_that_is_nan_is_offered_a_weight(root):
    write_ranks(root, [[([0], {"nll": Mean(np.nan)}), ([1], {"nll": Mean(3.0)})]], size=2)
    note = only_result(root).notes["mean:nll"]
    assert all(words in note for words in ("1 of 2 batches", "weight=", "a batch of its own"))
