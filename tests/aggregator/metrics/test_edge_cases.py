"""The smallest inputs on which metrics usually go wrong."""

import numpy as np
import pytest
import torch

from tests.support.jobs import evaluate, only_result, write_ranks


def test_a_batch_of_logits_within_0_and_1_is_not_taken_for_probabilities(root):
    result = evaluate(root, {"logits": [0.9, 2.0], "target": [0, 1]}, ["auroc"], batch_size=1)
    assert result.metrics == {"auroc": 1.0}


@pytest.mark.parametrize(("column", "accuracy"), [("logits", 1.0), ("probs", 0.0)])
def test_the_name_says_what_scores_are(root, column, accuracy):
    assert evaluate(root, {column: [0.2, 0.4], "target": [1, 1]}).metrics["accuracy"] == accuracy


def test_a_probability_out_of_range(root):
    assert (
        evaluate(root / "rounded", {"probs": [0.3, 1.00001], "target": [0, 1]}).metrics["auroc"]
        == 1
    )
    result = evaluate(root / "wrong", {"probs": [0.3, 1.2], "target": [0, 1]})
    assert result.state == "failed"
    assert "id 1: column 'probs' holds 1.2" in result.error


@pytest.mark.parametrize("target", [3, -1])
def test_a_target_that_is_no_class(root, target):
    result = evaluate(root, {"logits": np.zeros((2, 3)), "target": [0, target]})
    assert f"id 1: column 'target' holds {target}, but the labels run from 0 to 2" in result.error


def test_a_class_that_occurs_nowhere(root):
    result = evaluate(root, {"pred": [0, 2, 2], "target": [0, 0, 2]}, ["f1_macro", "f1_per_class"])
    assert result.metrics == {
        "f1_macro": 2 / 3,
        "f1_per_class/0": 2 / 3,
        "f1_per_class/1": None,
        "f1_per_class/2": 2 / 3,
    }
    assert "neither predicted nor a target" in result.notes["f1_per_class/1"]


def test_only_one_label_value(root):
    result = evaluate(root, {"probs": [0.2, 0.8], "target": [1, 1]}, ["auroc", "accuracy", "mcc"])
    assert result.metrics == {"auroc": None, "accuracy": 0.5, "mcc": None}
    assert "no negative samples" in result.notes["auroc"]


@pytest.mark.parametrize("scores", [[np.nan, np.nan], [5.0, np.nan], [-np.inf, -np.inf]])
def test_nan_scores_make_their_metrics_null(root, scores):
    batch = {"logits": np.array([[2, 1], scores]), "target": [0, 0], "loss": [1.0, 2.0]}
    write_ranks(root, [[], [([0, 1], batch)]], size=2)
    result = only_result(root)
    assert result.state == "complete"
    assert {key: v for key, v in result.metrics.items() if v is not None} == {"mean:loss": 1.5}
    assert "id 1, logged by rank 1" in result.notes["accuracy"]


def test_nan_in_an_ignored_token_does_no_harm(root):
    logits = np.array([[[2.0, 1.0], [np.nan, np.nan]]])
    result = evaluate(root, {"logits": logits, "target": [[0, -100]]}, task="tokens")
    assert result.metrics["accuracy"] == 1


def test_tokens_that_are_not_aligned(root):
    columns = {"logits": np.zeros((1, 3, 2)), "target": np.array([[0, 1]])}
    with pytest.warns(UserWarning, match=r"They need \[B, T, C\]"):
        result = evaluate(root, columns, task="tokens")
    assert "has 3 tokens where 'target' has 2" in result.error


def test_regression_never_broadcasts(root):
    with pytest.warns(UserWarning, match=r"'pred' is \[2, 2\] and its target is \[2\]"):
        result = evaluate(root, {"pred": np.zeros((2, 2)), "target": np.zeros(2)})
    assert "same shape" in result.error


def test_an_infinite_value_is_null(root):
    result = evaluate(root, {"pred": [np.inf, 1.0], "target": [0.0, 1.0]}, ["mse"])
    assert result.metrics == {"mse": None}
    assert "inf" in result.notes["mse"]


def test_bfloat16_is_exact(root):
    pred = torch.tensor([1.0078125, 131072], dtype=torch.bfloat16)
    assert evaluate(root, {"pred": pred, "target": [1.0, 131072.0]}).metrics["mae"] == 0.00390625


def test_a_negative_weight(root):
    assert "'weight' is negative" in evaluate(root, {"loss": [1.0, 2.0], "weight": [1, -1]}).error


def test_an_ignore_label_is_never_scored_as_a_class(root):
    assert evaluate(root / "a", {"pred": [0, 1], "target": [0, -100]}).metrics["f1_macro"] == 1
    assert (
        "holds -1" in evaluate(root / "b", {"pred": [[0]], "target": [[-1]]}, task="tokens").error
    )


def test_columns_that_nearly_name_a_task(root):
    result = evaluate(root / "a", {"logits": [0.5], "labels": [1]})
    assert "log 'labels' as 'target'" in result.notes["task"]
    assert (
        "its own target" in evaluate(root / "b", {"a": {"pred": [1]}, "target": [1]}).notes["task"]
    )
