"""`reuse=` begins a new evaluation with the finished samples of an earlier one."""

import shutil

import pytest

from aggregator import aggregate
from tests.support.jobs import failure_of, only_result
from tests.support.resuming import attempt_of
from tests.support.two_ranks import flip
from writer import InputError, Writer

pytestmark = pytest.mark.usefixtures("fast_heartbeats")
SIZE = 60
FAILED = list(range(1, 58, 3))


def evaluate(root, resume, answer=str, size=SIZE, lockstep=False, **options):
    """Returns the ids that were done anew."""
    new = []
    with Writer(root, size=size, resume=resume, metrics="exact_match", **options) as writer:
        done = set(writer.done)
        for ids in writer.remaining(range(size), batch_size=4, lockstep=lockstep):
            writer.log(ids, pred=list(map(answer, ids)), target=list(map(str, ids)))
            new += [one for one in ids if one not in done]
    return sorted(new)


def failing(one):
    return None if one in FAILED else str(one)


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def check_is_exact(root, size=SIZE):
    result = only_result(root)
    assert (result.samples, result.metrics) == (size, {"exact_match": 1.0})


@pytest.mark.parametrize("lockstep", [False, True])
def test_it_redoes_the_failed_requests_and_leaves_the_old_one_as_it_is(root, lockstep):
    evaluate(root, "v1", failing)
    before = files_of(old := attempt_of(root))
    assert evaluate(root, "v2", reuse="v1", lockstep=lockstep) == FAILED
    assert files_of(old) == before
    shutil.rmtree(old)
    check_is_exact(root)
    assert evaluate(root, "v2", reuse="v1", lockstep=lockstep) == []


def test_the_warning_at_close_says_to_leave_failed_requests_unlogged(root):
    writer = Writer(root, size=SIZE, resume="v1", metrics="exact_match")
    for (one,) in writer.remaining(range(SIZE)):
        if one not in FAILED:
            writer.log([one], pred=[str(one)], target=[str(one)])
    with pytest.warns(UserWarning, match="leave its sample unlogged"):
        writer.close()
    assert evaluate(root, "v1") == FAILED
    check_is_exact(root)


def test_the_size_may_have_grown(root):
    evaluate(root, "v1")
    assert evaluate(root, "v2", size=70, reuse="v1") == list(range(60, 70))
    check_is_exact(root, 70)


def test_with_nothing_left_to_do_it_is_checked_and_complete(root):
    evaluate(root, "v1")
    assert evaluate(root, "v2", reuse="v1") == []
    check_is_exact(root)


@pytest.mark.parametrize("lose", [lambda file: file.write_bytes(flip(file.read_bytes())), "unlink"])
def test_a_shard_that_is_lost_after_the_seal_is_done_again(root, lose):
    with Writer(root, size=SIZE, resume="v1") as writer:
        writer.log([0, 1], pred=["0", "1"], target=["0", "1"])
    (shard,) = attempt_of(root).glob("shards/*")
    evaluate(root, "v1")
    lose(shard) if callable(lose) else shard.unlink()
    assert "reuse=" in failure_of(root)
    assert evaluate(root, "v2", reuse="v1") == [0, 1]
    check_is_exact(root)


def test_changed_outputs_are_refused_and_none_of_the_old_rows_count(root):
    evaluate(root, "v1", lambda one: f"Sure! {one}")
    with pytest.raises(InputError, match='has changed since reuse="v1"'):
        evaluate(root, "v2", reuse="v1")
    assert [one.state for one in aggregate(root)] == ["waiting"]
    assert evaluate(root, "v2") == list(range(SIZE))
    check_is_exact(root)


def test_a_worker_that_stops_before_its_check_completes_nothing(root):
    evaluate(root, "v1", lambda one: f"Sure! {one}")
    with Writer(root, size=SIZE, resume="v2", reuse="v1") as writer:
        next(writer.remaining(range(SIZE)))
    assert only_result(root).state == "waiting"


def test_it_cannot_be_added_to_a_value_that_has_rows_of_its_own(root):
    evaluate(root, "v1")
    with Writer(root, size=SIZE, resume="v2") as writer:
        writer.log([0], pred=["Sure!"], target=["0"])
    with pytest.raises(InputError, match="already has samples of its own"):
        evaluate(root, "v2", reuse="v1")


def test_a_stream_skips_what_it_reuses(root):
    evaluate(root, "v1", failing)
    with Writer(root, size=SIZE, resume="v2", reuse="v1", metrics="exact_match") as writer:
        left = [one for one in range(SIZE) if one not in writer.done]
        writer.log(left, pred=list(map(str, left)), target=list(map(str, left)))
    assert left == FAILED
    check_is_exact(root)


def test_what_was_reused_can_be_reused(root):
    evaluate(root, "v1", failing)
    evaluate(root, "v2", lambda one: None if one == 1 else str(one), reuse="v1")
    assert evaluate(root, "v3", reuse="v2") == [1]
    check_is_exact(root)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": "v0"}, 'reuse="v0" names no evaluation'),
        ({"reuse": "v1", "step": 1}, "same root, name and step"),
        ({"reuse": "v1", "resume": "v1"}, "resume= needs a new value"),
        ({"reuse": "v1", "resume": None}, "reuse= needs resume="),
        ({"reuse": "v1", "size": 59}, "it has size=60"),
        ({"reuse": "v1", "draws": 2}, "it has draws=None"),
        ({"reuse": ""}, "is empty"),
    ],
)
def test_one_that_cannot_serve_is_refused_and_hides_nothing(root, options, message):
    evaluate(root, "v1")
    with pytest.raises(InputError, match=message):
        Writer(root, **{"size": SIZE, "resume": "v2", **options})
    check_is_exact(root)
