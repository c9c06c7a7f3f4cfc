import json
import socket
import sys
import threading

import pytest

from aggregator import aggregate
from aggregator.sidecar import parent_job
from examples import one_command
from tests.support.clock import Clock
from tests.support.jobs import write_ranks
from tests.support.processes import cli, eventually, run
from writer import InputError, ResultTimeout, SetupError, Writer

pytestmark = pytest.mark.slow

LATE_RANK = """
import sys
from writer import Writer
with Writer(sys.argv[1], size=2, rank=0, world_size=2, attempt="a", aggregate=["--json"]) as writer:
    writer.log([0], x=[1.0])
open("closed", "w")
"""


def test_one_aggregator_serves_every_step_and_exits_with_the_job(root, tmp_path):
    (tmp_path / "aggregator.py").write_text("raise SystemExit('the wrong aggregator')")
    # Unbuffered, the job's own `print` would leave a gap before its newline.
    options = {"cwd": tmp_path, "env": {"PYTHONUNBUFFERED": ""}}
    done = run([sys.executable, one_command.__file__, root], **options)  # waits for both to end
    errors = [
        float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("degree")
    ]
    assert errors == [result.metrics["rmse"] for result in aggregate(root)]
    assert errors[0] > errors[1] > errors[2]
    assert done.stderr.count("Watching") == 1


def test_it_outlasts_a_slower_rank(root, tmp_path):
    def slower_rank():
        eventually((tmp_path / "closed").exists)
        threading.Event().wait(2)
        with Writer(root, size=2, rank=1, world_size=2, attempt="a") as writer:
            writer.log([1], x=[3.0])

    threading.Thread(target=slower_rank).start()
    done = run([sys.executable, "-c", LATE_RANK, root], cwd=tmp_path)
    assert json.loads(done.stdout)["metrics"] == {"mean:x": 2}


def test_it_gives_up_on_a_silent_rank(root):
    Writer(root, size=1, rank=0, world_size=2, attempt="a").close()
    clock = Clock()
    job = parent_job.ParentJob([json.dumps({"attempt": str(root / "eval/0/a")})], clock)
    job._reader.join()
    assert job.finished_attempts() is None
    clock.now += parent_job.SILENCE_SECONDS
    assert [attempt.name for attempt in job.finished_attempts()] == ["a"]


def test_bad_flags_do_not_hang_the_job(root):
    with pytest.raises(InputError, match="list of flags"):
        Writer(root, size=0, aggregate="--json")
    with Writer(root, size=0, aggregate=["--metrics", "acuracy"]) as writer:
        pass
    with pytest.raises(SetupError, match="exited with status 2"):
        writer.result()


def test_a_time_out_tells_a_busy_aggregator_from_none(root):
    (writer,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1)

    def what_the_job_hears(frame):
        with pytest.raises(ResultTimeout, match="has begun to score it"):
            writer.result(0)
        return 1

    assert aggregate(root, [what_the_job_hears])[0].metrics == {"what_the_job_hears": 1}
    assert [file.name for file in root.rglob(".*")] == [".latest.json"]  # the writer's own


@pytest.mark.fresh
def test_a_writer_that_is_never_closed_does_not_hang_the_exit(root):
    program = (  # torch makes a finalizer too, which puts ours after the wait
        "import sys, weakref; weakref.finalize(sys, int); from writer import Writer; "
        "writer = Writer(sys.argv[1], size=1, aggregate=True)"
    )
    assert "never closed" in run([sys.executable, "-c", program, root], timeout=100).stdout


def test_it_does_not_wait_for_the_rank_that_started_it_and_died(root):
    with Writer(root, size=0, attempt="a"):
        job = parent_job.ParentJob([json.dumps({"attempt": str(root / "eval/0/a")})])
        job._reader.join()
        assert [attempt.name for attempt in job.finished_attempts()] == ["a"]


def test_a_job_that_never_asks_still_hears_that_it_failed(root):
    program = "import sys, writer; writer.Writer(sys.argv[1], size=0, aggregate=['--jsno']).close()"
    said = run([sys.executable, "-c", program, root]).stderr
    assert "aggregator watch --help" in said
    assert "Evaluations may be unscored" in said


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_line_is_one_write_so_that_the_job_cannot_split_it(root, flags):
    write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # it keeps each write apart
    with ours, theirs:
        assert (
            cli("run", root, *flags, stdout=theirs, env={"PYTHONUNBUFFERED": "1"}).returncode == 0
        )
        assert ours.recv(1 << 16).endswith(b"\n")
