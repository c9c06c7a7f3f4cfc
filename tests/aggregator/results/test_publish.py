"""A published result is kept, added to, and made again if it is damaged."""

import json

import pytest

from aggregator.shards.shard_file import ShardFile
from tests.support.jobs import failure_of, only_result, write_ranks
from tests.support.two_ranks import RANKS, flip
from writer import EvaluationFailed


def test_finished_work_is_not_redone_even_in_a_moved_root(root, attempt, monkeypatch):
    before = only_result(root)
    moved = root.rename(root.with_name("moved"))
    monkeypatch.setattr(ShardFile, "read", None)
    after = only_result(moved)
    assert after.metrics == before.metrics
    assert len(after.to_pandas()) == 2


def test_scoring_again_adds_to_the_result(root):
    write_ranks(root, RANKS, size=2, metrics=["accuracy"])
    assert list(only_result(root, "brier").metrics) == ["accuracy", "brier"]
    assert list(only_result(root, "f1_macro").metrics) == ["accuracy", "brier", "f1_macro"]


def test_a_failed_rescoring_keeps_the_published_numbers(root, attempt):
    before = only_result(root)
    next(attempt.glob("rank-00001.*.parquet")).unlink()
    assert "is missing" in failure_of(root, ["brier"])
    after = only_result(root)
    assert "went missing" in after.notes.pop("shards")
    assert after == before


def test_damaged_results_are_made_again(root, attempt):
    before = only_result(root)
    metrics = attempt / "metrics.json"
    metrics.write_text(metrics.read_text().replace('"accuracy":0.5', '"accuracy":0.9'))
    assert only_result(root) == before
    assert json.loads(metrics.read_text())["metrics"] == before.metrics
    merged = attempt / "predictions.parquet"
    merged.write_bytes(flip(merged.read_bytes()))
    with pytest.raises(EvaluationFailed, match="missing or altered"):
        before.to_pandas()
    merged.unlink()
    assert len(only_result(root).to_pandas()) == 2
