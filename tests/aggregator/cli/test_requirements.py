"""`aggregator run --require`."""

import shlex

import pytest

from aggregator.cli.requirements import Requirement
from tests.support.docs import check_blocks_were_run
from tests.support.jobs import write_ranks
from tests.support.processes import cli, json_lines
from writer import Writer
from writer.errors import InputError


def log(root, right, size=4, **options):
    logits = [[0.0, 1.0]] * right + [[1.0, 0.0]] * (4 - right)
    write_ranks(root, [[(range(4), {"logits": logits, "target": [1] * 4})]], size=size, **options)


@pytest.mark.parametrize(
    ("bound", "status", "said"),
    [
        ("accuracy>=0.75", 0, ""),
        (" accuracy <= 7.5e-1 ", 0, ""),
        ("accuracy>0.75", 4, "step 10 fails the requirement accuracy>0.75: it is 0.75"),
        ("accuracy<.5", 4, "misses by 0.25"),
        ("auroc>=0", 4, "it is null"),
        ("acuracy>=0", 4, "no such metric"),
    ],
)
def test_the_newest_step_is_judged(root, bound, status, said):
    log(root, 0, step=9)
    log(root, 3, step=10)
    done = cli("run", root, "--json", "--require", "accuracy>0", "--require", bound)
    assert (done.returncode, len(json_lines(done))) == (status, 2)
    assert said in done.stderr
    assert done.stderr.count("fails the requirement") == bool(status)


def test_every_run_and_name_but_no_superseded_attempt(root):
    log(root / "a", 0, attempt="old")
    log(root / "a", 4, attempt="new")
    log(root / "b", 4, step=5)
    assert cli("run", root, "--all", "--require", "accuracy>=1").returncode == 0
    assert cli("run", root / "a/eval/0/old", "--require", "accuracy>=1").returncode == 4
    log(root / "b", 1, name="test")
    done = cli("run", root, "--require", "accuracy>=1")
    assert (done.returncode, done.stderr.split(" fails")[0]) == (4, "b test step 0")


def test_failed_unfinished_and_partial_come_first(root):
    gate = ["--require", "accuracy>=0.5"]
    assert cli("run", root, *gate).returncode == 3
    log(root, 4)
    with Writer(root, size=8, step=1, rank=0, world_size=2, attempt="a") as writer:
        writer.log([0], pred=[1], target=[1])
    for flags, state in (([], "waiting"), (["--allow-partial"], "partial")):
        done = cli("run", root, *gate, *flags)
        assert (done.returncode, f"the evaluation is {state}" in done.stderr) == (3, True)
    log(root, 4, size=5, step=2)
    assert cli("run", root, *gate).returncode == 1


@pytest.mark.parametrize(
    "name", ["auroc(group=patient)", "pass@1", "mean:loss/box", "f1[a b]", "f1/<unk>", "ap/>50"]
)
def test_names_may_hold_punctuation(name):
    assert Requirement.parse(f"{name}>=-0.9") == Requirement(name, ">=", -0.9)


@pytest.mark.parametrize(
    "text",
    ["a", "a=1", "a=>1", "a>>1", ">=1", "a>=", "a>=nan", "a>=95%", "0<a<1", "a>1,b>2", "a(x=1>2"],
)
def test_malformed(text):
    with pytest.raises(InputError, match="--require takes"):
        Requirement.parse(text)


def test_a_malformed_one_stops_before_any_work(attempt):
    done = cli("run", attempt, "--require", "accuracy=1")
    assert (done.returncode, "--require takes" in done.stderr) == (2, True)
    assert not (attempt / "metrics.json").exists()


def test_the_example_in_the_docs(root):
    command = 'aggregator run evals --require "accuracy>=0.5" --require "log_loss<2"'
    log(root, 3)
    assert cli(*shlex.split(command)[1:], cwd=root.parent).returncode == 0
    check_blocks_were_run(__file__, [command])
