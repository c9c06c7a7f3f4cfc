"""Processes that die, fork, or take a rank that is not theirs."""

import sys
from contextlib import contextmanager

import pytest

from tests.support.launch import newest, outcome, python, read_report, script
from tests.support.processes import REPOSITORY, cli_process, eventually, json_lines, started
from writer import ResultTimeout, SetupError, Writer

pytestmark = pytest.mark.slow


@contextmanager
def rank_1_held_open(folder):
    with started([sys.executable, *script("held_open", folder, 1)], cwd=REPOSITORY) as process:
        eventually((folder / "logged.json").exists)
        yield process


def write_rank(root, rank):
    with Writer(root, size=6, metrics="mean:value", rank=rank, world_size=2, attempt="a") as writer:
        writer.log(range(rank, 6, 2), value=[1.0] * 3)
    return writer


def let_it_close(process, folder):
    (folder / "close.json").touch()
    assert process.wait(120) == 0


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_rank_that_never_finishes_is_named_and_holds_nobody_up(tmp_path, root, end):
    with rank_1_held_open(tmp_path) as process:
        getattr(process, end)()
        assert process.wait(120) < 0
    writer = write_rank(root, 0)
    done = cli_process("run", root, "--json", "--wait", "1")
    (result,) = json_lines(done)
    assert (done.returncode, result["state"], result["metrics"]) == (3, "waiting", {})
    assert "marker of rank 1 " in result["error"]
    with pytest.raises(ResultTimeout, match="rank 1"):
        writer.result(timeout=0)


def test_a_second_claim_on_a_rank_is_refused_and_spoils_the_attempt(tmp_path, root):
    with rank_1_held_open(tmp_path) as process:
        with pytest.raises(SetupError, match="already claimed rank 1"):
            write_rank(root, 1)
        write_rank(root, 0)  # nothing says which of the two jobs this rank belongs to
        let_it_close(process, tmp_path)
    assert outcome(tmp_path)[::2] == ("failed", None)
    assert "rank 1" in newest(tmp_path).error


def test_a_claim_on_a_finished_attempt_is_refused_and_withdraws_its_result(tmp_path, root):
    with rank_1_held_open(tmp_path) as process:
        write_rank(root, 0)
        let_it_close(process, tmp_path)
    assert outcome(tmp_path) == ("complete", 2, 1)
    with pytest.raises(SetupError, match="each rerun a new attempt="):
        write_rank(root, 1)  # with rank= and attempt=, its peer may have been rank 0
    assert outcome(tmp_path)[::2] == ("failed", None)
    assert "rank 1" in newest(tmp_path).error


def test_a_forked_child_neither_flushes_commits_nor_aborts(tmp_path):
    python(script("forked", tmp_path))
    said = read_report(tmp_path, "forked")
    assert ["forked process" in message for message in said["messages"]] == [True, True]
    files = {file for file in said["files"] if "progress" not in file}
    assert files == {"attempt.json", "rank-00000.start.json"}
    assert outcome(tmp_path) == ("complete", 1, 2)
    assert newest(tmp_path).duplicates == 0
