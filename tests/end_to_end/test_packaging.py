"""Gatherless as a user installs it: in a new environment, with no torch, away from the checkout."""

import email
import json
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from sklearn import metrics

from tests.support.processes import REPOSITORY, json_lines, run

pytestmark = [pytest.mark.slow, pytest.mark.fresh]

RANKS, SAMPLES = 3, 100

RANK_PROGRAM = """
import sys
import numpy as np
from writer import Writer

rank, ranks = map(int, sys.argv[1:])
probs, target = np.load("probs.npy"), np.load("target.npy")
padded = np.resize(np.arange(len(target)), -(-len(target) // ranks) * ranks)
with Writer("evals", size=len(target), rank=rank, world_size=ranks, attempt="one") as writer:
    for index in np.array_split(padded[rank::ranks], 4):
        writer.log(index, probs=probs[index], target=target[index])
"""

FIND_MODULES = """
import json
from importlib.util import find_spec
specs = map(find_spec, ["writer", "aggregator", "torch", "sklearn"])
print(json.dumps({spec.name: spec.origin for spec in specs if spec}))
"""


def build_wheel(folder):
    """`build` makes the wheel from the source archive, so this checks both."""
    run([sys.executable, "-m", "build", "--outdir", folder, REPOSITORY])
    (wheel,) = folder.glob("*.whl")
    return wheel


def check_contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()
        (info,) = {file.split("/")[0] for file in files} - {"writer", "aggregator"}
        metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    assert {"writer/py.typed", "aggregator/py.typed", f"{info}/licenses/LICENSE"} <= set(files)
    requirements = map(Requirement, metadata.get_all("Requires-Dist"))
    assert [str(one.marker) for one in requirements if one.name == "torch"] == ['extra == "torch"']


def install_and_run_job(requirement, folder):
    programs, away = folder / "venv/bin", {"cwd": folder, "env": {"PYTHONPATH": ""}}
    python = programs / "python"
    run([sys.executable, "-m", "venv", "--without-pip", programs.parent])
    pip = [sys.executable, "-m", "pip", "--python", python]
    run([*pip, "install", "--no-compile", requirement], **away)

    modules = json.loads(run([python, "-c", FIND_MODULES], **away).stdout)
    assert set(modules) == {"writer", "aggregator"}
    assert all(origin.startswith(str(programs.parent)) for origin in modules.values()), modules

    random = np.random.default_rng(0)
    probs, target = random.dirichlet(np.ones(4), SAMPLES), random.integers(4, size=SAMPLES)
    np.save(folder / "probs.npy", probs)
    np.save(folder / "target.npy", target)
    commands = [[python, "-c", RANK_PROGRAM, rank, RANKS] for rank in range(RANKS)]
    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(lambda command: run(command, **away), commands))

    expected = {
        "accuracy": metrics.accuracy_score(target, probs.argmax(axis=1)),
        "auroc": metrics.roc_auc_score(target, probs, multi_class="ovr"),
    }
    command = [programs / "aggregator", "run", "evals", "--json", "--metrics", ",".join(expected)]
    (result,) = json_lines(run(command, **away))
    assert (result["world_size"], result["samples"], result["duplicates"]) == (RANKS, SAMPLES, 2)
    assert result["metrics"] == pytest.approx(expected, abs=1e-9)
    predictions = pd.read_parquet(folder / result["predictions"])
    np.testing.assert_array_equal(np.stack(predictions["probs"]), probs)
    shutil.rmtree(programs.parent)  # pytest keeps old folders, and this one is large


def test_the_wheel_runs_a_job_and_has_torch_only_as_an_extra(tmp_path):
    wheel = build_wheel(tmp_path / "dist")
    check_contents(wheel)
    install_and_run_job(wheel, tmp_path)


def test_an_install_from_git_runs_a_job(tmp_path):
    if not (shutil.which("git") and (REPOSITORY / ".git").exists()):
        pytest.skip("needs git, and a checkout")
    head = run(["git", "rev-parse", "HEAD"], cwd=REPOSITORY).stdout.strip()
    install_and_run_job(f"git+{REPOSITORY.resolve().as_uri()}@{head}", tmp_path)
