"""Scorers in the commands: in child processes, through kills, and as shards land."""

import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from aggregator import process_pool
from aggregator.custom import isolation
from tests.support import docs, resuming
from tests.support.evaluations import log
from tests.support.jobs import only_result
from tests.support.processes import PROGRAMS, cli, eventually, json_lines, run, started, watching
from writer import Writer

pytestmark = pytest.mark.slow

MODULE = """\
import asyncio, ctypes, os, signal, time
from aggregator import Scorer

def judge(sample):
    with open("calls", "a") as calls:
        print(sample["index"], os.getpid(), file=calls)
    while sample["value"] >= 100 and not os.path.exists("release"):
        time.sleep(0.05)
    if sample["value"] < 0:
        raise ValueError("negative")
    return sample["value"]

def faulty(sample):
    judge(sample)
    faults = {1: lambda: ctypes.string_at(0), 2: lambda: os._exit(0), 3: lambda: time.sleep(600)}
    return faults.get(sample["index"], lambda: 1)()

async def together(sample):
    judge(sample)
    while len(open("calls").readlines()) < 24:
        await asyncio.sleep(0.1)
    if sample["index"] == 1:
        os._exit(3)
    await asyncio.sleep(0.5)
    return 1

def freezes(sample):
    judge(sample)
    while len(open("calls").readlines()) < 2:
        time.sleep(0.05)
    if sample["index"] == 0:
        os.kill(os.getpid(), signal.SIGSTOP)  # as a call does that keeps the interpreter's lock
    while [line.split()[0] for line in open("calls")].count("1") < 2:
        time.sleep(0.05)
    return 1

frozen = Scorer(freezes, concurrency=2, retries=0, timeout=5)
plain = Scorer(judge, retries=0)
pair = Scorer(judge, concurrency=2)
alone = Scorer(faulty, concurrency=2, retries=0, timeout=5)
many = Scorer(together, concurrency=24, retries=0)
"""


