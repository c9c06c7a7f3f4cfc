"""Whatever is wrong with a resumable evaluation, the error is clear and nothing is lost."""

import errno

import numpy as np
import pytest

from tests.support.jobs import failure_of, only_result
from tests.support.resuming import (
    SIZE,
    attempt_of,
    commit,
    exact_result,
    join,
    log_squares,
    run,
    work,
)
from tests.support.two_ranks import flip
from writer import InputError, WriteError, Writer
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("fast_heartbeats")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "what is being evaluated"),
        ({"resume": False}, "what is being evaluated"),
        ({"resume": object()}, "JSON"),
        ({"size": None}, "size="),
        ({"attempt": "a"}, "attempt="),
        ({"commit_seconds": -1}, "commit_seconds"),
        ({"commit_seconds": "30"}, "commit_seconds"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(root, options, message):
    with pytest.raises(InputError, match=message):
        join(root, **options)
    assert not root.exists()


def test_remaining_and_done_need_resume(root):
    with Writer(root, size=0) as writer:
        with pytest.raises(InputError, match="needs resume="):
            writer.remaining(range(0))
        with pytest.raises(InputError, match="needs resume="):
            len(writer.done)


def other_size(root):
    join(root, SIZE + 1)


def other_draws(root):
    join(root, draws=2)


def with_writer(act):
    def job(root):
        with join(root) as writer:
            act(writer)

    return job


def log_a_stray(writer):
    writer.remaining(range(SIZE))
    log_squares(writer, [SIZE])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (other_size, "begun with size=24, but this worker has size=25"),
        (other_draws, "begun with draws=None"),
        (with_writer(lambda w: w.remaining(range(SIZE + 1))), "25 samples, but size=24"),
        (with_writer(lambda w: w.remaining(range(1, SIZE + 1))), "other ids"),
        (with_writer(lambda w: w.remaining([0] * SIZE)), "twice"),
        (with_writer(lambda w: w.remaining(iter(range(SIZE)))), "writer.done"),
        (with_writer(lambda w: w.remaining(range(SIZE), wait=True, lockstep=True)), "wait=True"),
        (with_writer(lambda w: w.log([23], score=[1.0])), "disagree on the columns"),
        (with_writer(lambda w: w.log([23], value=["1"])), "value"),
        (with_writer(lambda w: w.log(["23"], value=[1.0])), "index"),
        (with_writer(lambda w: w.log([23], value=[1.0], draw=[0])), "draws=n"),
        (with_writer(log_a_stray), "not among those given to remaining"),
    ],
)
def test_a_worker_that_disagrees_is_refused_and_the_work_goes_on(root, job, message):
    run(root, batches=2)
    with pytest.raises(InputError, match=message):
        job(root)
    assert len(run(root)) == SIZE - 8
    exact_result(root)


def test_close_names_the_ids_that_were_yielded_and_not_logged(root):
    writer = join(root)
    for ids in writer.remaining(range(SIZE), batch_size=4):
        log_squares(writer, [one for one in ids if one != 7])
    with pytest.warns(UserWarning, match="yielded the ids 7, but they were not logged"):
        writer.close()
    assert run(root) == [7]
    exact_result(root)


DAMAGE = {
    "flip": lambda file: file.write_bytes(flip(file.read_bytes())),
    "truncate": lambda file: file.write_bytes(file.read_bytes()[:20]),
    "delete": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("files", "redone"),
    [
        ("shards/*", 8),
        ("commits/*.json", 8),
        ("terms.*", 0),
        (".claims/*/*/*", 0),
        (".workers/*", 0),
    ],
)
def test_what_is_damaged_before_completion_is_done_again(root, files, redone, damage):
    run(root, batches=2)
    found = list(attempt_of(root).glob(files))
    assert found
    for file in found:
        DAMAGE[damage](file)
    assert len(run(root)) == SIZE - 8 + redone
    exact_result(root)


def test_damage_after_the_seal_gives_no_number(root):
    run(root)
    DAMAGE["flip"](next(attempt_of(root).glob("shards/*")))
    assert "checksum" in failure_of(root)


def fill_the_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Folder, "replace", refuse)
    monkeypatch.setattr(Folder, "create", refuse)


def test_a_full_disk_is_an_error_and_what_was_committed_is_kept(root, monkeypatch):
    def job():
        with join(root) as writer:
            for ids in writer.remaining(range(SIZE), batch_size=4):
                log_squares(writer, ids)
                commit(writer)
                fill_the_disk(full)

    with monkeypatch.context() as full, pytest.raises(WriteError, match=r"No space left.*is kept"):
        job()
    assert len(run(root)) == SIZE - 4
    exact_result(root)


def test_with_on_error_warn_a_full_disk_ends_the_loop_and_not_the_job(root, monkeypatch):
    with monkeypatch.context() as full:
        writer = join(root, on_error="warn")
        fill_the_disk(full)
        with pytest.warns(UserWarning, match="adds no more"), writer:
            assert work(writer) == []
    run(root)
    exact_result(root)


def test_more_ids_than_size_give_no_number(root):
    with pytest.raises(InputError, match="more distinct ids than size=2"), join(root, 2) as writer:
        writer.log([0, 1, 2], value=np.ones(3))
    assert "size=2" in failure_of(root)


def test_a_stream_whose_size_is_one_workers_share_gets_no_number(root, lasting_heartbeats):
    first, second = join(root, 2), join(root, 2)
    log_squares(first, [0, 2])
    log_squares(second, [1, 3])
    first.close()
    assert only_result(root).state == "waiting"
    with pytest.raises(InputError, match="all workers together"):
        second.close()
    assert "Found 4 distinct samples" in failure_of(root)


def test_a_new_id_for_a_complete_stream_is_refused(root):
    with join(root, 2) as writer:
        log_squares(writer, [0, 2])
    with join(root, 2) as writer:
        assert np.array([2]) in writer.done
        with pytest.raises(InputError, match="one id"):
            _ = [0, 2] in writer.done
        with pytest.raises(InputError, match="only some samples"):
            log_squares(writer, [1])


def test_the_worker_that_opened_last_names_the_metrics_and_meta(root):
    for number in range(5):
        run(root, batches=1, metrics=f"mean:typo{number}", meta=number)
    run(root, meta="last")
    assert exact_result(root).meta == "last"
    with pytest.warns(UserWarning, match="without the metrics 'sum:value'"):
        run(root, metrics="sum:value")
