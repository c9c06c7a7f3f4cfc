"""`writer.result` and `writer.poll`."""

import threading

import pytest

from aggregator import aggregate
from tests.support.jobs import only_result, write_ranks
from tests.support.two_ranks import RIGHT_AND_WRONG
from writer import EvaluationFailed, InputError, ResultTimeout, Writer


def test_result_and_poll(root):
    first, second = write_ranks(root, RIGHT_AND_WRONG, size=2, step=3, meta={"checkpoint": "c.pt"})
    assert first.poll() is None
    with pytest.raises(ResultTimeout, match="no aggregator is running"):
        first.result(timeout=0.05)
    aggregator = threading.Timer(0.1, aggregate, [root])
    aggregator.start()
    result = second.result(timeout=120)
    assert (result.step, result.meta, result.metrics["accuracy"]) == (
        3,
        {"checkpoint": "c.pt"},
        0.5,
    )
    assert result.to_pandas()["pred"].tolist() == [1, 0]
    aggregator.join()
    assert first.poll() == only_result(root)


def test_result_names_a_missing_rank(root):
    with Writer(root, size=2, rank=0, world_size=2, attempt="a") as writer:
        with pytest.raises(InputError, match="has not committed"):
            writer.result()
        writer.log([0], x=[1.0])
    with pytest.raises(ResultTimeout, match="Missing the marker of rank 1"):
        writer.result(timeout=0)


def test_result_of_a_failed_evaluation(root):
    (writer,) = write_ranks(root, RIGHT_AND_WRONG[:1], size=2)
    aggregate(root)
    with pytest.raises(EvaluationFailed, match="Missing ids: 1"):
        writer.result(timeout=60)


def test_result_does_not_wait_for_a_rank_that_aborted(root):
    with pytest.raises(KeyError), Writer(root, size=1, rank=1, world_size=2, attempt="a"):
        raise KeyError("label")
    writer = Writer(root, size=1, rank=0, world_size=2, attempt="a")
    writer.close()
    with pytest.raises(EvaluationFailed, match=r"rank 1 .* KeyError"):
        writer.result(timeout=60)


def test_each_attempt_gets_its_own_result(root):
    (old,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1, attempt=None)
    (new,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=1, attempt=None)
    assert only_result(root).metrics == new.result(0).metrics == {"mean:x": 2.0}
    assert old.result(0).metrics == {"mean:x": 1.0}
