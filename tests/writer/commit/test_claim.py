"""Only one process can write as a rank of an attempt."""

import shutil
import time

import pytest

from tests.support.jobs import failure_of, only_result, write_ranks
from tests.support.two_ranks import RANKS
from writer import EvaluationFailed, SetupError, WriteError, Writer
from writer.commit import second_claim
from writer.format.result import read_published


class Forgetful(dict):
    """Each open is the first of a new process."""

    def setdefault(self, key, default):
        return default


def test_a_second_program_under_one_job_token_spoils_the_attempt(root, monkeypatch):
    monkeypatch.setattr("writer.launch.opens.job_token", lambda: "token")
    monkeypatch.setattr("writer.launch.opens._opens", Forgetful())
    write_ranks(root, RANKS, size=2, attempt=None)
    with pytest.raises(SetupError, match="its own torchrun or srun"):
        write_ranks(root, RANKS, size=2, attempt=None)
    assert "A second process claimed rank 0" in failure_of(root)


def write_rank(root, rank, value, world_size=2, **options):
    with Writer(
        root, size=2, rank=rank, world_size=world_size, attempt="job7", **options
    ) as writer:
        writer.log([rank], x=[value])
    return writer


def test_a_withdrawn_result_reaches_nobody(root):
    write_rank(root, 0, 1.0, meta="A")
    filler = write_rank(root, 1, 2.0, meta="B")
    mixed = only_result(root)
    assert 'On rank 0 meta is "A", and on rank 1 it is "B"' in mixed.notes["ranks"]
    with pytest.raises(SetupError):
        write_rank(root, 0, 2.0, meta="B")
    for read in (filler.poll, filler.result, mixed.to_pandas):  # before any aggregator has looked
        with pytest.raises(EvaluationFailed, match="A second process claimed rank 0"):
            read()
    assert "A second process" in failure_of(root)
    assert read_published(mixed.folder).metrics == {}
    assert not list(root.rglob("predictions.parquet"))


def test_a_rerun_that_began_after_one_rank_and_before_another_had_a_part(root, monkeypatch):
    write_rank(root, 0, 1.0)
    began = time.time()
    monkeypatch.setattr(second_claim, "_process_start_time", lambda: began)
    write_rank(root, 1, 2.0)
    with pytest.raises(SetupError):
        write_rank(root, 0, 2.0)
    assert "A second process" in failure_of(root)


def test_a_finished_run_keeps_its_result_with_a_note_until_every_rank_is_refused(root):
    for rank in range(2):
        write_rank(root, rank, 1.0)
    for rank, notes in enumerate([["attempt"], []]):
        with pytest.raises(SetupError):
            write_rank(root, rank, 2.0)
        result = only_result(root)
        assert (result.metrics, list(result.notes)) == ({"mean:x": 1}, notes)
    with pytest.raises(SetupError, match="finished by a job of world size 2"):
        write_rank(root, 2, 2.0, world_size=3)
    assert only_result(root).metrics == {"mean:x": 1}


def test_a_rank_of_a_deleted_run_cannot_commit_into_the_rerun(root):
    options = {"size": 2, "rank": 1, "world_size": 2, "attempt": "job7"}
    old = Writer(root, **options)
    old.log([1], x=[1.0])
    shutil.rmtree(root)
    write_rank(root, 0, 2.0)
    with Writer(root, **options) as new:
        with pytest.raises(WriteError, match="another process holds it"):
            old.close()
        new.log([1], x=[2.0])
    assert only_result(root).metrics == {"mean:x": 2}


def test_a_rank_of_a_deleted_run_that_commits_first_spoils_the_rerun(root):
    old = Writer(root, size=2, rank=1, world_size=2, attempt="job7")
    old.log([1], x=[1.0])
    shutil.rmtree(root)
    old.close()
    write_rank(root, 0, 2.0)
    with pytest.raises(WriteError, match="another process holds it"):
        write_rank(root, 1, 2.0)
    assert "A second process claimed rank 1" in failure_of(root)
