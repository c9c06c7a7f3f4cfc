"""Which attempts are found under a directory, and which of them counts."""

import shutil
import socket

from aggregator import aggregate, history
from tests.support.jobs import only_result, write_ranks
from tests.support.two_ranks import RANKS
from writer import Writer


def test_a_directory_that_is_not_shared(tmp_path, monkeypatch):
    for rank, host in enumerate(["host-a", "host-b"]):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        Writer(tmp_path / host, size=0, rank=rank, world_size=2, attempt="a").close()
    result = only_result(tmp_path / "host-a")
    assert (result.state, result.metrics) == ("waiting", {})
    for part in ("marker of rank 1", "Only host 'host-a'", "directory is shared"):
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


def test_attempts_that_tie_are_both_shown(root, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 0)
    write_ranks(root, RANKS, size=2, attempt="a")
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
