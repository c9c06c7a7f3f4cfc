"""FOLDER KIND STRIDE: fails every Nth storage operation of a resumable job, in up to four ways.

The job finds a killed worker's files, which it takes over or copies with `reuse=`. It checks them,
does the rest while it merges and deletes its shards, seals the evaluation and scores it. What
happens inside one operation is tested by `crash_points`.
"""

import errno
import json
import os
import re
import shutil
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from aggregator import aggregate
from tests.faults.forks import finish, fork, must
from tests.faults.resumable_job import Job, prepare_for_forks, run_several, score_afresh
from tests.support.resuming import commit
from writer import InputError, WriteError
from writer.format import paths
from writer.storage import folder as storage
from writer.storage.local_store import LocalStore

# A write may fail after it took effect, as when the reply is lost.
WAYS = [("error", "before"), ("kill", "before"), ("error", "after"), ("kill", "after")]
READS = ("list", "read")
NEVER_REACHED = 77


def intercept(on_operation):
    """Calls `on_operation(point, moment)` around each storage operation.

    Threads interleave, so a point is the Nth use of one operation on one kind of file.
    """
    uses, lock = Counter(), threading.Lock()

    @contextmanager
    def around(operation, path):
        kind = operation, re.sub(r"[0-9a-f]{12,}|\d+", "#", path.partition("/evals")[2])
        with lock:
            uses[kind] += 1
            point = [*kind, uses[kind]]
        on_operation(point, "before")
        yield
        on_operation(point, "after")

    def intercepted(operation):
        def call(self, path, *arguments):
            with around(operation, path):
                return getattr(LocalStore, operation)(self, path, *arguments)

        return call

    class FaultyStore(LocalStore):
        list, read, create, delete = map(intercepted, ("list", "read", "create", "delete"))

        @contextmanager
        def replace(self, path):
            with around("replace", path), super().replace(path) as stream:
                yield stream

    storage.LocalStore = FaultyStore


def die_in_mid_run(job):
    """Leaves one chunk done, one with a draw durable and a draw lost, and two unclaimed."""
    logged = 0

    def after_batch(writer, *_):
        nonlocal logged
        logged += 1
        commit(writer)
        if logged == 3:
            os._exit(0)

    job.work(0, 2, after_batch=after_batch)


def finish_and_score(job):
    def note_what_is_durable(writer, ids, draw):
        commit(writer)
        if draw == job.draws - 1 and writer._member.heartbeat.samples:  # the check is over
            with (job.root.parent / "durable").open("a") as file:
                file.write(" ".join(map(str, ids)) + " ")

    (job.root.parent / "durable").touch()
    with suppress(WriteError):
        job.work(1, 3, after_batch=note_what_is_durable)
        assert job.is_sealed, "the job ended with no error, and left samples undone"
    with suppress(OSError, InputError):  # it may not have begun
        aggregate(job.folder)


def list_points(job, file):
    points = []
    intercept(lambda point, moment: moment == "before" and points.append(point))
    finish_and_score(job)
    file.write_text(json.dumps(points))


def with_fault(job, point, how, moment):
    reached = []

    def on_operation(*now):
        if now == (point, moment):
            reached.append(now)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    intercept(on_operation)
    finish_and_score(job)
    os._exit(0 if reached else NEVER_REACHED)


def copy_of(job, folder):
    return replace(job, root=shutil.copytree(job.root, folder / "evals"))


def files_of(job):
    return {file.name: file.read_bytes() for file in job.folder.rglob("*.*") if file.is_file()}


def run_fault(prepared, folder, fault):
    job = copy_of(prepared, here := folder / str(os.getpid()))
    status = finish(fork(with_fault, job, *fault))
    assert status in (NEVER_REACHED, 0 if fault[1] == "error" else -signal.SIGKILL), status
    stored = job.folder / paths.METRICS
    early = json.loads(stored.read_text())["metrics"] if stored.exists() else {}
    must(job.work, 2, 1)
    aggregate(job.folder)
    published = job.published()
    assert early in ({}, published[0]["metrics"]), (early, published)
    assert [row["who"] for row in published[1]].count(0) == 4, "durable work was lost"
    redone = {row["index"] for row in published[1] if row["who"] == 2}
    assert not redone & {*map(int, (here / "durable").read_text().split())}, "a commit was lost"
    if job.reuses:
        assert files_of(replace(job, reuses=False)) == files_of(replace(prepared, reuses=False))
    score_afresh([job], [published])
    shutil.rmtree(here)
    # A heartbeat's later beats, and the looks at one, depend on timing.
    return {"not_reached" if status == NEVER_REACHED else f"{fault[1]}s": 1}


def main(folder, kind, stride):
    prepare_for_forks(folder)
    prepared = Job(folder / "prepared/evals", size=8, draws=2)
    must(die_in_mid_run, prepared)
    prepared = replace(prepared, reuses=kind == "reuse")
    must(list_points, copy_of(prepared, folder / "listed"), folder / "points.json")
    points = json.loads((folder / "points.json").read_text())
    created = [file for operation, file, _ in points if operation == "create"]
    assert any(file.endswith(paths.SEAL) for file in created)
    assert sum(paths.CLAIMS in file for file in created) >= 3, "nothing was claimed"
    assert any(f"{paths.LEASES}/seal." in file for file in created)
    assert any("/reused." in file for file in created) == prepared.reuses
    assert any(one[0] == "delete" and paths.SHARDS in one[1] for one in points), "no merge"
    faults = [(one, *way) for one in points for way in WAYS[: 2 if one[0] in READS else 4]]
    counts = run_several(partial(run_fault, prepared, folder), faults[::stride])
    print(json.dumps({"operations": len(points), **counts}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
