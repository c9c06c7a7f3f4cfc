"""Verdicts that were stored with no digest of their code go to the first scorer that meets them.

tests/stored/v1-scorers has four samples with `x` of 0 to 3. Never write it again. Its scorers were
`judge` (10 times `x`), `strict` (7, at version "2"), and a partial of `above` with the limits 0 and
then 2. `highest` is a user's metric of `judge`.
"""

import functools
import shutil

import pytest

from aggregator import Scorer
from tests.support.evaluations import log
from tests.support.jobs import only_result
from tests.support.processes import REPOSITORY, cli

CALLS = []


@pytest.fixture(autouse=True)
def _stored(root):
    CALLS.clear()
    shutil.copytree(REPOSITORY / "tests/stored/v1-scorers", root, dirs_exist_ok=True)


def scorer(verdict, **options):
    def judge(sample):
        CALLS.append(sample["index"])
        return verdict

    return Scorer(judge, **options)


def test_the_first_scorer_keeps_them_and_every_metric_and_an_edit_scores_again(root, caplog):
    stored, first = only_result(root).metrics, scorer(1)
    result = only_result(root, first)
    assert (result.metrics, stored["highest"], CALLS) == (stored, 30, [])
    assert f"scorer:judge={first.version}+" in result.signatures["highest"]
    assert result.to_pandas()["judge"].tolist() == [0, 10, 20, 30]
    assert caplog.text.count("now belong to its present code") == 1
    assert (only_result(root, scorer(2)).metrics["mean:judge"], len(CALLS)) == (2, 4)
    assert (only_result(root, scorer(1)).metrics["mean:judge"], len(CALLS)) == (15, 4)


@pytest.mark.parametrize("loss", ["no table", "a rerun"])
def test_those_with_no_table_are_adopted_once_too(root, loss):
    if loss == "a rerun":
        log(root, {"x": [0, 1, 2, 3]}, 4, attempt="b")
    else:
        for file in root.rglob("scorer.*.json"):
            file.unlink()
    assert (only_result(root, scorer(1)).metrics["mean:judge"], CALLS) == (15, [])
    assert (only_result(root, scorer(2)).metrics["mean:judge"], len(CALLS)) == (2, 4)


@pytest.mark.parametrize(("version", "mean"), [("1", 15), ("5", 1)])
def test_a_version_that_meets_them_first_leaves_none_to_adopt(root, version, mean):
    assert only_result(root, scorer(1, version=version)).metrics["mean:judge"] == mean
    assert only_result(root, scorer(2)).metrics["mean:judge"] == 2


def test_new_verdicts_of_a_version_are_never_adopted(root):
    only_result(root, {"new": scorer(1, version="1")})
    assert only_result(root, {"new": scorer(2)}).metrics["mean:new"] == 2


@pytest.mark.parametrize("version", ["2", None])
def test_a_version_may_be_kept_or_dropped(root, version):
    result = only_result(root, {"strict": scorer(1, version=version)})
    assert (result.metrics["mean:strict"], CALLS) == (7, [])


def above(sample, limit):
    CALLS.append(sample["index"])
    return sample["x"] > limit


def test_a_partial_adopts_only_those_of_its_arguments(root):
    scorers = [Scorer(functools.partial(above, limit=limit)) for limit in (0, 2, 1)]
    found = [(only_result(root, one).metrics["mean:above"], len(CALLS)) for one in scorers]
    assert found == [(0.75, 0), (0.25, 0), (0.5, 4)]


def test_they_are_adopted_after_the_samples_are_removed(root):
    for step in (1, 2):
        log(root, {"x": [0]}, 1, step=step, world_size=1)
    cli("run", root)
    assert cli("clean", root, "--keep-last", "0").returncode == 0
    result = only_result(root / "eval/0", scorer(1))
    assert (result.cleaned, result.metrics["mean:judge"]) == (True, 15)
    assert only_result(root / "eval/0", scorer(2)).metrics["mean:judge"] is None
