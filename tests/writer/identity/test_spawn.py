import pytest

from tests.support.launch import attempts, free_port, newest, outcome, python, read_report, script

pytestmark = pytest.mark.slow


def spawn(folder, when):
    python(script("spawned", folder, free_port(), when))
    return folder


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    return spawn(tmp_path_factory.mktemp("late"), "late")


def test_a_child_with_no_group_is_asked_for_its_rank(late):
    for rank in range(2):
        said = read_report(late, f"no-group-{rank}")
        assert "multiprocessing child, with no rank" in said
        assert "rank= and world_size=" in said
    assert not attempts(late, "no-group")


def test_a_first_open_after_rank_0_has_exited_is_explained(late):
    said = read_report(late, "rank-1")
    assert "rank 0 hosts it and may have exited" in said
    assert "indexed(loader)" in said
    assert outcome(late) == ("waiting", 2, None)


def test_calling_indexed_early_lets_rank_0_exit_first(tmp_path):
    spawn(tmp_path, "early")
    opened = {read_report(tmp_path, f"rank-{rank}") for rank in range(2)}
    assert opened == {newest(tmp_path).attempt}
    assert outcome(tmp_path) == ("complete", 2, 1)
