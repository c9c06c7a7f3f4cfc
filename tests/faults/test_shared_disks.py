import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.faults.forks import exact, write_rank
from tests.support.jobs import only_result
from tests.support.processes import cli, json_lines, run, watching
from writer import EvaluationFailed, WriteError, Writer
from writer.storage.folder import Folder

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or sys.platform != "linux", reason="it needs root on Linux"
)

AS_NOBODY = """
import os, sys, pyarrow.compute
from aggregator.cli import app, main
# Loads everything while it can still read its own files.
app(["run", sys.argv.pop(1), "--json"], standalone_mode=False)
os.chdir(sys.argv.pop(1)); os.setgid(65534); os.setuid(65534)
main()
"""


def write_both(root, value=100):
    for rank in range(2):
        write_rank(root, value, rank)


@pytest.fixture
def mount(tmp_path):
    with ExitStack() as stack:

        def mounted(*command):
            (point := tmp_path / "mount").mkdir()
            if not shutil.which(command[0]) or run([*command, point], check=False).returncode:
                pytest.skip(f"{command[0]} cannot mount here")
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
            return point

        yield mounted


@needs_root
@pytest.mark.slow
def test_a_mount_that_gives_no_events(root, mount):
    root.mkdir()
    with watching(mount("bindfs", root)) as daemon:
        for value in (100, 200):
            write_both(root, value)  # behind the mount's back, as another host writes to NFS
            assert daemon.next()["metrics"] == exact(value)


@needs_root
@pytest.mark.parametrize("on_error", ["raise", "warn"])
@pytest.mark.slow
def test_a_full_disk(mount, on_error):
    disk = mount("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs")
    writer = Writer(disk, size=40, buffer_bytes=1, on_error=on_error)

    def loop():
        with writer:
            for number in range(40):
                writer.log([number], x=np.random.default_rng(number).random((1, 10_000)))

    outcome = pytest.raises(WriteError) if on_error == "raise" else pytest.warns(match="No space")
    with outcome:
        loop()
    with pytest.raises(EvaluationFailed, match="No space left"):
        writer.result(0)
    assert only_result(disk).metrics == {}
    run(["mount", "-o", "remount,size=8m", disk])
    write_both(disk)
    assert only_result(disk).metrics == exact(100)


def test_warn_lets_the_job_go_on_from_the_very_start(root):
    root.write_text("a file")
    with (
        pytest.warns(UserWarning, match="gets no result") as caught,
        Writer(root, size=1, on_error="warn") as writer,
    ):
        writer.log([0], x=[1])
    assert len(caught) == 1
    with pytest.raises(EvaluationFailed):
        writer.poll()


@needs_root
@pytest.mark.slow
def test_a_read_only_root(root, mount, tmp_path):
    write_both(root)
    frozen, results = mount("mount", "--bind", "-o", "ro", root), tmp_path / "results"
    refused = cli("run", frozen)
    assert (refused.returncode, "use --output" in refused.stdout) == (1, True)
    with watching(frozen, "--output", results) as daemon:
        line = daemon.next()
    assert (line["metrics"], line["predictions"]) == (
        exact(100),
        str(results / "eval/0/100/predictions.parquet"),
    )
    assert len(pd.read_parquet(line["predictions"])) == 12
    assert cli("status", frozen, "--output", results).returncode == 0
    cli("export", frozen, "--results", results, "--column", "x", "-o", tmp_path / "x.txt")
    assert (tmp_path / "x.txt").read_text().split()[0] == "100"


@needs_root
@pytest.mark.slow
def test_an_aggregator_that_runs_as_another_user(tmp_path, mount):
    disk = mount("mount", "-t", "tmpfs", "-o", "mode=777", "tmpfs")
    before = os.umask(0o022)
    write_both(disk / "private")
    os.umask(0)
    write_both(disk / "shared")
    os.umask(before)

    def as_nobody(name):
        write_both(warm := tmp_path / f"warm-{name}")
        # By /proc/self/cwd, since the test's own folders above the mount are closed to others.
        arguments = [warm, disk, "run", f"/proc/self/cwd/{name}", "--json"]
        return json_lines(run([sys.executable, "-c", AS_NOBODY, *arguments], check=False))[1]

    assert "Check the space and permissions, or use --output" in as_nobody("private")["error"]
    shared = as_nobody("shared")
    assert (shared["error"], shared["metrics"]) == (None, exact(100))


@pytest.mark.parametrize("seed", range(5))
def test_files_that_become_visible_late_and_out_of_order(root, tmp_path, seed):
    write_both(tmp_path / "elsewhere")
    files = sorted((tmp_path / "elsewhere/eval/0/100").iterdir())
    random.Random(seed).shuffle(files)
    (root / "eval/0/100").mkdir(parents=True)
    watcher, results = watch.Watcher(Folder.at(root), Settings()), []
    for file in files:
        file.rename(root / "eval/0/100" / file.name)
        results += watcher.scan()
    assert [(result.state, result.metrics) for result in results] == [("complete", exact(100))]


def test_clocks_that_are_off_by_hours(root, monkeypatch):
    now = time.time()
    for value, hours in ((100, 5), (200, -5)):
        monkeypatch.setattr("writer.format.records.time.time", lambda h=hours: now + 3600 * h)
        write_both(root, value)
        for file in (root / f"eval/0/{value}").iterdir():
            os.utime(file, (now + 3600 * hours,) * 2)
    monkeypatch.undo()
    assert only_result(root).metrics == exact(200)


@needs_root
@pytest.mark.parametrize("flags", [[], ["--no-predictions"]])
@pytest.mark.parametrize("full_of", ["bytes", "files"])
@pytest.mark.parametrize("what", ["old", "superseded"])
@pytest.mark.slow
def test_clean_frees_a_full_disk(mount, flags, full_of, what):
    disk = mount("mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=100", "tmpfs")
    for value, step in [(100, 0), (200, int(what == "old"))]:
        for rank in range(2):
            write_rank(disk, value, rank, step=step)
    cli("run", disk, *flags)

    def fill():
        for number in range(1000):
            (disk / f"other-{number}").write_bytes(bytes(1 << 20 if full_of == "bytes" else 0))

    with pytest.raises(OSError, match="No space left"):
        fill()
    assert cli("clean", disk, "--keep-last", "1", "--superseded").returncode == 0
    assert {file.parent.name for file in disk.rglob("*.parquet")} == {"200"}
    found = [line["metrics"] for line in json_lines(cli("run", disk, "--json", *flags))]
    assert found == [exact(100), exact(200)][what != "old" :]
