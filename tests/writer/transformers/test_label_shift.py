"""Each position's logits are scored against the label that the model's own loss uses."""

import math

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from tests.support.jobs import only_result
from tests.writer.transformers.trainer_models import WORDS, collate, make, make_trainer
from writer import InputError
from writer.transformers import attach_writer

XLM = {"emb_dim": 8, "n_layers": 1, "n_heads": 2, "init_std": 0.5, "embed_init_std": 0.5}
XLNET = {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "initializer_range": 0.5}
PROPHETNET = {
    "hidden_size": 8,
    "decoder_ffn_dim": 8,
    "num_decoder_layers": 1,
    "num_decoder_attention_heads": 2,
    "init_std": 0.5,
    "ngram": 1,
    "use_cache": False,
}
UNSHIFTED = {
    "XLMWithLMHeadModel": XLM,
    "FlaubertWithLMHeadModel": XLM,
    "XLNetLMHeadModel": XLNET,
    "ProphetNetForCausalLM": PROPHETNET,
}


def evaluate(root, model, samples, **options):
    trainer = make_trainer(root.parent / "checkpoints", model, **options)
    attach_writer(trainer, root, wait=False, aggregate=False)
    trainer.evaluate(samples)
    metrics = only_result(root).metrics
    return metrics["mean:loss"], math.log(metrics["perplexity"])


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSHIFTED)
def test_a_model_that_is_only_named_like_a_causal_one(root, name):
    kind, samples = getattr(hf, name), make("causal")[1]
    model = kind(kind.config_class(vocab_size=WORDS, **UNSHIFTED[name])).eval()
    loss = model(**collate(samples)).loss.item()
    assert evaluate(root, model, samples) == pytest.approx((loss, loss), rel=1e-5)


def test_labels_that_the_dataset_has_shifted(root):
    def own_loss(outputs, labels, num_items_in_batch):
        total = cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / num_items_in_batch

    def declaring(samples):
        batch = collate(samples)
        return {**batch, "shift_labels": batch["labels"]}

    model, samples = make("causal")
    loss = model(**collate(samples)).loss.item()
    for one in samples:
        one["labels"] = torch.cat([one["input_ids"][1:], torch.tensor([-100])])
    with pytest.raises(InputError, match="shifts them again"):
        evaluate(root / "twice", model, samples)
    found = evaluate(root / "bare", model, samples, compute_loss_func=own_loss)
    assert found == pytest.approx((loss, loss), 1e-5)
    options = {"compute_loss_func": own_loss, "data_collator": declaring}
    assert evaluate(root / "told", model, samples, **options) == pytest.approx((loss, loss), 1e-5)


def test_repeated_tokens_are_not_taken_for_shifted_labels(root):
    model, samples = make("causal")
    for one in samples:
        one["input_ids"][:] = 5  # the labels are the same tensor
    loss = model(**collate(samples)).loss.item()
    assert evaluate(root, model, samples) == pytest.approx((loss, loss), rel=1e-5)


class Wrapper(torch.nn.Module):
    def __init__(self, inner, scale=1):
        super().__init__()
        self.inner, self.scale = inner, scale

    def forward(self, input_ids=None, attention_mask=None, labels=None, tokens=None, **more):
        tokens = input_ids if tokens is None else tokens
        output = self.inner(tokens, attention_mask=attention_mask, labels=labels, **more)
        return {"loss": self.scale * output.loss, "logits": output.logits}


@pytest.mark.parametrize(("key", "scale"), [("input_ids", 1), ("input_ids", 2), ("tokens", 1)])
def test_a_causal_model_in_a_wrapper_of_any_name(root, key, scale):
    model, samples = make("causal")
    loss = model(**collate(samples)).loss.item()
    for one in samples:
        one[key] = one.pop("input_ids")
    found = evaluate(root, Wrapper(model, scale), samples)
    assert found == pytest.approx((scale * loss, loss), rel=1e-5)


def tuned(kind, method="Prompt"):
    peft, (model, samples) = pytest.importorskip("peft"), make(kind)
    task = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}[kind]
    config = getattr(peft, f"{method}TuningConfig")(task_type=task, num_virtual_tokens=3)
    return peft.get_peft_model(model, config).eval(), samples


@pytest.mark.parametrize(
    ("kind", "method"), [("causal", "Prompt"), ("causal", "Prefix"), ("seq2seq", "Prompt")]
)
def test_a_tuned_prompt(root, kind, method):
    model, samples = tuned(kind, method)
    for one in samples[:4]:  # the first batch cannot show whether first labels are scored
        one["labels"] = torch.cat([torch.tensor([-100]), one["labels"][1:]])
    loss = model(**collate(samples)).loss.item()
    assert evaluate(root, model, samples) == pytest.approx((loss, loss), rel=1e-5)


@pytest.mark.parametrize("kind", ["wrapped", "causal"])
def test_the_loss_alone(root, kind):
    model, samples = make("causal") if kind == "wrapped" else tuned(kind)
    model = Wrapper(model) if kind == "wrapped" else model
    arguments = {"prediction_loss_only": True}
    trainer = make_trainer(root.parent / "checkpoints", model, arguments=arguments)
    attach_writer(trainer, root, wait=False, aggregate=False)
    trainer.evaluate(samples)
    loss = model(**collate(samples))["loss"].item()
    assert only_result(root).metrics["mean:loss"] == pytest.approx(loss, rel=1e-5)


def test_a_prefix_with_a_loss_that_shows_nothing(root):
    model, samples = tuned("causal")
    with pytest.raises(InputError, match="first label to -100"):
        evaluate(root, Wrapper(model, scale=2), samples)
