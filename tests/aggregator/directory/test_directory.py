"""What can be wrong with a shared directory, and that none of it becomes a number."""

import json
import shutil
import socket

import numpy as np
import pytest

from aggregator import aggregate, history
from aggregator.shards.evaluation import ShardFile
from tests.support.jobs import failure_of, only_result, write_ranks
from writer import EvaluationFailed, SetupError, Writer

RANKS = [[([rank], {"logits": np.array([[1.0, 0.0]]), "target": [rank]})] for rank in range(2)]


@pytest.fixture
def attempt(root):
    write_ranks(root, RANKS, size=2)
    return root / "eval" / "0" / "a"


def flip(data):
    return data[:60] + bytes([data[60] ^ 1]) + data[61:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda d: d[:-1], "is short"),
        (flip, "altered"),
        (lambda d: d + b"x", "altered"),
    ],
)
def test_a_damaged_shard_fails_until_it_is_restored(root, attempt, damage, message):
    (shard,) = attempt.glob("rank-00001.*.parquet")
    data = shard.read_bytes()
    shard.write_bytes(damage(data)) if damage else shard.unlink()
    error = failure_of(root)
    assert f"{shard.name} of rank 1" in error
    assert message in error
    shard.write_bytes(data)
    assert only_result(root).metrics["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"size": 2', b'"size": 1', "checksum does not match"),
        (b"{", b"", "is damaged"),
        (
            b'"format": 1',
            b'"format": 2',
            "format version 2, and this release reads up to version 1",
        ),
    ],
)
def test_a_changed_marker(root, attempt, old, new, message):
    marker = attempt / "rank-00001.marker.json"
    marker.write_bytes(marker.read_bytes().replace(old, new))
    assert message in failure_of(root)


def test_a_marker_from_elsewhere(root, attempt):
    write_ranks(root, RANKS, size=2, step=1)
    for file in (root / "eval" / "1" / "a").glob("rank-00001.*"):
        shutil.copy(file, attempt)
    assert "does not belong there" in failure_of(attempt)


def test_files_that_no_marker_lists_are_ignored(root, attempt):
    (shard,) = attempt.glob("rank-00001.*.parquet")
    shutil.copy(shard, attempt / "rank-00001.abc.000001.parquet")
    for stray in (".DS_Store", "notes.txt", "rank-000001.marker.json"):
        (attempt / stray).write_text("stray")
    result = only_result(root)
    assert (result.samples, result.duplicates) == (2, 0)


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"size": 3}, {}, "size=: rank 0 has 2 and rank 1 has 3"),
        ({"world_size": 3}, {}, "the world size: rank 0 has 2 and rank 1 has 3"),
        ({}, {"extra": [1]}, "the columns"),
        ({}, {"logits": np.zeros((1, 3))}, "the number of classes"),
        ({}, {"logits": np.zeros((1, 2), np.float32)}, "the type of column 'logits'"),
        ({"task": "none"}, {}, "the task"),
    ],
)
def test_ranks_that_disagree(root, options, columns, message):
    for rank, ((index, batch),) in enumerate(RANKS):
        arguments = {"size": 2, "world_size": 2, **(options if rank else {})}
        with Writer(root, rank=rank, attempt="a", **arguments) as writer:
            writer.log(index, **{**batch, **(columns if rank else {})})
    assert f"Ranks disagree on {message}" in failure_of(root)


def test_a_directory_that_is_not_shared(tmp_path, monkeypatch):
    for rank, host in enumerate(["host-a", "host-b"]):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        Writer(tmp_path / host, size=0, rank=rank, world_size=2, attempt="a").close()
    result = only_result(tmp_path / "host-a")
    assert (result.state, result.metrics) == ("waiting", {})
    for part in ("marker of rank 1", "Only host 'host-a'", "not shared"):
        assert part in result.error


def test_an_earlier_run_never_completes_or_stands_for_a_new_one(root):
    old = [[([n], {"pred": [1], "target": [1]})] for n in range(4)]
    write_ranks(root, old, size=4, attempt="z-old")
    assert only_result(root).metrics["accuracy"] == 1
    for rank, state in enumerate(["waiting", "complete"]):
        with Writer(root, size=4, rank=rank, world_size=2, attempt="new") as writer:
            writer.log([rank, rank + 2], pred=[1 - rank, 0], target=[1, 1])
        assert only_result(root).state == state
    assert only_result(root).metrics["accuracy"] == 0.25
    assert only_result(root / "eval" / "0" / "z-old").state == "superseded"


def test_attempts_that_tie_are_both_shown(root, attempt, tmp_path):
    write_ranks(tmp_path / "other", RANKS, size=2, attempt="b")
    shutil.copytree(tmp_path / "other", root, dirs_exist_ok=True)
    results = aggregate(root)
    assert [(result.attempt, result.state) for result in results] == [
        ("a", "complete"),
        ("b", "complete"),
    ]
    assert "separate jobs are sharing this root" in results[0].notes["attempt"]


def test_any_level_of_a_folder_of_roots(root):
    for run, name, step in [("7", "val/coco", 10), ("7", "val/coco", 9), ("a [b] é", "..", -1)]:
        write_ranks(root / run, RANKS, size=2, name=name, step=step)
    write_ranks(root / "broken", RANKS, size=3)

    def found(directory):
        return [(r.run, r.name, r.step, r.state) for r in aggregate(directory)]

    coco = [("7", "val/coco", 9, "complete"), ("7", "val/coco", 10, "complete")]
    assert found(root) == [
        *coco,
        ("a [b] é", "..", -1, "complete"),
        ("broken", "eval", 0, "failed"),
    ]
    assert found(root / "7") == found(root / "7" / "val%2Fcoco") == coco
    assert (
        found(root / "7" / "val%2Fcoco" / "9")
        == found(root / "7" / "val%2Fcoco" / "9" / "a")
        == coco[:1]
    )
    frame = history(root)
    assert frame[["step", "accuracy"]].to_numpy().tolist() == [[9, 0.5], [10, 0.5], [-1, 0.5]]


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
    assert only_result(root) == before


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


def test_a_second_program_under_one_job_token_spoils_the_attempt(root, monkeypatch):
    monkeypatch.setattr("writer.api.next_attempt", lambda *_: "token-1")
    write_ranks(root, RANKS, size=2, attempt=None)
    with pytest.raises(SetupError, match="its own torchrun or srun"):
        write_ranks(root, RANKS, size=2, attempt=None)
    assert "A second process claimed rank 0" in failure_of(root)
