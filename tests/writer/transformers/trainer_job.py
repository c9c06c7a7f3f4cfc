"""Many Trainers in one job. Each rank saves what it was told, for the test to read."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from accelerate import Accelerator

from tests.writer.transformers import own_function
from tests.writer.transformers.trainer_models import (
    BY_LENGTH,
    KINDS,
    Stream,
    make,
    make_tokenizer,
    make_trainer,
)
from writer import GatherlessError
from writer.transformers import attach_writer

LOADERS = {
    "split": {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": 6},
    "dispatch": {"accelerator_config": {"dispatch_batches": True}},
    "uneven": {"accelerator_config": {"even_batches": False}},
    "drop-last": {"dataloader_drop_last": True},
    "by-length": BY_LENGTH,
    "idle-ranks": {"per_device_eval_batch_size": 16},
    "inputs": {"include_for_metrics": ["inputs"]},
}


class Doubled(hf.Trainer):
    """Its steps gather per-sample tensors, as those of TRL's `DPOTrainer` do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        sizes = [None] * self.accelerator.num_processes
        torch.distributed.all_gather_object(sizes, len(labels))
        assert set(sizes) == {len(labels)}
        outputs = model(**inputs)
        return 2 * torch.nn.functional.cross_entropy(outputs.logits, labels), outputs


def evaluations(folder):
    def attached(name, model, writing=None, **options):
        trainer = make_trainer(folder / "checkpoints", model, **options)
        attach_writer(trainer, folder / "evals", **(writing or {}))
        return lambda data, **more: trainer.evaluate(data, metric_key_prefix=name, **more)

    for kind in KINDS:
        model, samples = make(kind)
        yield attached(kind, model)(samples)

    model, samples = make("causal")
    for name, arguments in LOADERS.items():
        yield attached(name, model, arguments=arguments)(samples)
    yield attached("stream", model)(Stream(samples))
    named = Stream([{**one, "id": f"doc-{one['id']:02}"} for one in samples])
    sharded = {"accelerator_config": {"dispatch_batches": False}}
    yield attached("named", model, arguments=sharded)(named)

    model, samples = make("masked")
    masker = hf.DataCollatorForLanguageModeling(make_tokenizer(), mlm_probability=0.6)
    unlabelled = [{"input_ids": one["input_ids"]} for one in samples]
    yield attached("random-masks", model, data_collator=masker)(unlabelled)

    model, samples = make("seq2seq")
    yield attached(
        "generation",
        model,
        kind=hf.Seq2SeqTrainer,
        arguments={"predict_with_generate": True},
        processing_class=make_tokenizer(),
    )(samples, max_new_tokens=4)

    model, samples = make("classification")
    yield attached("subclass", model, kind=Doubled)(samples)
    yield attached("subclass-stream", model, kind=Doubled)(Stream(samples[:11]))
    yield attached("eleven", model, kind=Doubled)(samples[:11])
    yield attached("sets", model)({"all": samples, "few": samples[:5]})
    yield attached("later", model, {"wait": False})(samples)
    timing_out = {"aggregate": False, "timeout": 0}
    impossible = {
        "columns": lambda batch, logits: {"logits": logits, "target": batch["labels"] + 9}
    }
    for name, writing in (("unwatched", timing_out), ("impossible", impossible)):
        trainer = make_trainer(folder / "checkpoints", model)
        attach_writer(
            trainer, folder / ("elsewhere" if name == "unwatched" else "evals"), **writing
        )
        try:
            trainer.evaluate(samples, metric_key_prefix=name)
        except GatherlessError as error:
            yield {name: f"{type(error).__name__}: {error}"}


def train(folder):
    """The learning rate is 0, so no evaluation beats the first."""
    model, samples = make("classification")
    arguments = {
        "learning_rate": 0,
        "max_steps": 9,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "metric_for_best_model": "eval_train_accuracy",
        "load_best_model_at_end": True,
    }
    trainer = make_trainer(
        folder / "checkpoints",
        model,
        arguments=arguments,
        train_dataset=samples,
        eval_dataset={"train": samples},
        callbacks=[hf.EarlyStoppingCallback(2)],
    )
    attach_writer(trainer, folder / "evals")
    trainer.train()
    state = trainer.state
    return {"stopped": [state.global_step, state.best_global_step, state.best_metric]}


def main(folder):
    seen = {}
    refusal = mock.Mock(side_effect=AssertionError("the Trainer gathered"))
    with mock.patch.multiple(Accelerator, gather=refusal, pad_across_processes=refusal):
        for metrics in evaluations(folder):
            seen.update(metrics)
    seen.update(train(folder))
    accelerator = Accelerator(cpu=True)
    own = {"root": folder / "own", "compute_metrics": True}
    if accelerator.num_processes == 3:
        with mock.patch.multiple(Accelerator, pad_across_processes=refusal):
            found = own_function.evaluate_all(folder / "kept", partial(attach_writer, **own))
        (folder / f"own-{accelerator.process_index}.json").write_text(json.dumps(found))
    (folder / f"seen-{accelerator.process_index}.json").write_text(json.dumps(seen))
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
