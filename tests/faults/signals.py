"""FOLDER sigterm, or FOLDER close TRIES: sends signals to jobs, which are forks."""

import faulthandler
import json
import os
import random
import shutil
import signal
import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.faults import signalled_job
from tests.faults.forks import finish, fork, must
from tests.faults.resumable_job import prepare_for_forks, run_several
from tests.faults.signalled_job import Job, durable_ids
from tests.support.jobs import only_result
from tests.support.processes import eventually
from writer import InputError, Writer
from writer.format.resumable.workers import WorkerWatch
from writer.resume import sigterm
from writer.storage.folder import Folder

SIZE, HANG_SECONDS = 24, 60


def with_its_own_handler(job, *, is_first):
    def install():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def wait():
        if not is_first:
            install()
        (job.folder / "ready").touch()
        eventually(lambda: False)

    if is_first:
        install()
    with suppress(SystemExit):
        job.run(wait, name="not yet")


def on_storage_that_hangs(job):
    def hang():
        sigterm.GRACE_SECONDS, os.replace = 0.2, lambda *_: signalled_job.block_in_c()
        (job.folder / "ready").touch()
        signalled_job.block_in_c()

    job.run(hang, name="not yet")


def after_closing(job):
    with job.open() as writer:
        job.log(writer, [0])
    (job.folder / "ready").touch()
    signalled_job.ctypes.PyDLL(None).sleep(600)  # no other thread can run meanwhile


WAYS = {
    name: getattr(signalled_job, name)
    for name in (
        "busy_in_python",
        "logging_all_the_time",
        "blocked_in_c",
        "opened_in_another_thread",
        "under_asyncio",
        "blocked_in_a_loop_that_handles_another_signal",
        "after_a_handler_has_come_and_gone",
        "after_terminating_its_children",
        "with_loader_workers",
    )
} | {
    "after_closing": after_closing,
    "on_storage_that_hangs": on_storage_that_hangs,
    "own_handler_first": partial(with_its_own_handler, is_first=True),
    "own_handler_later": partial(with_its_own_handler, is_first=False),
}


def terminate(top, name):
    """Sends SIGTERM to the job's whole group, as Slurm does."""
    (job := Job(top / name)).folder.mkdir()
    sigterm.GRACE_SECONDS = 2 * HANG_SECONDS  # so that running into it shows
    pid = fork(lambda: (os.setpgid(0, 0), WAYS[name](job)))
    try:
        eventually((job.folder / "ready").exists, HANG_SECONDS)
        os.killpg(pid, signal.SIGTERM)
        eventually(
            lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), HANG_SECONDS
        )
    finally:
        os.killpg(pid, signal.SIGKILL)
    assert finish(pid) == (0 if name.startswith("own_handler") else -signal.SIGTERM)
    if name != "on_storage_that_hangs":
        assert durable_ids(job.folder / "evals") >= job.logged() != set()
        (attempt,) = job.folder.glob("evals/eval/0/*")
        (seen,) = WorkerWatch(Folder.at(attempt)).look().values()
        assert not seen.died_in(0), "its samples are blamed"
    return {name: 1}


def on_each_line(call):
    """Calls `call` before each line of the Writer's own source that this thread runs."""

    def trace(frame, event, argument):
        if event == "line":
            call(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
        return trace if frame.f_globals.get("__name__", "").startswith("writer.") else None

    sys.settrace(trace)


def open_writer(root, resumes, **options):
    return Writer(root, **options, **{"size": SIZE, "resume": "key"} if resumes else {"size": None})


def work(writer, resumes, logged):
    every = [list(range(at, at + 4)) for at in range(0, SIZE, 4)]
    with writer:
        for ids in writer.remaining(range(SIZE), batch_size=4) if resumes else every:
            writer.log(ids, x=ids)
            logged.extend(ids)


def list_lines(top, resumes):
    writer, lines = open_writer(top / f"listed-{resumes}", resumes, buffer_bytes=1), Counter()
    on_each_line(lambda line: lines.update([line]))
    work(writer, resumes, [])
    (top / f"lines-{resumes}.json").write_text(json.dumps(lines))


def close_from_a_handler(top, seed):
    """Most of the signals come at a line, and the others by a timer, which also ends waits."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    warnings.filterwarnings("ignore", r"remaining\(\) yielded")
    chance, root, resumes, logged, came = random.Random(seed), top / str(seed), seed % 2, [], []

    def handler(*_):
        came.append(len(logged))
        writer.close()

    def interrupt(line):
        seen[line] += 1
        if (line, seen[line]) == (chosen, nth):
            signal.raise_signal(signal.SIGALRM)

    lines, seen = json.loads((top / f"lines-{resumes}.json").read_text()), Counter()
    nth = chance.randint(1, lines[chosen := chance.choice(sorted(lines))])
    writer = open_writer(root, resumes, buffer_bytes=chance.choice([1, 1 << 20]))
    signal.signal(signal.SIGALRM, handler)
    try:
        if seed % 3:
            on_each_line(interrupt)
        else:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.05 if resumes else 0.02))
        work(writer, resumes, logged)
    except InputError as error:
        if "Writer was closed" not in str(error) and "`with` block" not in str(error):
            raise
    sys.settrace(None)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if resumes:
        assert durable_ids(root) >= set(logged)
        work(open_writer(root, resumes), resumes, logged)
    if logged:
        result = only_result(root)
        ids = result.to_pandas()["index"].tolist()
        assert ids == list(range(len(ids))), ids
        assert len(set(logged)) <= len(ids) <= len(logged) + 4  # one batch was under way
        assert result.metrics == {"mean:x": (len(ids) - 1) / 2}
        assert not resumes or len(ids) == SIZE
    shutil.rmtree(root)
    return {"tries": 1, "interrupted": len(came)}


if __name__ == "__main__":
    top = Path(sys.argv[1])
    prepare_for_forks(top)
    if sys.argv[2] == "sigterm":
        counts = run_several(partial(terminate, top), WAYS)
    else:
        for kind in range(2):
            must(list_lines, top, kind)
        counts = run_several(partial(close_from_a_handler, top), range(int(sys.argv[3])), at_once=2)
    print(json.dumps(counts))
