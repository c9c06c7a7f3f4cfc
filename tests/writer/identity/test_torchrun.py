import pytest

from tests.support.launch import (
    attempts,
    free_port,
    newest,
    one_node,
    outcome,
    read_report,
    script,
    two_nodes,
)
from tests.support.processes import PROGRAMS, REPOSITORY, run
from tests.support.versions import needs

pytestmark = pytest.mark.slow

SETTING = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
SHARED_STORE = needs("torch", "2.5", "shared store under the c10d rendezvous")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three_ranks")
    one_node(3, *script("three_ranks", folder))
    return folder


@pytest.fixture
def ranks(job):
    return [read_report(job, f"rank-{rank}") for rank in range(3)]


def test_the_writer_calls_no_collective(ranks):
    assert [rank["collectives"] for rank in ranks] == [[], [], []]


def test_the_guard_sees_a_collective_however_it_is_called(ranks):
    planted = ranks[0]["planted"]
    assert "all_reduce" in planted["all_reduce"]
    assert "barrier" in planted["thread"]
    assert planted["method"] == ["counted by the group"]


def test_a_rank_commits_before_the_others_have_opened(job):
    files = read_report(job, "rank-0-closed")
    assert "rank-00000.marker.json" in files
    assert not [file for file in files if file.startswith(("rank-00001", "rank-00002"))]
    assert outcome(job, "first") == ("complete", 3, 1)


def test_uneven_and_empty_ranks(job):
    assert outcome(job, "uneven") == ("complete", 3, 55 / 6)


def test_a_samplers_padding_is_dropped(job):
    assert outcome(job, "padded") == ("complete", 3, 3)
    assert newest(job, "padded").duplicates == 2
    assert newest(job, "padded").metrics["mean:loss"] == 3


def test_an_exception_on_one_rank_gives_no_number(job):
    result = newest(job, "raised")
    assert result.metrics == {}
    assert "rank 1" in result.error
    assert "the batch is too large" in result.error


@pytest.mark.parametrize("name", ["alone", "pair"])
def test_ranks_stay_in_step_after_some_evaluate_without_the_rest(job, ranks, name):
    assert {rank[name] for rank in ranks} == {newest(job, name).attempt}
    assert len(attempts(job, name)) == 2
    assert outcome(job, name) == ("complete", 3, 2)


def test_a_second_evaluation_at_one_step_is_a_new_attempt(job, ranks):
    first, second = ranks[0]["twice"]
    assert [rank["twice"] for rank in ranks] == [[first, second]] * 3
    assert first != second == newest(job, "twice").attempt
    assert outcome(job, "twice") == ("complete", 3, 2)


def check_restart(folder):
    """Returns the restart counts that the ranks saw."""
    (ours, our_count), (theirs, their_count) = (
        read_report(folder, f"second-{rank}") for rank in range(2)
    )
    dead = read_report(folder, "first-0")
    assert ours == theirs != dead
    assert attempts(folder) == {ours, dead}
    assert outcome(folder) == ("complete", 2, 2)
    return sorted([our_count, their_count])


@pytest.mark.parametrize("group", ["group", pytest.param("no-group", marks=SHARED_STORE)])
def test_a_restart_on_one_node_is_a_new_attempt(tmp_path, group):
    one_node(2, "--max-restarts=1", *script("restart", tmp_path, group))
    assert check_restart(tmp_path) == ["1", "1"]


def test_a_rerun_with_the_same_port_and_the_run_id_none_is_a_new_attempt(tmp_path):
    launcher = [PROGRAMS / "torchrun", "--nproc-per-node=2", "--rdzv-id=none"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    for value in (1, 2):
        run([*launcher, *address, *script("plain", tmp_path, value)], cwd=REPOSITORY)
        assert len(attempts(tmp_path)) == value
        assert outcome(tmp_path) == ("complete", 2, value)


def test_two_nodes_without_restarts_share_an_attempt(tmp_path):
    assert two_nodes("static", *script("plain", tmp_path)) == [newest(tmp_path).attempt] * 2
    assert outcome(tmp_path) == ("complete", 2, 1)


@SHARED_STORE
def test_two_nodes_with_restarts_on_the_agents_store_are_refused(tmp_path):
    for said in two_nodes("c10d", "--max-restarts=1", *script("plain", tmp_path)):
        assert said.startswith("refused")
        assert f"Set {SETTING}=1" in said
    assert not attempts(tmp_path)


def test_the_static_rendezvous_ignores_the_setting_and_the_refusal_says_so(tmp_path):
    job = script("plain", tmp_path)
    for said in two_nodes("static", "--max-restarts=1", *job, **{SETTING: "1"}):
        assert "static rendezvous ignores it" in said
        assert "--rdzv-backend=c10d" in said
    assert not attempts(tmp_path)


def test_with_the_setting_a_restart_gives_both_nodes_one_fresh_attempt(tmp_path):
    job = script("restart", tmp_path, "group")
    two_nodes("c10d", "--max-restarts=1", *job, **{SETTING: "1"})
    assert check_restart(tmp_path) == ["0", "1"]  # the nodes disagree, so the count is no token