@pytest.fixture(autouse=True)
def _module(tmp_path, monkeypatch):
    (tmp_path / "judges.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)


def calls(field=0):
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [int(line.split()[field]) for line in lines]


def result_of(*arguments):
    (line,) = json_lines(cli("run", *arguments, "--json"))
    return line


def log_rank(root, rank, ids, **options):
    with Writer(root, size=4, rank=rank, world_size=2, attempt="a", **options) as writer:
        writer.log(ids, value=np.array(ids, float))


def test_only_the_calls_in_flight_at_a_sigkill_repeat(root):
    log(root, {"value": np.array([1.0] * 6 + [100.0] * 4)}, 10)
    with started([PROGRAMS / "aggregator", "run", root, "-m", "judges:pair"]) as process:
        eventually(lambda: len(calls()) == 8)
        process.kill()
    Path("release").touch()
    assert result_of(root, "-m", "judges:pair")["metrics"] == {"mean:judge": 40.6}
    assert sorted(calls()) == sorted([*range(10), 6, 7])


def test_partial_then_whole_with_output_and_then_the_other_commands(root, tmp_path):
    Path("config.toml").write_text('metrics = ["judges:plain"]')
    flags = ["--config", "config.toml", "--output", tmp_path / "out"]
    log_rank(root, 0, [0, 2])
    assert result_of(root, *flags, "--allow-partial")["metrics"] == {"mean:judge": 1}
    cli("export", root, "--results", "out", "--allow-partial", "--column", "judge", "-o", "a.txt")
    assert Path("a.txt").read_text() == "0.0\n2.0\n"
    log_rank(root, 1, [1, 3])
    before = sorted(root.rglob("*"))
    assert result_of(root, *flags, "--ci", "--resamples", "5")["metrics"] == {"mean:judge": 1.5}
    same = cli("compare", root, root, "--results", "out", "out", "-m", "judges:plain", "--json")
    assert (same.returncode, "mean:judge" in same.stdout) == (0, True)
    assert cli("report", root, "--results", "out", "--by", "judge").returncode == 0
    assert "mean:judge" in Path("report.html").read_text()
    assert (calls(), sorted(root.rglob("*"))) == ([0, 2, 1, 3], before)


def test_a_crash_an_exit_and_a_hang_cost_only_their_own_samples(root):
    log(root, {"value": np.zeros(6)}, 6)
    note = result_of(root, "-m", "judges:alone")["notes"]["mean:faulty"]
    assert "ids 1, 2, 3. At id 1 it crashed with SIGSEGV. At id 2 it ended" in note
    assert "At id 3 it did not finish in 5 s" in note
    assert sorted(calls()) == list(range(6))


def test_many_calls_share_a_few_processes_and_a_crash_is_laid_to_its_sample(root):
    log(root, {"value": np.zeros(24)}, 24)
    note = result_of(root, "-m", "judges:many")["notes"]["mean:together"]
    assert "no verdict for id 1. At id 1 it ended its process with status 3." in note
    assert len(set(calls(1)[:24])) == 8
    assert sum(count - 1 for count in Counter(calls()).values()) <= 3


def test_a_call_that_freezes_a_shared_process_costs_its_neighbour_no_try(root, monkeypatch):
    for module in (process_pool, isolation):
        monkeypatch.setattr(module, "SHARED_PROCESSES", 1)
    monkeypatch.setattr(process_pool, "_PING_SECONDS", 0.1)
    log(root, {"value": np.zeros(2)}, 2, world_size=1)
    note = result_of(root, "-m", "judges:frozen")["notes"]["mean:freezes"]
    assert "no verdict for id 0. At id 0 it did not finish in 5 s" in note


def test_watch_starts_as_shards_land_and_stops_on_sigterm(root):
    log_rank(root, 0, [0, 2])
    with watching(root, "-m", "judges:pair") as daemon:
        eventually(lambda: len(calls()) == 2)
        log_rank(root, 1, [1, 3, 0])
        assert daemon.next()["metrics"] == {"mean:judge": 1.5}
        assert sorted(calls()) == [0, 1, 2, 3]

        resuming.run(root, batches=1, size=8, step=1)
        eventually(lambda: len(calls()) == 8)
        resuming.run(root, size=8, step=1)
        assert daemon.next()["metrics"] == {"mean:value": 17.5, "mean:judge": 17.5}
        assert sorted(calls()[4:]) == list(range(8))

        log(root, {"value": np.array([100.0])}, 1, step=2, world_size=1)
        eventually(lambda: len(calls()) == 13)
        log(root, {"value": np.array([-1.0])}, 1, step=3, world_size=1)
        assert "ValueError: negative" in daemon.next()["notes"]["mean:judge"]
        tries = len(calls())
        (root / "eval/3/a/predictions.parquet").unlink()
        eventually((root / "eval/3/a/predictions.parquet").exists)
        assert len(calls()) == tries

        daemon.send_signal(signal.SIGTERM)
        assert (daemon.wait(60), "Traceback" in daemon.stderr.read()) == (0, False)
    assert daemon.pid not in calls(1)
    assert not (root / "eval/2/a/metrics.json").exists()


def edit_the_judge():
    Path("judges.py").write_text(
        MODULE.replace('return sample["value"]', 'return 2 * sample["value"]')
    )


def test_an_edited_scorer_of_a_config_is_run_again_after_one_line(root):
    def scored():
        done = run([PROGRAMS / "aggregator", "run", root, "--config", "config.toml", "--json"])
        return json_lines(done)[0]["metrics"], len(calls()), done.stderr.splitlines()

    Path("config.toml").write_text('metrics = ["judges:plain"]')
    log(root, {"value": np.arange(5.0)}, 5)
    assert scored() == ({"mean:judge": 2}, 5, [])
    Path("judges.py").write_text(f"# A remark.\n{MODULE.replace('retries=0', 'retries=1')}")
    assert scored() == ({"mean:judge": 2}, 5, [])
    edit_the_judge()
    metrics, count, (line,) = scored()
    assert (metrics, count, "again takes 5 calls." in line) == ({"mean:judge": 4}, 10, True)


JOB = """\
import sys
from aggregator import Scorer
from writer import Writer

LIMIT = int(sys.argv[1])

def above(sample):
    with open("calls", "a") as calls:
        print(sample["index"], file=calls)
    return sample["value"] > LIMIT

with Writer("evals", size=4, metrics=[Scorer(above)], aggregate=True) as writer:
    writer.log([0, 1, 2, 3], value=[0, 1, 2, 3])
print("got", writer.result(120).metrics["mean:above"])
"""


def test_a_jobs_scorer_is_known_by_the_values_that_it_had_there():
    Path("job.py").write_text(JOB)
    for limit, mean, count in ((0, 0.75, 4), (2, 0.25, 8), (2, 0.25, 8)):
        done = run([sys.executable, "job.py", str(limit)])
        assert (f"got {mean}" in done.stdout, len(calls())) == (True, count)


def test_two_versions_of_a_scorer_are_not_subtracted(root):
    def compared(other="b", *flags):
        done = cli("compare", root / "a", root / other, "--json", "--resamples", "5", *flags)
        return done.returncode, *json_lines(done)

    for side, last in (("a", 4.0), ("b", 4.0), ("c", 9.0)):
        log(root / side, {"value": np.array([0, 1, 2, 3, last])}, 5)
        result_of(root / side, "-m", "judges:plain")
        edit_the_judge()
    status, found = compared()
    assert (status, found["verdict"], found["different_predictions"]) == (0, "identical", 0)
    assert found["metrics"]["mean:judge"] == {"a": 2, "b": 4, "difference": None, "interval": None}
    why = found["not_compared"]["mean:judge"]
    assert re.match(r"A was judged by version \w+ of the scorer 'judge' and B by version", why)
    text = cli("compare", root / "a", root / "b").stdout
    assert (why in text, "weights" in text) == (True, False)
    assert compared("c", "--tolerance", "100")[0] == 1

    result_of(root / "a", "-m", "judges:plain")
    status, found = compared("c", "--tolerance", "100")
    assert (status, found["metrics"]["mean:judge"]["difference"]) == (0, 2)
    assert found["not_compared"] == {}


def test_in_a_bucket(server):
    log("s3://evals/run", {"value": np.arange(5.0)}, 5)
    assert result_of("s3://evals/run", "-m", "judges:plain")["metrics"] == {"mean:judge": 2}
    assert result_of("s3://evals/run", "-m", "judges:plain,sum:judge")["metrics"]["sum:judge"] == 10
    assert calls() == list(range(5))
    assert only_result("s3://evals/run").to_pandas()["judge"].tolist() == list(range(5))


def test_the_example_in_the_docs():
    code, command = (one.code for one in docs.BLOCKS if one.heading == "pass@k with unit tests")
    Path("my_scorers.py").write_text(code)
    right, wrong = "def f(x): return x + 1", "def f(x): return x"
    with Writer("evals", size=2, draws=3) as writer:
        programs = [right, wrong, wrong, right, right, "raise SystemExit(1)"]
        tests = ["assert f(1) == 2"] * 6
        writer.log([0, 0, 0, 1, 1, 1], draw=[0, 1, 2] * 2, program=programs, tests=tests)
    run(["sh", "-ec", command], env={"PATH": f"{PROGRAMS}:{os.environ['PATH']}"})
    expected = {"pass@1": 1 / 2, "pass@2": 5 / 6, "mean:correct": 1 / 2}
    assert only_result("evals").metrics == pytest.approx(expected)
    docs.check_blocks_were_run(__file__, [code, command])
