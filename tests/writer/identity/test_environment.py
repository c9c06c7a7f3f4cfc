"""Launchers that the writer knows only by their variables, and no launcher at all."""

import pytest

from tests.support.launch import attempts, outcome, python, script

pytestmark = pytest.mark.slow

SRUN = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
RANK_0_OF_2 = {"RANK": "0", "WORLD_SIZE": "2"}


def test_each_run_of_a_plain_process_is_a_new_attempt(tmp_path):
    for value in (1, 2):
        python(script("plain", tmp_path, value))
        assert len(attempts(tmp_path)) == value
        assert outcome(tmp_path) == ("complete", 1, value)


def test_each_slurm_job_step_and_requeue_is_a_new_attempt(tmp_path):
    changes = [{}, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "72"}]
    changes.append({"SLURM_RESTART_COUNT": "1", "SLURM_STEP_LAUNCHER_PORT": "40001"})
    for value, change in enumerate(changes, 1):
        for rank in "01":
            python(script("plain", tmp_path, value), RANK=rank, WORLD_SIZE="2", **SRUN | change)
        assert len(attempts(tmp_path)) == value
        assert outcome(tmp_path) == ("complete", 2, value)


def test_one_slurm_task_in_a_larger_allocation_evaluates_alone(tmp_path):
    python(script("plain", tmp_path), **SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "8"})
    assert outcome(tmp_path) == ("complete", 1, 1)


REFUSALS = {
    "slurm tasks": (SRUN, "one of 2 Slurm tasks, with no rank"),
    "mpi": ({"OMPI_COMM_WORLD_SIZE": "4"}, "one of 4 MPI processes, with no rank"),
    "half set": ({"WORLD_SIZE": "2"}, "Only one of RANK and WORLD_SIZE"),
    "not a number": ({"RANK": "$SLURM_PROCID", "WORLD_SIZE": "2"}, "RANK='$SLURM_PROCID'"),
    "no token": (RANK_0_OF_2, "pass attempt="),
    "run id alone": (RANK_0_OF_2 | {"TORCHELASTIC_RUN_ID": "none"}, "nothing safe"),
    "sbatch without srun": (RANK_0_OF_2 | {"SLURM_JOB_ID": "71"}, "nothing safe"),
    "shell in a step": (RANK_0_OF_2 | SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, "nothing safe"),
    "torchrun in a step, with no store": (
        RANK_0_OF_2 | SRUN | {"TORCHELASTIC_RESTART_COUNT": "0"},
        "torchrun is not sharing its store",
    ),
}


@pytest.mark.parametrize(("env", "expected"), REFUSALS.values(), ids=REFUSALS)
def test_an_unknown_rank_or_attempt_is_refused_before_anything_is_written(tmp_path, env, expected):
    said = python(script("plain", tmp_path), **env)
    assert said.startswith("refused")
    assert expected in said
    assert not (tmp_path / "evals").exists()


@pytest.mark.fresh
def test_writing_imports_neither_torch_nor_the_aggregator(tmp_path):
    code = "import sys, tests.writer.identity.scripts.plain; print(*sys.modules)"
    modules = set(python(["-c", code, tmp_path]).split())
    assert {"writer", "torch", "aggregator"} & modules == {"writer"}
    assert outcome(tmp_path) == ("complete", 1, 1)
