"""Trainers that have a `compute_metrics`, to run with a writer and without."""

import numpy as np
import transformers as hf

from tests.writer.transformers.trainer_models import BERT, make, make_tokenizer, make_trainer


def describe(name, value):
    """Yields enough about nested arrays to tell any change of type, shape, order or padding."""
    if isinstance(value, np.ndarray):
        yield f"{name}_form", f"{value.dtype} {value.shape} {value.flags.writeable}"
        yield f"{name}_padding", (value == -100).sum()
        yield f"{name}_sum", (np.abs(value).ravel() * np.arange(1.0, value.size + 1)).sum()
    elif value is not None:
        yield f"{name}_type", type(value).__name__
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from describe(f"{name}_{key}", part)


def make_function(tokenizer):
    def compute_metrics(given):
        found = {"generation_kept": 1, "undefined": float("nan"), "by_class": [1, 2]}
        for field in ("predictions", "label_ids", "inputs", "losses"):
            found.update(describe(field, getattr(given, field)))
        pred = given.predictions
        if isinstance(pred, np.ndarray) and pred.dtype == np.int64:
            found["text"] = "|".join(tokenizer.batch_decode(np.where(pred < 0, 0, pred)))
        return found

    return compute_metrics


def cases():
    tokenizer = make_tokenizer()
    uneven = {"data_collator": hf.DataCollatorForSeq2Seq(tokenizer)}
    small = {"per_device_eval_batch_size": 2}
    included = {**small, "include_for_metrics": ["inputs", "loss"]}
    yield "included", *make("tagging"), {**uneven, "arguments": included}

    def shrink(logits, labels):
        return {"best": logits.argmax(-1), "more": [logits.max(-1)[0].half(), labels > 5]}

    shrinking = {"preprocess_logits_for_metrics": shrink, "arguments": small}
    yield "shrunk", *make("causal"), {**uneven, **shrinking}
    arguments = {**small, "predict_with_generate": True, "generation_max_length": 6}
    generating = {"kind": hf.Seq2SeqTrainer, "arguments": arguments}
    yield "generation", *make("seq2seq"), {**uneven, **generating}
    _, samples = make("classification")
    spans = [
        {"input_ids": one["input_ids"], "start_positions": at % 3, "end_positions": 2}
        for at, one in enumerate(samples)
    ]
    model = hf.BertForQuestionAnswering(hf.BertConfig(**BERT))
    yield "spans", model, spans, {"data_collator": hf.DataCollatorWithPadding(tokenizer)}


def evaluate_all(folder, attach):
    function, seen = make_function(make_tokenizer()), {}
    for name, model, samples, options in cases():
        trainer = make_trainer(folder, model, compute_metrics=function, **options)
        attach(trainer)
        lists = [
            {k: np.asarray(v).tolist() for k, v in one.items() if k != "id"} for one in samples
        ]
        seen.update(trainer.evaluate(lists, metric_key_prefix=name))
    model, samples = make("classification")
    arguments = {
        "max_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "metric_for_best_model": "label_ids_sum",
        "load_best_model_at_end": True,
    }
    data = {"train_dataset": samples, "eval_dataset": samples}
    trainer = make_trainer(folder, model, arguments=arguments, compute_metrics=function, **data)
    attach(trainer)
    trainer.train()
    return {**seen, "best": [trainer.state.best_global_step, trainer.state.best_metric]}
