"""Workers that stop, die and join do every sample between them."""

import threading
import warnings

import numpy as np
import pytest

from aggregator import aggregate
from tests.support.jobs import failure_of, only_result
from tests.support.processes import eventually
from tests.support.resuming import (
    SIZE,
    attempt_of,
    commit,
    exact_result,
    join,
    kill,
    log_squares,
    run,
    work,
)
from writer import EvaluationFailed, ResultTimeout
from writer.format.resumable.workers import WorkerWatch
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("fast_heartbeats")
ALL = list(range(SIZE))


def test_a_second_run_does_only_what_is_left_in_batches_of_any_size(root):
    first = run(root, batches=2)
    assert only_result(root).state == "waiting"
    second = run(root, batch_size=5)
    assert len(first) == 8
    assert sorted(first + second) == ALL
    result = exact_result(root)
    assert (result.workers, result.redone) == (2, 0)


def test_opening_a_complete_evaluation_yields_nothing_and_changes_no_number(root):
    run(root)
    before = exact_result(root)
    with join(root) as writer:
        assert work(writer) == []
        assert len(writer.done) == SIZE
        writer.log([0], value=[1e9])
    assert writer.result(5).to_dict() == exact_result(root).to_dict() == before.to_dict()


def test_an_exception_keeps_every_logged_row_and_does_not_fail_the_evaluation(root):
    def job():
        with join(root) as writer:
            for ids in writer.remaining(range(SIZE), batch_size=4):
                log_squares(writer, ids)
                raise MemoryError

    with pytest.raises(MemoryError):
        job()
    assert only_result(root).state == "waiting"
    assert len(run(root)) == SIZE - 4
    exact_result(root)


def test_a_killed_workers_chunks_are_done_last_and_only_if_they_were_not_durable(root, monkeypatch):
    # On a slow disk it would also hold chunks that it had not begun, and perhaps all of them.
    monkeypatch.setattr("writer.resume.sharing._MAX_AHEAD", 0)
    writer = join(root)
    loop = writer.remaining(range(SIZE), batch_size=4)
    log_squares(writer, durable := next(loop))
    commit(writer)
    log_squares(writer, lost := next(loop))
    in_hand = next(loop)
    watch = WorkerWatch(Folder.at(attempt_of(root)))
    eventually(
        lambda: (
            [(one.heartbeat.samples, one.heartbeat.in_hand) for one in watch.look().values()]
            == [(8, 4)]
        )
    )
    kill(writer)
    second = run(root)
    assert sorted(durable + second) == ALL
    assert sorted(second[-8:]) == sorted(lost + in_hand)
    result = exact_result(root)
    assert (result.workers, result.redone) == (2, 8)


def test_rows_become_durable_by_themselves_after_commit_seconds(root):
    writer = join(root, commit_seconds=0.05)
    log_squares(writer, [3, 4])
    eventually(lambda: list(attempt_of(root).glob("commits/*.json")))
    kill(writer)
    with join(root) as again:
        assert (set(again.done), len(again.done)) == ({3, 4}, 2)
        assert np.int64(3) in again.done
        assert 5 not in again.done


def test_a_live_workers_chunk_is_never_raced(root, lasting_heartbeats):
    with join(root) as slow:
        loop = slow.remaining(range(SIZE), batch_size=4)
        held = next(loop)
        assert sorted(run(root) + held) == ALL
        log_squares(slow, held)
        assert list(loop) == []
    assert exact_result(root).redone == 0


def test_with_wait_a_worker_stays_and_takes_over_from_one_that_dies(root):
    doomed = join(root)
    loop = doomed.remaining(range(SIZE), batch_size=4)
    next(loop)
    threading.Timer(0.2, kill, [doomed]).start()
    with join(root) as writer:
        assert sorted(work(writer, wait=True)) == ALL
    exact_result(root)


def test_a_worker_that_logs_nothing_for_stall_seconds_loses_its_claims(root, lasting_heartbeats):
    with join(root) as stuck:
        loop = stuck.remaining(range(SIZE), batch_size=4, stall_seconds=0.05)
        held = next(loop)
        with join(root) as writer:
            assert sorted(work(writer, wait=True)) == ALL
        before = exact_result(root)
        stuck.log(held, value=np.zeros(4))
    assert exact_result(root).to_dict() == before.to_dict()


def test_a_break_releases_the_claims_at_once(root, lasting_heartbeats):
    with join(root) as first:
        logged = work(first, batches=1)
        assert sorted(logged + run(root)) == ALL
    exact_result(root)


