"""Only one process can write as a rank of an attempt."""

import shutil

import pytest
import torch

from tests.support.jobs import failure_of, only_result
from tests.support.launches import Launch
from writer import EvaluationFailed, InputError, SetupError, WriteError, Writer
from writer.format.result import read_published


def test_a_second_program_under_one_job_token_withdraws_the_attempt(root):
    Launch(2, "token").evaluate(root, 10)
    with pytest.raises(SetupError, match="its own torchrun or srun"):
        Launch(2, "token").evaluate(root, 20)
    assert "A second process claimed rank 0" in failure_of(root)


def test_ranks_of_two_launches_get_no_number(root):
    for rank in range(2):
        Launch(2).evaluate(root, 10, ranks=[rank], attempt="job7")
    assert "Ranks 0 and 1 come from different launches" in failure_of(root)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_job_keeps_its_result_when_another_launch_is_refused(root, world_size):
    first = Launch(world_size)
    with first.open(root, attempt="job7") as writer:
        writer.log(range(0, 100, world_size), x=[1.0] * (100 // world_size))
        with pytest.raises(SetupError, match="each rerun a new attempt="):
            Launch(world_size).open(root, attempt="job7")
    if world_size == 2:
        with first.open(root, 1, attempt="job7") as writer:
            writer.log(range(1, 100, 2), x=[1.0] * 50)
    with pytest.raises(SetupError, match=f"finished by a job of world size {world_size}"):
        Launch(3).open(root, 2, attempt="job7")
    assert (only_result(root).metrics, only_result(root).notes) == ({"mean:x": 1}, {})


def test_only_the_tensors_that_ranks_share_are_compared(root):
    launch, tied = Launch(2), torch.nn.Linear(2, 2)

    def evaluate(name, shared):
        for rank in range(2):
            stage = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2), **shared})
            launch.evaluate(root, 10, ranks=[rank], name=name, model=stage)
        return only_result(root / name)

    assert evaluate("tied", {"embedding": tied}).weights is not None
    apart = evaluate("apart", {})
    assert (apart.state, apart.weights) == ("complete", None)
    assert "share no tensor" in evaluate("apart", {}).error


def test_a_model_with_nothing_to_compare_counts_as_not_given(root):
    launch = Launch(2)
    launch.evaluate(root, 10, model=torch.nn.ReLU())
    assert (only_result(root).state, only_result(root).weights) == ("complete", None)
    with pytest.raises(SetupError, match="has opened"):
        launch.evaluate(root, 10, model=torch.nn.ReLU())


def test_the_buffers_of_a_sharded_model_do_not_show_that_ranks_are_in_step(root):
    launch, model = Launch(2), torch.nn.BatchNorm1d(2)
    model.weight.ds_id = model.bias.ds_id = 0  # as ZeRO-3 marks what it shards
    launch.evaluate(root, 10, model=model)
    with pytest.raises(SetupError, match="has opened"):
        launch.evaluate(root, 10, model=model)


def test_the_weights_are_those_at_close(root):
    model = torch.nn.Linear(2, 2)
    for rank in range(2):
        with Writer(root, size=0, rank=rank, world_size=2, attempt="a", model=model):
            torch.nn.init.constant_(model.bias, rank)
    assert "they differ in 'bias'" in failure_of(root)


def test_other_weights_under_one_resume_are_refused(root):
    model = torch.nn.Linear(2, 2)
    with Writer(root, size=2, resume="key", model=model) as writer:
        writer.log([0], x=[1.0])
    with pytest.raises(InputError, match="begun with other weights"):
        Writer(root, size=2, resume="key", model=torch.nn.Linear(2, 2))
    with Writer(root, size=2, resume="key", model=model) as writer:
        writer.log([1], x=[1.0])
    Launch().evaluate(root, 10, name="plain", model=model)
    assert only_result(root / "eval").weights == only_result(root / "plain").weights is not None


def test_a_url_in_an_exception_is_stored_without_its_secrets(root):
    error = OSError("403 for url: https://me:hunter2@api.example/v1/chat?key=sk-123&x=1 today")
    Writer(root, size=1).abort(error)
    assert "https://api.example/v1/chat today" in failure_of(root)
    stored = "".join(file.read_text() for file in root.rglob("*.json"))
    assert ("hunter2" in stored, "sk-123" in stored) == (False, False)


def write_rank(root, rank, value, world_size=2, **options):
    with Writer(
        root, size=2, rank=rank, world_size=world_size, attempt="job7", **options
    ) as writer:
        writer.log([rank], x=[value])
    return writer


def test_a_withdrawn_result_reaches_nobody(root):
    write_rank(root, 0, 1.0, meta="A")
    filler = write_rank(root, 1, 2.0, meta="B")
    mixed = only_result(root)
    assert mixed.metrics == {"mean:x": 1.5}
    with pytest.raises(SetupError):
        write_rank(root, 0, 2.0, meta="B")
    for read in (filler.poll, filler.result, mixed.to_pandas):  # before any aggregator has looked
        with pytest.raises(EvaluationFailed, match="A second process claimed rank 0"):
            read()
    assert "A second process" in failure_of(root)
    assert read_published(mixed.folder).metrics == {}
    assert not list(root.rglob("predictions.parquet"))


def test_a_rank_of_a_deleted_run_cannot_commit_into_the_rerun(root):
    options = {"size": 2, "rank": 1, "world_size": 2, "attempt": "job7"}
    old = Writer(root, **options)
    old.log([1], x=[1.0])
    shutil.rmtree(root)
    write_rank(root, 0, 2.0)
    with Writer(root, **options) as new:
        with pytest.raises(WriteError, match="another process holds it"):
            old.close()
        new.log([1], x=[2.0])
    assert only_result(root).metrics == {"mean:x": 2}


def test_a_rank_of_a_deleted_run_that_commits_first_spoils_the_rerun(root):
    old = Writer(root, size=2, rank=1, world_size=2, attempt="job7")
    old.log([1], x=[1.0])
    shutil.rmtree(root)
    old.close()
    write_rank(root, 0, 2.0)
    with pytest.raises(WriteError, match="another process holds it"):
        write_rank(root, 1, 2.0)
    assert "A second process claimed rank 1" in failure_of(root)
