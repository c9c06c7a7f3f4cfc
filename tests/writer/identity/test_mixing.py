"""Two evaluations are never mixed in silence. Model A gives every sample 1, and model B 2."""

import sys
from contextlib import ExitStack

import pytest

from aggregator import aggregate, history
from aggregator.api import run_once
from aggregator.settings import Settings
from tests.support.launch import (
    GLOO,
    free_port,
    newest,
    one_node,
    outcome,
    python,
    read_report,
    script,
)
from tests.support.launches import steps_with_samples
from tests.support.processes import (
    PROGRAMS,
    REPOSITORY,
    cli,
    eventually,
    json_lines,
    run,
    started,
    torchrun,
)
from tests.support.versions import needs
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow

SRUN = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "2"}
STALE_FILE = pytest.param({"FILE_RENDEZVOUS": "1"}, marks=needs("torch", "2.8", "lazy gloo"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drifting")
    one_node(3, *script("drifting", folder))
    return folder


def every_attempt(folder, name):
    return run_once(Folder.at(folder / "evals" / name), Settings())


@pytest.mark.parametrize("name", ["no step", "skip"])
def test_a_second_open_with_no_model_is_refused_and_withdraws_the_first(job, name):
    (result,) = every_attempt(job, name)
    assert (result.state, result.metrics) == ("failed", {})
    assert "This step was opened twice" in result.error
    assert len(list(job.glob(f"evals/{name}/0/*/*.parquet"))) == 3
    said = read_report(job, "rank-0")[name]
    for refusal in said[1:] if name == "no step" else [said]:
        assert all(word in refusal for word in ("refused", "step=", "name=", "model="))


def test_a_rank_that_skips_or_retries_alone_is_told_by_its_weights(job):
    mixed, _ = every_attempt(job, "skip with a model")
    _, *behind, alone = every_attempt(job, "lone retry")
    for result in (mixed, *behind):
        assert result.metrics == {}
        assert "Ranks 0 and 1 evaluated different weights: they differ in 'weight'" in result.error
    assert f"Rank 0 did open the attempt {behind[-1].attempt!r}" in alone.error


def test_a_model_on_one_rank_only_gets_no_number(job):
    assert "Rank 0 passed model= and rank 1 did not" in newest(job, "model on one rank").error


IN_STEP = ["agreed", "raw and ema", "given ids", "some ranks", "late open", "after the group"]


@pytest.mark.parametrize("name", [*IN_STEP, "replaced"])
def test_ranks_that_are_in_step_get_their_number_and_no_note(job, name):
    results = every_attempt(job, name)
    assert (results[-1].state, results[-1].metrics) == ("complete", {"mean:value": 2})
    assert all(result.has_numbers for result in results[1:])
    assert [result.notes for result in results] == [{}] * len(results)


def test_the_result_has_the_weights(job):
    raw, ema = every_attempt(job, "raw and ema")
    assert raw.weights != ema.weights == newest(job, "agreed").weights
    assert (len(ema.weights), newest(job, "late open").weights) == (16, None)


def test_meta_decides_nothing(job):
    result = newest(job, "meta")
    assert result.metrics == {"mean:value": 2}
    assert "meta differs in 'host', 'when'. The result has that of rank 0" in result.notes["meta"]


def test_a_rerun_that_fills_a_gap_gets_no_number_and_a_finished_run_keeps_its(tmp_path):
    for number in (1, 2):
        one_node(2, *script("rerun", tmp_path, number))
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
    # The node has the first job's token still, so nothing shows which ranks were its peers.
    assert "A second process claimed rank 1" in newest(tmp_path, "whole").error
    assert "different weights" in newest(tmp_path, "gap").error


@pytest.mark.parametrize("env", [SRUN, STALE_FILE], ids=["srun", "stale file"])
def test_two_programs_with_one_token(tmp_path, env):
    python(script("one_model", tmp_path, 1, "eval"), RANK="0", **env)
    python(script("one_model", tmp_path, 2, "eval"), RANK="1", **env)
    assert "different weights" in newest(tmp_path).error
    python(script("one_model", tmp_path, 2, "eval"), RANK="0", **env)
    assert "A second process claimed rank 0" in newest(tmp_path).error


@needs("torch", "2.5", "shared store under the c10d rendezvous")
def test_five_epochs_and_then_two_into_one_root(tmp_path, root):
    def train(*curve):
        done = torchrun(2, *script("training", tmp_path, *curve), cwd=REPOSITORY)
        return [line["metrics"]["accuracy"] for line in json_lines(done)], done.stderr

    assert train(10, 60, 92, 94, 93)[0] == [0.1, 0.6, 0.92, 0.94, 0.93]
    printed, said = train(30, 49)
    assert (printed, said.count("supersedes the finished")) == ([0.3, 0.49], 2)
    assert list(history(root)["accuracy"]) == [0.3, 0.49]
    assert cli("run", root, "--require", "accuracy>=0.9").returncode == 4
    assert (steps_with_samples(root), len(list(root.rglob("metrics.json")))) == ([0, 1], 7)
    assert [len(result.to_pandas()) for result in aggregate(root)] == [100, 100]


ONLY_RANK_0 = """
import sys
from writer import Writer
with Writer(sys.argv[1], size=1, aggregate=True) as writer:
    writer.log([0], value=[1.0])
writer.result(timeout=1)
"""


def test_a_rank_that_evaluates_alone_is_offered_a_world_of_one(root):
    # The job's aggregator would wait 90 s for rank 1, which is past this limit.
    command, env = [sys.executable, "-c", ONLY_RANK_0, root], {"RANK": "0", **SRUN}
    done = run(command, env=env, check=False, timeout=75)
    assert "If only rank 0 evaluates, pass rank=0, world_size=1" in done.stderr