def test_threads_as_workers_share_the_ids_with_none_done_twice(root, lasting_heartbeats):
    logged = []
    threads = [threading.Thread(target=lambda: logged.extend(run(root, size=200))) for _ in "1234"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(logged) == list(range(200))
    exact_result(root, 200)


def test_a_sample_that_kills_its_worker_is_named_and_all_others_are_done(root):
    def job():
        writer = join(root)
        for ids in writer.remaining(range(SIZE), batch_size=4):
            if 9 in ids:
                kill(writer)
                return
            log_squares(writer, ids)
            commit(writer)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(7):
            job()
    assert "Trying id 9 again" in str(caught[-1].message)
    waiting = only_result(root)
    assert (waiting.progress["done"], waiting.progress["size"]) == (SIZE - 1, SIZE)
    assert "keep ending on the ids 9," in waiting.error
    with pytest.warns(UserWarning, match="Trying id 9 again"):
        assert run(root) == [9]
    exact_result(root)


def test_two_keys_never_mix_and_the_one_opened_last_is_the_newest(root):
    writers = {key: join(root, 2, {"ckpt": key, "top_p": 1}) for key in "ab"}
    for value, writer in enumerate(writers.values()):
        with writer:
            for ids in writer.remaining(range(2)):
                writer.log(ids, value=[value])
    assert aggregate(root)[0].metrics == {"mean:value": 1}
    assert [one.result(5).metrics["mean:value"] for one in writers.values()] == [0, 1]
    join(root, 2, {"top_p": 1.0, "ckpt": "a"}).close()
    assert only_result(root).metrics == {"mean:value": 0}


def test_of_a_redone_sample_one_workers_row_is_kept_whichever_came_first(root):
    writers = [join(root, 2, metrics="exact_match") for _ in "ab"]
    for writer, text in zip(writers, "ab", strict=True):
        writer.log([0], pred=[text], target=["a"])
        commit(writer)
    writers[0].log([1], pred=["a"], target=["a"])
    for writer in writers:
        writer.close()
    first = min(writers, key=lambda writer: writer._member.nonce)
    result = only_result(root)
    assert result.metrics == {"exact_match": 1.0 if first is writers[0] else 0.5}
    assert result.redone == 1


def test_two_targets_for_one_id_still_fail(root):
    writers = [join(root, 2, metrics="accuracy") for _ in "ab"]
    for target, writer in enumerate(writers):
        writer.log([0], pred=[1], target=[target])
        commit(writer)
    writers[0].log([1], pred=[1], target=[1])
    for writer in writers:
        writer.close()
    assert "target" in failure_of(root)


def test_an_id_counts_only_from_a_worker_that_committed_all_its_draws(root):
    with pytest.warns(UserWarning, match="with all their draws"), join(root, 2, draws=2) as first:  # noqa: PT031
        for ids in first.remaining(range(2), batch_size=2):
            first.log(ids, draw=[0, 0], value=[1.0, 100.0])
            commit(first)
            first.log([0], draw=[1], value=[3.0])
    with join(root, 2, draws=2, recheck=False) as second:
        assert set(second.done) == {0}
        for ids in second.remaining(range(2)):
            second.log(ids * 2, draw=[0, 1], value=[5.0, 7.0])
    assert only_result(root).metrics == {"mean:value": 4.0}


def test_a_stream_skips_by_done(root):
    names = [("doc", str(number)) for number in range(6)]
    for stop in (3, 6):
        with join(root, 6) as writer:
            new = [name for name in names[:stop] if name not in writer.done]
            writer.log(new, value=[float(name[1]) for name in new])
    assert len(new) == 3
    assert only_result(root).metrics == {"mean:value": 2.5}


def test_result_waits_for_a_live_worker_and_raises_once_there_is_none(root, monkeypatch):
    monkeypatch.setattr("writer.format.resumable.workers.GONE_AFTER_SECONDS", 60)
    other = join(root)
    with join(root) as writer:
        work(writer, batches=1)
    with pytest.raises(ResultTimeout, match=r"4 of 24 samples are done\. Live workers: 1"):
        writer.result(0.1)
    monkeypatch.setattr("writer.format.resumable.workers.GONE_AFTER_SECONDS", 0.1)
    kill(other)
    with pytest.raises(EvaluationFailed, match="Run the job again with the same resume="):
        writer.result(60)
    assert writer.poll() is None


def test_an_empty_evaluation_is_complete(root):
    assert run(root, size=0, metrics=None) == []
    assert (only_result(root).state, only_result(root).samples) == ("complete", 0)


@pytest.mark.slow
def test_with_aggregate_the_worker_that_completes_it_starts_the_aggregator(root):
    with join(root, aggregate=True) as first:
        work(first, batches=1)
    assert first._aggregator.is_due
    with join(root, aggregate=True) as second:
        work(second)
    assert second.result(120).metrics == first.result(120).metrics == exact_result(root).metrics
