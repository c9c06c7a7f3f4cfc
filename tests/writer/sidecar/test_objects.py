import json
import sys

import pytest

from aggregator import aggregate
from tests.support.processes import REPOSITORY, cli, json_lines, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    command = [sys.executable, "-m", "tests.writer.sidecar.objects_job", folder / "evals"]
    shown = json_lines(run(command, cwd=REPOSITORY))
    return json.loads((folder / "seen.json").read_text()), shown, folder / "evals"


def test_functions_and_objects_from_main_are_computed_where_they_were_named(job):
    seen, _, _ = job
    assert seen["forms"] == {"accuracy": 44, "total/pred": 3, "f1": 0.5, "two_parts": 0.75}
    assert seen["plain"] == {"accuracy": 0.5}


def test_the_jobs_aggregator_slices_them_too(job):
    _, shown, _ = job
    forms = [one for one in shown if (one["name"], one["step"]) == ("forms", 0)][-1]
    assert [part["metrics"]["accuracy"] for part in forms["slices"]["half"]] == [42, 42]


@pytest.mark.parametrize("case", ["first", "first, resumable"])
def test_another_aggregator_leaves_the_name_free_and_the_job_waits_for_its_own(job, case):
    found = job[0][case]
    mcc = pytest.approx(1 / 3)
    assert found["other"] == {"mcc": mcc}
    assert "accuracy" in found["notes"][0]
    assert found["notes"][1] is None
    assert "the job's own has not yet added" in found["early"]
    assert found["own"] == {"mcc": mcc, "accuracy": 44}


def test_a_value_that_another_aggregator_wrote_over_comes_back(job):
    assert job[0]["overwritten"] == {"accuracy": 44}


@pytest.mark.parametrize("flags", [[], ["--metrics", "accuracy"]])
def test_a_later_run_keeps_the_jobs_value(job, flags):
    (result,) = json_lines(cli("run", job[2] / "first", "--json", *flags))
    assert result["metrics"] == job[0]["first"]["own"]
    assert aggregate(job[2] / "first")[0].metrics == result["metrics"]


def test_a_crash_or_a_hang_costs_only_that_metric(job):
    seen, _, _ = job
    assert seen["faulty"]["metrics"] == {"crash": None, "unloadable": None, "good": 0.5}
    assert "SIGABRT" in seen["faulty"]["notes"]["crash"]
    assert "cannot be unpickled" in seen["faulty"]["notes"]["unloadable"]
    assert seen["hang"] == {"hang": None, "good": 0.5}


def test_epochs_share_children_unless_the_object_changes(job):
    seen, _, _ = job
    assert seen["aggregators"] == 1
    assert len(set(seen["steady"])) <= 2  # slicing one epoch may overlap with scoring the next
    assert seen["changing"] == [0, 1]


def test_a_complete_resumable_evaluation_takes_the_corrected_function(job):
    assert job[0]["corrected"] == [None, 44]


def test_a_typo_stops_the_loop(job):
    assert "Did you mean 'accuracy'" in job[0]["typo"]


def test_a_scorer_starts_as_shards_land_and_an_object_takes_a_group(job):
    metrics = {"mean:grade": 199.5, "Total(group=half, pool=vote)/pred": 2}
    assert job[0]["judged"] == [metrics, True, 400]
