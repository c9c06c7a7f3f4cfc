from collections import UserList

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import GenerationConfig, Seq2SeqTrainer, Trainer

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.writer.transformers.trainer_models import (
    BY_LENGTH,
    SIZE,
    Stream,
    collate,
    make,
    make_tokenizer,
    make_trainer,
)
from writer import InputError
from writer.transformers import attach_writer


class Sizes(UserList):
    """A collator that lists its batches' sizes. A trial's calls are undone."""

    stop_after = None

    def __call__(self, samples):
        if len(self) == self.stop_after:
            raise ZeroDivisionError
        self.data = [*self.data, len(samples)]
        return collate(samples)


def attached(root, model, stop_after=None, writing=None, **options):
    """A Trainer, and a list that fills with the size of each batch that it loads."""
    sizes = Sizes()
    sizes.stop_after = stop_after
    trainer = make_trainer(root.parent / "checkpoints", model, data_collator=sizes, **options)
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
def test_a_rerun_checks_what_is_done_and_does_what_is_left(root, method, arguments):
    model, samples = make("causal")
    interrupt(root, model, samples, method, arguments=arguments)
    for checked, expected in ((8, [4, 1]), (SIZE, []), (0, [])):
        writing = {"recheck": bool(checked)}
        trainer, sizes = attached(root, model, writing=writing, arguments=arguments)
        output = getattr(trainer, method)(samples)
        metrics = {k.partition("_")[2]: v for k, v in getattr(output, "metrics", output).items()}
        assert sum(sizes) == 2 * checked + sum(expected)
        assert sizes[len(sizes) - len(expected) :] == expected
        assert "loss" not in metrics
        done = metrics["samples_per_second"] * metrics["runtime"]
        assert done == pytest.approx(sum(expected), rel=0.1)
    result = only_result(root)
    assert (result.samples, result.duplicates, result.tasks) == (SIZE, 0, {"": "tokens"})
    assert result.metrics["mean:loss"] == pytest.approx(model(**collate(samples)).loss.item())


def pad_to_the_longest(samples):
    return {
        key: pad_sequence([one[key] for one in samples], True, -100 * (key == "labels"))
        for key in ("input_ids", "attention_mask", "labels")
    }


def generating(root, model, writing=None, **arguments):
    options = {"kind": Seq2SeqTrainer, "processing_class": make_tokenizer()}
    arguments = {"predict_with_generate": True, **arguments}
    return attached(root, model, writing=writing, arguments=arguments, **options)


@pytest.mark.parametrize("kind", ["tagging", "causal", "seq2seq"])
def test_another_prompt_or_order_is_refused_and_other_padding_is_not(root, kind):
    model, samples = make(kind)
    model.generation_config = GenerationConfig(max_length=6, decoder_start_token_id=0)
    prompted = [{**one, "input_ids": 22 - one["input_ids"]} for one in samples]

    def evaluate(data, batch_size):
        trainer, _ = (generating if kind == "seq2seq" else attached)(root, model)
        trainer.args.per_device_eval_batch_size = batch_size
        trainer.data_collator = pad_to_the_longest
        trainer.evaluate(data)

    evaluate(samples, 4)
    shards = sorted(root.rglob("*.parquet"))
    for changed in (prompted, samples[::-1]):
        with pytest.raises(InputError, match='has changed since resume="key" was begun'):
            evaluate(changed, 4)
    evaluate(samples, 3)
    assert sorted(root.rglob("*.parquet")) == shards


def test_other_generation_settings_are_another_evaluation(root):
    model, samples = make("seq2seq")

    def lengths(passed=None, writing=None, **arguments):
        """The longest answer, or None if nothing was left to do."""
        trainer, sizes = generating(root, model, {"recheck": False, **(writing or {})}, **arguments)
        trainer.predict(samples[:2], **(passed or {}))
        return (
            max(len(one.split()) for one in only_result(root).to_pandas()["pred"])
            if sizes
            else None
        )

    model.generation_config.suppress_tokens = [0, 1, 2]
    assert [lengths({"max_new_tokens": n}) for n in (2, 3, 2)] == [2, 3, None]
    assert [lengths(generation_max_length=n) for n in (5, 6, 5)] == [4, 5, None]
    assert (
        lengths(
            {
                "generation_config": GenerationConfig(
                    **{**model.generation_config.to_diff_dict(), "max_new_tokens": 6}
                )
            }
        )
        == 6
    )
    model.generation_config.max_new_tokens = 7
    assert [lengths(), lengths(), lengths({"max_new_tokens": 3})] == [7, None, None]
    with pytest.raises(InputError, match=r'reuse="key" cannot .* other generation settings'):
        lengths({"num_beams": 2}, {"resume": "new", "reuse": "key"})


@pytest.mark.slow
@pytest.mark.parametrize("api", ["lora", "prefix", "transformers"])
def test_each_active_adapter_gets_its_own_number(root, api):
    peft = pytest.importorskip("peft")
    model, samples = make("causal")
    samples = samples[:4]
    config = peft.LoraConfig(init_lora_weights=False)
    if api == "prefix":
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    if api == "transformers":
        model.add_adapter(config)
        model.add_adapter(config, "other")
    else:
        model = peft.get_peft_model(model, config)
        model.add_adapter("other", config)
    model.eval()
    losses = []

    def check(is_new):
        trainer, sizes = attached(
            root,
            model,
            writing={"recheck": False},
            arguments={"label_names": ["labels"], "remove_unused_columns": False},
        )
        trainer.evaluate(samples)
        assert bool(sizes) == is_new
        losses.append(model(**collate(samples)).loss.item())
        assert only_result(root).metrics["mean:loss"] == pytest.approx(losses[-1])

    for name in ("default", "other"):
        model.set_adapter(name)
        check(is_new=True)
    if api == "transformers":
        model.disable_adapters()
        check(is_new=True)
        model.enable_adapters()
    else:
        with model.disable_adapter():
            check(is_new=True)
    model.set_adapter("default")
    check(is_new=False)
    assert len(set(losses)) == 3


def test_reuse_takes_a_smaller_evaluation(root):
    model, samples = make("classification")
    attached(root, model)[0].evaluate(samples[:8])
    trainer, sizes = attached(root, model, writing={"resume": "new", "reuse": "key"})
    trainer.evaluate(samples)
    assert (sum(sizes), sizes[-2:]) == (2 * 8 + 5, [4, 1])
    loss = model(**collate(samples)).loss.item()
    assert only_result(root).metrics["mean:loss"] == pytest.approx(loss)


def test_a_batch_sampler_of_ones_own_keeps_its_batches(root):
    class Budgeted(Trainer):
        def get_eval_dataloader(self, data):
            batches = [[0, 5, 10], [1, 2, 3, 4, 6], [7, 8, 9, 11, 12]]
            loader = DataLoader(data, batch_sampler=batches, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader)

    model, samples = make("classification")
    trainer, sizes = attached(root, model, kind=Budgeted)
    trainer.evaluate(samples)
    assert sorted(sizes) == [3, 5, 5]
    assert only_result(root).samples == SIZE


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
    attached(root, model, writing={"reuse": "old"}, arguments=arguments, **data)[0].train()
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
