"""Real workers, started by torchrun or by nothing, are killed, joined and started again."""

import sys
from contextlib import ExitStack
from itertools import chain

import pytest

from tests.support.jobs import evaluate, only_result
from tests.support.launch import GLOO, free_port, one_node
from tests.support.processes import PROGRAMS, REPOSITORY, eventually, run, started, torchrun
from tests.support.resuming import exact_result
from tests.writer.resume import sharded_model_job, squares_job
from tests.writer.resume.squares_job import BATCH_SIZE, SIZE, read_notes

pytestmark = pytest.mark.slow

SQUARES = ["-m", squares_job.__name__]


def check_each_id_was_done_once(root, notes, killed=0):
    """Each worker that was `killed` had one batch in hand, which another began again."""
    logged = read_notes(notes).values()
    assert sorted(chain(*logged)) == list(range(SIZE))
    result = exact_result(root, SIZE)
    assert (result.workers, result.redone) == (sum(map(bool, logged)), killed * BATCH_SIZE)


def test_torchrun_restarts_after_a_kill_and_then_grows_by_a_node(root, tmp_path):
    launcher = [PROGRAMS / "torchrun", "--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]

    def node(ranks, is_host):
        role = [f"--nproc-per-node={ranks}", f"--rdzv-conf=is_host={is_host},last_call_timeout=1"]
        command = [*launcher, *role, *SQUARES, root, tmp_path, "elastic"]
        # On a shared store, torchrun's agents time out waiting for each other when a node joins.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return stack.enter_context(started(command, env, cwd=REPOSITORY))

    with ExitStack() as stack:
        nodes = [node(2, is_host=True)]
        eventually(lambda: len(read_notes(tmp_path, "first-*")) == 2)
        (tmp_path / "die").touch()
        eventually(lambda: len(read_notes(tmp_path, "restarted-*")) == 2)
        nodes.append(node(1, is_host=False))
        said = [one.communicate(timeout=240) for one in nodes]
    assert nodes[0].returncode == 0, said
    assert len(read_notes(tmp_path, "grown-*")) == 3
    check_each_id_was_done_once(root, tmp_path, killed=4)


def test_an_unrelated_process_joins_late_and_leaves_a_live_workers_ids_alone(root, tmp_path):
    job = [sys.executable, *SQUARES, root, tmp_path]
    with started([*job, "early", "hold"], cwd=REPOSITORY) as early:
        eventually(lambda: read_notes(tmp_path))
        run([*job, "late"], cwd=REPOSITORY)
        assert len(read_notes(tmp_path)["late"]) > SIZE / 2
        waiting = only_result(root)
        assert (waiting.state, waiting.metrics) == ("waiting", {})
        (tmp_path / "go-on").touch()
        assert early.wait(120) == 0
    run([*job, "too-late"], cwd=REPOSITORY)
    assert read_notes(tmp_path)["too-late"] == []
    check_each_id_was_done_once(root, tmp_path)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    job = ["-m", sharded_model_job.__name__, folder]
    killed = torchrun(4, *job, env=GLOO, cwd=REPOSITORY, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert only_result(folder / "fsdp").progress["done"] == 32
    one_node(2, *job)
    return folder


def check_equals_the_unsharded_model(root, tmp_path):
    model, dataset = sharded_model_job.make_model_and_data()
    x, y = dataset.tensors
    alone, result = (
        evaluate(tmp_path / "alone", {"logits": model(x), "target": y}),
        only_result(root),
    )
    assert (result.state, result.metrics, result.redone) == ("complete", alone.metrics, 0)
    assert result.to_pandas().equals(alone.to_pandas())
    return result


def test_fsdp_is_killed_on_four_ranks_and_finishes_on_two_with_uneven_batches(sharded, tmp_path):
    first, second = (read_notes(sharded, "fsdp-*")[f"fsdp-{rank}-of-2"] for rank in range(2))
    assert ["has changed since" in one["refusal"] for one in (first, second)] == [True] * 2
    assert first["checked"] == second["checked"]
    assert sorted(chain(*first["checked"])) == sorted(2 * first["done"])
    # 17 are left, so rank 1's last forward pass is on a filler, which is never stored.
    assert [list(map(len, one["new"])) for one in (first, second)] == [[4, 4, 1]] * 2
    assert sorted(chain(first["done"], *first["new"], *second["new"][:-1])) == list(range(49))
    result = check_equals_the_unsharded_model(sharded / "fsdp", tmp_path)
    assert (result.workers, result.duplicates) == (6, 0)


def test_tensor_parallel_peers_get_the_same_batches(sharded, tmp_path):
    seen = read_notes(sharded, "tp-*")
    first, peer, second, its_peer = (seen[f"tp-{rank}-of-4"]["whole"]["new"] for rank in range(4))
    assert first == peer != second == its_peer
    assert len(first) == len(second) == 7
    check_equals_the_unsharded_model(sharded / "tp-whole", tmp_path)


def test_one_tensor_parallel_replica_finishes_what_two_began(sharded, tmp_path):
    seen = read_notes(sharded, "tp-*-of-2")
    assert seen["tp-0-of-2"] == seen["tp-1-of-2"]
    resumed = seen["tp-0-of-2"]["resumed"]
    assert len(resumed["done"]) == 8
    assert sorted(chain(resumed["done"], *resumed["new"])) == list(range(49))
    check_equals_the_unsharded_model(sharded / "tp-resumed", tmp_path)


def test_a_sliced_dtensor_is_refused(sharded):
    refusals = [seen["sliced"] for seen in read_notes(sharded, "tp-*-of-4").values()]
    assert ["cannot be logged in slices" in one for one in refusals] == [True] * 4
    assert not list((sharded / "sliced").rglob("*.parquet"))
