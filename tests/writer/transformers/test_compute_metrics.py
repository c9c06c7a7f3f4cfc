"""What `attach_writer` refuses or logs. test_trainer.py compares the values in a real job."""

import threading

import pytest
import torch

from tests.support.jobs import only_result
from tests.writer.transformers.trainer_models import SIZE, make, make_trainer
from writer import EvaluationFailed, InputError
from writer.transformers import attach_writer


def count(given, compute_result=True):
    return {"count": len(given.label_ids)}


@pytest.mark.parametrize(
    ("building", "attaching", "message"),
    [
        ({"arguments": {"batch_eval_metrics": True}}, {}, "cannot go with batch_eval_metrics"),
        ({"arguments": {"eval_do_concat_batches": False}}, {}, "eval_do_concat_batches=False"),
        ({"compute_metrics": None}, {}, "has no compute_metrics"),
        ({"compute_metrics": threading.Lock().acquire}, {}, "cannot be pickled"),
        ({}, {"aggregate": False}, "cannot go with aggregate=False"),
        ({}, {"compute_metrics": count}, "Give the function to the Trainer"),
    ],
)
def test_what_cannot_equal_the_plain_trainer_is_refused(root, building, attaching, message):
    model, _ = make("classification")
    trainer = make_trainer(root.parent, model, **{"compute_metrics": count, **building})
    with pytest.raises(InputError, match=message):
        attach_writer(trainer, root, **{"compute_metrics": True, **attaching})


def test_columns_gets_the_ids_only_if_it_names_them(root):
    model, samples = make("classification")
    functions = {
        "ids": lambda batch, outputs, index: {"x": torch.as_tensor(index) * 2},
        "default": lambda batch, outputs, scale=7: {"x": [scale] * len(outputs)},
    }
    for name, columns in functions.items():
        trainer = make_trainer(root.parent, model)
        attach_writer(trainer, root, columns=columns, aggregate=False, wait=False)
        trainer.evaluate(samples, metric_key_prefix=name)
    assert only_result(root / "ids").to_pandas()["x"].tolist() == list(range(0, 2 * SIZE, 2))
    assert only_result(root / "default").to_pandas()["x"].tolist() == [7] * SIZE


@pytest.mark.slow
def test_with_names_resume_failures_and_no_labels(root):
    model, samples = make("classification")

    def thirteen_only(given):
        return {"share": 1 / (len(given.label_ids) == SIZE)}

    trainer = make_trainer(root.parent, model, compute_metrics=thirteen_only)
    attach_writer(trainer, root, compute_metrics=True, metrics={"eval_acc": "accuracy"}, resume="a")
    for _ in range(2):  # the second has nothing left to do
        found = trainer.evaluate(samples)
        assert found["eval_share"] == 1
        assert found["eval_acc"] == only_result(root / "eval").metrics["eval_acc"]
    with pytest.raises(EvaluationFailed, match=r"compute_metrics failed.*ZeroDivisionError"):
        trainer.evaluate(samples[:5], metric_key_prefix="few")
    unlabelled = [{"input_ids": one["input_ids"]} for one in samples]
    assert "test_share" not in trainer.predict(unlabelled).metrics
    trainer.preprocess_logits_for_metrics = lambda logits, labels: (logits, logits.sum())
    with pytest.raises(InputError, match=r"predictions/tuple:1 is a Tensor of shape \[\]"):
        trainer.evaluate(samples, metric_key_prefix="scalar")


@pytest.mark.slow
def test_metric_for_best_model_is_checked_against_the_names_given(root):
    model, _ = make("classification")
    metrics = {"macro": "f1_macro", "mine": len}

    def attach(best):
        trainer = make_trainer(root.parent, model, arguments={"metric_for_best_model": best})
        return attach_writer(trainer, root, metrics=metrics)

    for best in ("macro", "eval_mine", "mine/part", "median:x"):
        assert attach(best) == {}
    for best, hint in (("mien", "mine"), ("f1_micro", "macro")):
        with pytest.raises(InputError, match=f"Did you mean '{hint}'"):
            attach(best)
