"""Workers are killed, started again, checked and reused on a real S3 server."""

import signal
import sys
from contextlib import ExitStack

import pytest

from tests.support.processes import REPOSITORY, cli, eventually, json_lines, started
from tests.writer.resume import squares_job
from tests.writer.resume.squares_job import SIZE, read_notes
from tests.writer.resume.test_launchers import check_each_id_was_done_once
from tests.writer.storage.buckets.resumed import check_resuming
from writer.format import paths
from writer.storage.folder import Folder

KEPT, DROPPED = "s3://evals/kept", "s3://evals/dropped"


def start(stack, root, notes, name, stop):
    notes.mkdir(exist_ok=True)
    command = [sys.executable, "-m", squares_job.__name__, root, notes, name, stop]
    return stack.enter_context(started(command, cwd=REPOSITORY))


def files_under(folder):
    folders, files = folder.store.list(folder.path)
    return [*files, *(file for name in folders for file in files_under(folder / name))]


def progress_of(root):
    (status,) = json_lines(cli("status", root, "--json"))
    return status["state"], *(status["progress"][key] for key in ("done", "size", "live", "gone"))


@pytest.mark.slow
def test_kill_clean_and_finish(server, tmp_path):
    """One test, because the server takes seconds to start."""
    notes, others = tmp_path / "kept", tmp_path / "dropped"
    with ExitStack() as stack:
        workers = [start(stack, KEPT, notes, f"killed-{n}", "hold") for n in range(3)]
        workers.append(start(stack, DROPPED, others, "killed", "hold"))
        eventually(lambda: len(read_notes(notes)) == 3 and read_notes(others))
        assert progress_of(KEPT) == ("waiting", 24, SIZE, 3, 0)
        assert "Nothing to remove" in cli("clean", "s3://evals", "--resumable").stdout
        for worker in workers:
            worker.kill()
        assert [worker.wait() for worker in workers] == [-signal.SIGKILL] * 4
    eventually(lambda: progress_of(KEPT) == ("waiting", 24, SIZE, 0, 3))

    assert cli("clean", "s3://evals", "--stale-after", "1").stdout.count("Kept s3://") == 2
    assert "Removed" in cli("clean", DROPPED, "--resumable", "--stale-after", "1").stdout
    assert files_under(Folder.at(DROPPED)) == [paths.LATEST]  # it orders the next attempt
    assert files_under(Folder.at(KEPT))

    with ExitStack() as stack:
        workers = [start(stack, KEPT, notes, f"second-{n}", "finish") for n in range(2)]
        said = [worker.communicate(timeout=120) for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], said
    check_each_id_was_done_once(KEPT, notes, killed=3)
    assert "Nothing to remove" in cli("clean", KEPT, "--resumable").stdout
    assert json_lines(cli("status", KEPT, "--json"))[0]["state"] == "complete"
    check_resuming("s3://evals/checked")
