"""The commands run users' code in a child process, where it cannot hurt them."""

import os
import signal
import urllib.request
from pathlib import Path

import pytest

from tests.support.jobs import write_ranks
from tests.support.processes import cli, eventually, json_lines, watching

pytestmark = pytest.mark.slow

MODULE = """\
import ctypes, os, pathlib, re, signal, subprocess, time
import numpy as np
from aggregator import Metric, Undefined

def at_step_1(fault):
    def metric(frame):
        if frame["x"][0] == 1:
            with open("calls", "a") as calls:
                print(os.getpid(), file=calls)
            fault()
        return frame["x"][0]
    return metric

def wait_for_release():
    while not os.path.exists("release"):
        time.sleep(0.05)

hangs = at_step_1(lambda: re.fullmatch("(a*)*b", "a" * 99))  # it never lets go of the GIL

def hangs_with_a_child(frame):
    with open("child", "w") as file:
        print(subprocess.Popen(["sleep", "600"]).pid, file=file)
    return hangs(frame)

kept = []

def leaks(frame):
    kept.append(b"x" * (100 << 20))
    return {"calls": len(kept), "x": frame["x"][0]}

crashes = at_step_1(lambda: ctypes.string_at(0))
exits = at_step_1(lambda: os._exit(0))
waits = at_step_1(wait_for_release)
crashes_early = Metric("crashes_early", lambda *_: ctypes.string_at(0), lambda *_: 1)

def alarmed(frame):
    def give_up(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(1)
    try:
        time.sleep(60)
    except TimeoutError:
        return 7

class Count:
    def __init__(self, value):
        self.value = value

def counts(rows, context):
    return {"count": [Count(x) for x in rows.values("x")]}

def weighted_mean(samples, context):
    again = np.concatenate([rows.array("x") for rows, _ in samples.reread(2)])
    assert again.tolist() == [one.value for one in samples["count"]]
    return np.average(again, weights=samples.weight)

objects = Metric("objects", counts, weighted_mean)
unpicklable = Metric(
    "unpicklable",
    lambda rows, _: {"get": [lambda x=x: x for x in rows.values("x")]},
    lambda samples, _: np.mean([get() for get in samples["get"]]),
)
"""


@pytest.fixture(autouse=True)
def _module(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)


def write_step(root, step):
    write_ranks(root, [[([0], {"x": [float(step)]})]], size=1, step=step)


def calls(folder):
    return (folder / "calls").read_text().split() if (folder / "calls").exists() else []


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hangs", "did not finish in 6 s"),
        ("crashes", "crashed with SIGSEGV"),
        ("exits", "status 0"),
    ],
)
def test_only_that_metric_is_null_and_it_is_not_retried_unasked(root, tmp_path, name, reason):
    for step in range(3):
        write_step(root, step)
    flags = ["-m", f"mine:{name},mean:x", "--metric-timeout", "6"]
    expected = {n: {f"mine:{name}": None if n == 1 else n, "mean:x": n} for n in range(3)}
    for _ in range(2):
        with watching(root, *flags, cwd=tmp_path) as daemon:
            lines = {line["step"]: line for line in (daemon.next() for _ in range(3))}
        assert {step: line["metrics"] for step, line in lines.items()} == expected
        assert reason in lines[1]["notes"][f"mine:{name}"]
    assert cli("run", root / "eval/1", *flags, "--ci", cwd=tmp_path).returncode == 0
    assert len(calls(tmp_path)) == 1
    cli("run", root / "eval/1", *flags, "--recompute", cwd=tmp_path)
    assert len(calls(tmp_path)) == 2


def test_others_are_scored_beside_a_slow_metric(root, tmp_path):
    with watching(root, "-m", "mine:waits", cwd=tmp_path) as daemon:
        write_step(root, 1)
        eventually(lambda: calls(tmp_path))
        write_step(root, 2)
        assert daemon.next()["metrics"] == {"mine:waits": 2}
        (tmp_path / "release").touch()
        assert daemon.next()["metrics"] == {"mine:waits": 1}


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and " Z " not in status.read_text()


def test_sigterm_ends_the_daemon_and_a_hung_metric_and_publishes_nothing(root, tmp_path):
    write_step(root, 1)
    written = set(root.rglob("*"))
    with watching(root, "-m", "mine:hangs", "--port", "0", cwd=tmp_path) as daemon:
        (pid,) = eventually(lambda: calls(tmp_path))
        assert int(pid) not in (daemon.pid, os.getpid())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"{daemon.address}healthz").read() == b"ok\n"
        daemon.send_signal(signal.SIGTERM)
        assert (daemon.wait(60), daemon.stderr.read()) == (0, "")
    eventually(lambda: not is_alive(pid))
    assert set(root.rglob("*")) == written


@pytest.mark.fresh
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_metric_that_holds_the_gil_ends_with_the_daemon(root, tmp_path, number):
    write_step(root, 1)
    with watching(root, "-m", "mine:hangs_with_a_child", cwd=tmp_path) as daemon:
        pids = [*eventually(lambda: calls(tmp_path)), (tmp_path / "child").read_text().strip()]
        assert all(map(is_alive, pids))
        daemon.send_signal(number)
        eventually(lambda: not any(map(is_alive, pids)))


def test_a_process_that_leaks_is_replaced(root, tmp_path):
    with watching(root, "-m", "mine:leaks", cwd=tmp_path) as daemon:
        for step, count in enumerate([1, 2, 3, 4, 1]):
            write_step(root, step)
            assert daemon.next()["metrics"] == {"mine:leaks/calls": count, "mine:leaks/x": step}


def test_signals_objects_weights_and_second_passes_work_there(root, tmp_path):
    ranks = [
        [(range(r, 9, 2), {"x": [n * 1.0 for n in range(r, 9, 2)], "weight": range(r + 1, 10, 2)})]
        for r in (0, 1)
    ]
    write_ranks(root, ranks, size=9)
    names = "mine:alarmed,mine:crashes_early"
    (line,) = json_lines(cli("run", root, "--json", "-m", names, cwd=tmp_path))
    assert line["metrics"] == {"mine:alarmed": 7, "mine:crashes_early": None}
    flags = ["--json", "-m", "mine:objects,mean:x", "--ci", "--resamples", "20"]
    (line,) = json_lines(cli("run", root, *flags, cwd=tmp_path))
    assert line["metrics"]["mine:objects"] == pytest.approx(line["metrics"]["mean:x"])
    assert line["intervals"]["mine:objects"] == pytest.approx(line["intervals"]["mean:x"])


def test_a_module_that_crashes_on_import_is_bad_usage(root, tmp_path):
    (tmp_path / "bad.py").write_text("import ctypes; ctypes.string_at(0)")
    done = cli("run", root, "-m", "bad:score", cwd=tmp_path)
    assert (done.returncode, "crashed with SIGSEGV" in done.stderr) == (2, True)


def test_statistics_that_cannot_be_pickled(root, tmp_path):
    write_ranks(root, [[([2, 0], {"x": [9.0, 1.0]})], [([1, 0], {"x": [2.0, 1.0]})]], size=3)
    flags = ["-m", "mine:unpicklable,mean:x", "--ci", "--resamples", "20", "--json"]
    (line,) = json_lines(cli("run", root, *flags, cwd=tmp_path))
    assert line["metrics"] == {"mine:unpicklable": 4, "mean:x": 4}
    assert line["intervals"]["mine:unpicklable"] == pytest.approx(line["intervals"]["mean:x"])
