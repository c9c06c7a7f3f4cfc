"""FOLDER PART STRIDE: fails every Nth file-system call of that part, in three ways."""

import errno
import itertools
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from aggregator import aggregate
from aggregator.directory import liveness
from aggregator.directory.discovery import find_attempts
from aggregator.results.clean import plan_cleaning
from aggregator.results.removal import Removal, carry_out
from aggregator.results.status import read_all_statuses, read_status
from tests.faults.forks import SIZE, exact, finish, fork, must, write_rank
from writer.storage import local_store
from writer.storage.folder import Folder

CALLS = ("open", "link", "replace", "unlink", "fsync", "makedirs", "rmdir", "scandir")
NEVER_REACHED = 77


def with_fault(work, root, nth, how):
    calls = itertools.count(1)

    def guarded(call, tear=None):
        def run(*arguments, **options):
            if next(calls) == nth:
                if how == "error":
                    raise OSError(errno.EIO, "Input/output error")
                if how == "torn":  # half of a write, or any other call whole
                    with suppress(OSError):
                        (tear or call)(*arguments, **options)
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return run

    class Os:
        def __getattr__(self, name):
            return guarded(getattr(os, name)) if name in CALLS else getattr(os, name)

    def faulty_open(path, mode):
        file = open(path, mode)  # noqa: SIM115
        if mode == "wb":
            file.write = guarded(
                file.write, lambda data: os.write(file.fileno(), data[: len(data) // 2])
            )
        return file

    local_store.os, local_store.open = Os(), faulty_open
    with suppress(OSError):
        work(root)
    os._exit(NEVER_REACHED if next(calls) <= nth else 0)


def write_all(root, value, step=0):
    for rank in range(2):
        write_rank(root, value, rank, step=step)


def recovers(root, *values):
    results = aggregate(root)
    assert [result.metrics for result in results] == list(map(exact, values)), results
    assert results[-1].to_pandas()["x"].tolist() == [values[-1] + n for n in range(SIZE)]


class TheWriter:
    def prepare(root):
        write_all(root, 100)

    def work(root):
        write_rank(root, 200, 1)

    def check(root):
        write_rank(root, 200, 0)
        results = aggregate(root)
        assert [one.metrics for one in results] in ([{}], [exact(200)]), results
        write_all(root, 300)
        recovers(root, 300)


class TheAggregator:
    prepare = TheWriter.prepare
    work = aggregate

    def check(root):
        (attempt,) = find_attempts(Folder.at(root))
        assert read_status(attempt).result().metrics in ({}, exact(100))
        recovers(root, 100)


class Clean:
    def prepare(root):
        # Attempt 100 is a series, whose step 3 is superseded by the series 200 alone.
        for value, step in [(100, 0), (100, 3), (200, 0), (200, 2), (600, 2)]:
            write_all(root, value, step)
        write_rank(root, 300, 0, step=1)
        write_rank(root, 400, 0, step=1)  # its other rank never comes
        aggregate(root)
        (root / "eval/0/100/notes.txt").write_text("not ours")

    def work(root):
        liveness.CONFIRM_SECONDS = 0
        statuses = read_all_statuses(Folder.at(root), 0, everything=True)
        plan = plan_cleaning(statuses, 1, superseded=True)
        carry_out([one for one in plan if isinstance(one, Removal)])

    def check(root):
        numbers = {one.step: one.metrics for one in aggregate(root) if one.state == "complete"}
        assert numbers == {0: exact(200), 2: exact(600)}, numbers
        Clean.work(root)
        recovers(root, 200, 600)
        left = {str(file.parent.relative_to(root)) for file in root.rglob("[!.]*.*")}
        assert left == {"eval/0/100", "eval/0/200", "eval/2/600"}, left
        assert [file.name for file in (root / "eval/0/100").iterdir()] == ["notes.txt"]
        assert not list((root / "eval/0").rglob("*.parquet"))


def main(folder, part, stride):
    must(part.prepare, folder / "prepared")
    faults = 0
    for offset, how in enumerate(("error", "torn", "kill")):
        for nth in itertools.count(1 + offset % stride, stride):
            root = shutil.copytree(folder / "prepared", folder / f"{how}-{nth}")
            status = finish(fork(with_fault, part.work, root, nth, how))
            if status == NEVER_REACHED:
                break
            assert status == (0 if how == "error" else -signal.SIGKILL), (how, nth, status)
            must(part.check, root)
            shutil.rmtree(root)
            faults += 1
    print(faults)


if __name__ == "__main__":
    parts = {"writer": TheWriter, "aggregator": TheAggregator, "clean": Clean}
    main(Path(sys.argv[1]), parts[sys.argv[2]], int(sys.argv[3]))
