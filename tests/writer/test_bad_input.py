"""`Writer` and `log` refuse bad input at once, and say what to do."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.jobs import evaluate, only_result
from writer import InputError, Mean, Sum, WriteError, Writer

GOOD = {"logits": torch.eye(2, 3), "target": torch.tensor([0, 2]), "x": ["a", "b"]}
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        ([2, 3], {"target": torch.tensor([0])}, "'target' has 1 values, but the index has 2"),
        ([2, 3], {"target": torch.zeros(2)}, "'target' changed its type"),
        ([2, 3], {"logits": torch.eye(2, 3).double()}, "'logits' changed its type"),
        ([2, 3], {"logits": torch.zeros(2, 1, 3)}, "'logits' changed .* number of dimensions"),
        ([2, 3], {"logits": torch.zeros(2, 4)}, "'logits' has 4 classes, but earlier rows had 3"),
        ([2, 3], {"logits": [[0.0] * 3, [0.0] * 2]}, "'logits' has 2 classes"),
        ([2, 3], {"x": [1, 2]}, "'x' changed its type"),
        ([2, 3], {"x": ["a", 2]}, "'x' mixes"),
        ([2, 3], {"x": [{"k": 1}, {"k": "a"}]}, "'x' mixes .* under the key 'k'"),
        ([2, 3], {"x": [Path("a"), Path("b")]}, "'x' holds a value of type PosixPath"),
        ([2, 3], {"x": {"a", "b"}}, "'x' holds a value of type set"),
        ([2, 3], {"x": ["\ud800", "b"]}, "'x' holds a string that is not valid Unicode"),
        ([2, 3], {"x": [2**70, 1]}, "'x' holds a number that 64 bits cannot hold"),
        ([2, 3], {"x": np.array(["2020", "2021"], "datetime64")}, "'x' holds an array of dtype"),
        ([2, 3], {"x": torch.zeros(2, device="meta")}, "'x' holds a tensor whose values"),
        ([2, 3], {"x": [LOOP, LOOP]}, "'x' holds values nested over"),
        ([2, 3], {"x": "ab"}, "'x' is a single string"),
        ([2, 3], {"x": 0.5}, r"'x' is one number.*Mean\(value\).*Sum\(value\)"),
        ([2, 3], {"x": {"y": torch.tensor(0.5)}}, "'x/y' is one number"),
        ([2, 3], {"x": Mean(torch.zeros(2))}, "'x' holds a Mean or Sum of something"),
        ([2, 3], {"new": Sum(1)}, r"has the columns \[logits, new \(Sum\), target, x\]"),
        ([2, 3], {"y": {"z": [1, 2]}, "y/z": [1, 2]}, "'y/z' is given twice"),
        (2, {}, "lone integer"),
        (torch.tensor(2), {}, "lone integer"),
        ("ab", {}, "must be a batch of ids"),
        ([2.0, 3.0], {}, "index must hold integers"),
        ([True, False], {}, "index must hold integers"),
        ([2, None], {}, "index must hold integers"),
        (["a", "b"], {}, "'index' changed its type"),
        ([(1, 2), (1,)], {}, "tuples of different lengths"),
        ([torch.tensor([1, 2]), ("a", "b")], {}, r"list\(zip\(\*ids\)\)"),
    ],
)
def test_a_bad_batch_is_refused_and_the_others_stay_good(root, index, changes, message):
    with Writer(root, size=4) as writer:
        writer.log([0, 1], **GOOD)
        with pytest.raises(InputError, match=message):
            writer.log(index, **{**GOOD, **changes})
        writer.log([2, 3], **GOOD)
    result = only_result(root)
    assert (result.samples, result.duplicates, result.metrics["accuracy"]) == (4, 0, 0.5)


@pytest.mark.parametrize(
    ("columns", "task", "message"),
    [
        (
            {"logits": np.zeros((1, 3)), "target": np.zeros((1, 3), int)},
            None,
            "task=.*'multilabel'",
        ),
        ({"logits": np.zeros((1, 2, 3)), "target": np.zeros((1, 2), int)}, None, "task=.*'tokens'"),
        ({"pred": [[1]], "target": [[1]]}, None, "ambiguous.*'tokens'"),
        ({"pred": [0.5], "target": [1]}, None, "ambiguous.*'regression'"),
        ({"age": {"pred": [0.5], "target": [1]}}, None, "task={'age': ...}"),
        (
            {"logits": np.zeros((1, 3)), "target": [1]},
            "tokens",
            r"task='tokens' needs logits \[B, T, C\]",
        ),
        ({"logits": np.zeros((1, 3)), "label": [1]}, "classification", "needs .* target"),
        ({"weight": ["heavy"]}, None, "'weight' is reserved"),
        ({"draw": [0.5]}, None, "'draw' is reserved"),
    ],
)
def test_the_first_log_says_what_the_columns_lack(root, columns, task, message):
    with Writer(root, size=1, task=task) as writer, pytest.raises(InputError, match=message):
        writer.log([0], **columns)


def test_a_task_cannot_change_with_pythons_numbers(root):
    with Writer(root, size=2) as writer:
        writer.log([0], pred=[1], target=[1])
        with pytest.raises(InputError, match="pass task="):
            writer.log([1], pred=[0.5], target=[1.5])


def test_no_task_only_stores(root):
    with Writer(root, size=1, task="none") as writer:
        writer.log([0], pred=[0.5], target=[1])
    result = only_result(root)
    assert (result.metrics, list(result.to_pandas())) == ({}, ["index", "pred", "target"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": -1}, "size= must be at least 0"),
        ({"size": [1, 2]}, "size= must be an integer"),
        ({"step": 1.5}, "step= must be an integer"),
        ({"name": ""}, "name= must be"),
        ({"task": "clasification"}, "Did you mean 'classification'"),
        ({"metrics": [3]}, "metrics= takes names"),
        ({"metrics": [len]}, "aggregate=True.*aggregator watch ROOT --metrics module:name"),
        ({"meta": {"path": Path()}}, "meta= must be JSON"),
        ({"rank": 0}, "both rank= and world_size="),
        ({"rank": 2, "world_size": 2}, "0 <= rank < world_size"),
    ],
)
def test_bad_arguments_write_nothing(root, arguments, message):
    with pytest.raises(InputError, match=message):
        Writer(root, **{"size": 1, **arguments})
    assert not root.exists()


def test_a_root_that_cannot_be_written(root):
    root.write_text("a file")
    with pytest.raises(WriteError, match="Give a root that every rank can write to"):
        Writer(root, size=1)


def test_use_after_close(root):
    with Writer(root, size=1) as writer:
        writer.log([0], x=[1.0])
    writer.close()
    with pytest.raises(InputError, match="after the Writer was closed"):
        writer.log([1], x=[1.0])
    assert only_result(root).samples == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"scores": [[1.0]], "relevance": [1]}, r"'retrieval' needs .* 'scores' float \[B, \*\]"),
        (
            {"pred": [{"boxes": [[0, 0, 1, 1]], "score": [1]}]},
            "'detection' .*keys 'boxes', 'score'",
        ),
        ({"pred": ["Paris"], "target": [{"text": ["Paris"]}]}, "'text' needs .*keys 'text'"),
    ],
)
def test_columns_that_nearly_fit_a_task_get_its_form(root, columns, message):
    with pytest.raises(InputError, match=message):
        evaluate(root / "slip", columns)
    assert evaluate(root / "stored", columns, task="none").state == "complete"
