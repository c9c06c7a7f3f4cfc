import pytest
import torch

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.writer.transformers.trainer_models import (
    BY_LENGTH,
    SIZE,
    Stream,
    collate,
    make,
    make_trainer,
)
from writer import InputError
from writer.transformers import attach_writer


def attached(root, model, stop_after=None, writing=None, **options):
    """A Trainer, and a list that fills with the size of each batch that it loads."""
    sizes = []

    def counting(samples):
        if len(sizes) == stop_after:
            raise ZeroDivisionError
        sizes.append(len(samples))
        return collate(samples)

    trainer = make_trainer(root.parent / "checkpoints", model, data_collator=counting, **options)
    writing = {"resume": "key", "wait": False, "aggregate": False, **(writing or {})}
    attach_writer(trainer, root, **writing)
    return trainer, sizes


def interrupt(root, model, samples, method="evaluate", **options):
    with pytest.raises(ZeroDivisionError):
        getattr(attached(root, model, stop_after=2, **options)[0], method)(samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "arguments"),
    [("evaluate", {}), ("predict", BY_LENGTH)],
)
def test_a_rerun_does_only_what_is_left(root, method, arguments):
    model, samples = make("causal")
    interrupt(root, model, samples, method, arguments=arguments)
    for expected in ([4, 1], []):
        trainer, sizes = attached(root, model, arguments=arguments)
        output = getattr(trainer, method)(samples)
        metrics = {k.partition("_")[2]: v for k, v in getattr(output, "metrics", output).items()}
        assert sizes == expected
        assert "loss" not in metrics
        done = metrics["samples_per_second"] * metrics["runtime"]
        assert done == pytest.approx(sum(expected), rel=0.1)
    result = only_result(root)
    assert (result.samples, result.tasks) == (SIZE, {"": "tokens"})
    assert result.metrics["mean:loss"] == pytest.approx(model(**collate(samples)).loss.item())


def test_other_weights_are_another_evaluation(root):
    model, samples = make("classification")
    interrupt(root, model, samples)
    with torch.no_grad():
        model.classifier.bias[0] += 1
    trainer, sizes = attached(root, model)
    trainer.evaluate(samples)
    assert sum(sizes) == SIZE


@pytest.mark.slow
def test_train_ignores_it(root):
    model, samples = make("classification")
    arguments = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "no"}
    data = {"train_dataset": samples, "eval_dataset": samples}
    attached(root, model, arguments=arguments, **data)[0].train()
    assert only_result(root).samples == SIZE
    assert not list(root.glob("*/*/resume-*"))


def test_declared_metrics_apply_only_where_there_are_labels(root):
    model, samples = make("classification")
    trainer, _ = attached(root, model, writing={"task": "classification", "metrics": "mcc"})
    trainer.evaluate(samples)
    trainer.predict([{k: v for k, v in one.items() if k != "labels"} for one in samples])
    labelled, unlabelled = aggregate(root)
    assert "mcc" in labelled.metrics
    assert (unlabelled.samples, unlabelled.metrics) == (SIZE, {})


def test_what_cannot_be_resumed_is_refused(root):
    model, samples = make("classification")
    with pytest.raises(InputError, match=r"cannot take resume=.*no positions"):
        attached(root, model)[0].evaluate(Stream(samples))
    dispatching = {"accelerator_config": {"dispatch_batches": True}}
    with pytest.raises(InputError, match=r"cannot take resume=.*dispatch_batches"):
        attached(root, model, arguments=dispatching)[0].evaluate(samples)
    for writing in ({"resume": True}, {"ranks": [0]}, {"commit_seconds": "soon"}, {"model": model}):
        with pytest.raises(InputError, match=f"{next(iter(writing))}="):
            attached(root, model, writing=writing)
