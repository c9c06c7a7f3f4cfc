"""Two evaluations are never mixed in silence. Model A gives every sample 1, and model B 2."""

import sys
from contextlib import ExitStack

import pytest
import torch

from aggregator import aggregate, history
from aggregator.api import run_once
from aggregator.settings import Settings
from tests.support.launch import (
    GLOO,
    attempts,
    free_port,
    newest,
    one_node,
    outcome,
    python,
    read_report,
    script,
)
from tests.support.processes import PROGRAMS, REPOSITORY, cli, eventually, started
from tests.support.versions import needs
from writer.format.storage import Folder

pytestmark = pytest.mark.slow

SRUN = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "2"}
RECORDER = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"),
    reason="this torch has no flight recorder for gloo",
)
STALE_FILE = pytest.param({"FILE_RENDEZVOUS": "1"}, marks=needs("torch", "2.8", "lazy gloo"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drifting")
    one_node(3, *script("drifting", folder))
    return folder


def every_attempt(folder, name):
    return run_once(Folder.at(folder / "evals" / name), Settings())


def test_a_rank_that_retries_alone_fails_the_next_evaluation_and_marks_later_ones(job):
    first, second, third, alone = every_attempt(job, "lone retry")
    assert first.metrics == second.metrics == alone.metrics == {}
    assert "Rank 1 left its last Writer of this step unfinished" in second.error
    assert "a name or step of its own, or an attempt=" in second.error
    assert "still an evaluation behind" in third.notes["ranks"]
    assert f"Rank 0 did open the attempt {third.attempt!r}" in alone.error
    assert "not shared" not in alone.error


@RECORDER
@pytest.mark.parametrize("name", ["skip", "skip after sends", "skip in another group"])
def test_a_rank_that_skips_an_evaluation_is_named(job, name):
    mixed, _ = every_attempt(job, name)
    assert "committed before a collective" in mixed.notes["ranks"]
    assert "rank 1 opened after it" in mixed.notes["ranks"]


def test_ranks_that_agree_through_their_store_get_their_number(job):
    _, retried = every_attempt(job, "store")
    assert (retried.state, retried.metrics) == ("complete", {"mean:value": 1})
    assert "through their store" in retried.notes["ranks"]


ORDINARY = ["agreed", "agreed in another group", "all fail", "meta moves on", "pipeline"]
ORDINARY += ["by rank", "by share", "some ranks", "late open", "thread", "after the group"]
ORDINARY += ["replaced"]


@pytest.mark.parametrize("name", ORDINARY)
def test_ranks_that_are_in_step_get_their_number_and_no_note(job, name):
    results = every_attempt(job, name)
    assert (results[-1].state, results[-1].metrics) == ("complete", {"mean:value": 2})
    assert all(result.has_numbers for result in results[1:])
    assert [result.notes for result in results] == [{}] * len(results)


def test_a_rerun_that_fills_a_gap_withdraws_the_result_and_a_finished_run_keeps_its(tmp_path):
    for run in (1, 2):
        one_node(2, *script("rerun", tmp_path, run))
    assert all("claimed rank 0" in said for said in read_report(tmp_path, "run-2-rank-0").values())
    assert outcome(tmp_path, "gap") == ("failed", None, None)
    assert outcome(tmp_path, "whole") == ("complete", 2, 1)
    assert newest(tmp_path, "whole").notes == {}


def test_a_node_that_is_started_again_alone(tmp_path):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as stack:

        def node(rank, value, *names):
            command = [PROGRAMS / "torchrun", "--nnodes=2", f"--node-rank={rank}", *address]
            command += script("one_model", tmp_path, value, *names)
            return stack.enter_context(started(command, {**GLOO, "HOLD": "1"}, cwd=REPOSITORY))

        node(0, 1, "whole", "gap")
        first = node(1, 1, "whole")
        eventually(lambda: len(list(tmp_path.glob("model-1-*.json"))) == 2)
        assert outcome(tmp_path, "whole") == ("complete", 2, 1)
        first.terminate()
        first.wait(60)
        node(1, 2, "whole", "gap")
        eventually((tmp_path / "model-2-rank-1.json").exists)
    assert "already claimed rank 1" in read_report(tmp_path, "model-2-rank-1")["whole"]
    assert outcome(tmp_path, "whole") == ("complete", 2, 1)
    said = newest(tmp_path, "gap").notes["ranks"]
    assert 'On rank 0 meta.model is "1", and on rank 1 it is "2"' in said


@pytest.mark.parametrize("env", [SRUN, STALE_FILE], ids=["srun", "stale file"])
def test_two_programs_with_one_token(tmp_path, env):
    python(script("one_model", tmp_path, 1, "eval"), RANK="0", **env)
    python(script("one_model", tmp_path, 2, "eval"), RANK="1", **env)
    assert "meta.model" in newest(tmp_path).notes["ranks"]
    python(script("one_model", tmp_path, 2, "eval"), RANK="0", **env)
    assert outcome(tmp_path) == ("failed", None, None)


def test_two_programs_in_one_slurm_step_are_told_by_their_names(tmp_path):
    python(script("one_model", tmp_path, 1, "eval"), RANK="0", **SRUN)
    python(script("plain", tmp_path, 2), RANK="1", **SRUN)
    assert "the program is one_model.py, and on rank 1" in newest(tmp_path).notes["ranks"]


def take_turns(folder, turns):
    """Each turn is a job's value and a step. Returns what the jobs wrote to standard error."""
    with ExitStack() as stack:
        jobs = {}
        for value, step in turns:
            if value not in jobs:
                command = [sys.executable, *script("sweep", folder, value)]
                jobs[value] = stack.enter_context(started(command, cwd=REPOSITORY, stdin=-1))
            print(step, file=jobs[value].stdin, flush=True)
            assert jobs[value].stdout.readline()
        return "".join(job.communicate(timeout=60)[1] for job in jobs.values())


TURNS = {
    "back and forth": [(1, 0), (2, 0), (2, 1), (1, 1), (1, 2), (2, 2)],
    "one lags": [(1, 0), (1, 1), (2, 0), (1, 2), (2, 1), (2, 2)],
}


@pytest.mark.parametrize("turns", TURNS.values(), ids=TURNS)
def test_two_jobs_that_share_a_root(tmp_path, root, turns):
    assert "Another job is writing to" in take_turns(tmp_path, turns)
    assert all("ran at the same time" in result.notes["attempt"] for result in aggregate(root))
    with pytest.warns(UserWarning, match="notes on steps 0, 1, 2"):
        history(root)
    assert cli("clean", root).stdout.count("Kept the superseded attempt") == 3
    assert len(list(root.rglob("metrics.json"))) == 6


def test_a_restarted_job_is_not_taken_for_another(tmp_path, root):
    assert take_turns(tmp_path, [(1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]) == ""
    assert [result.notes for result in aggregate(root)] == [{}] * 3
    cli("clean", root)
    assert len(attempts(tmp_path)) == 1


def test_jobs_that_differ_in_a_seed_are_kept_and_restarts_are_not(root):
    program = """
import sys, time
from writer import Writer
for key in ("seed", "lora_rank", "pid", "job_id"):
    meta = {key: int(sys.argv[2]), "opened": time.time()}
    with Writer(sys.argv[1], name=key, size=1, meta=meta) as writer:
        writer.log([0], value=[1.0])
"""
    for value in "12":
        python(["-c", program, str(root), value])
    noted = {result.name for result in aggregate(root) if "attempt" in result.notes}
    assert noted == {"seed", "lora_rank"}
    assert cli("clean", root).stdout.count("Kept the superseded attempt") == 2
