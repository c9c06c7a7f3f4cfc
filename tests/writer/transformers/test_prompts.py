"""A decoder generates from each row's prompt alone."""

import pytest
import torch
import transformers as hf

from tests.support.jobs import only_result
from tests.writer.transformers.trainer_models import collate, make, make_tokenizer, make_trainer
from writer import InputError
from writer.transformers import attach_writer


def predict(root, model, samples, **generation):
    options = {"processing_class": make_tokenizer(), "arguments": {"predict_with_generate": True}}
    trainer = make_trainer(root.parent / "checkpoints", model, hf.Seq2SeqTrainer, **options)
    attach_writer(trainer, root, wait=False, aggregate=False)
    trainer.predict(samples, **generation)
    return only_result(root)


@pytest.mark.parametrize("holds_answers", [True, False])
def test_neither_the_answer_nor_padding_is_continued(root, holds_answers):
    (model, samples), tokenizer = make("causal"), make_tokenizer()
    texts, answers = [], []
    for one in samples:
        prompt = one["input_ids"]
        if holds_answers:
            prompt, answer = prompt[:-2], prompt[-2:]
            one["labels"] = torch.cat([torch.full_like(prompt, -100), answer])
            answers.append(tokenizer.decode(answer))
        else:
            del one["labels"]
        new = model.generate(prompt[None], max_new_tokens=3)[0, len(prompt) :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    result = predict(root, model, samples, max_new_tokens=3)
    assert list(result.to_pandas()["pred"]) == texts
    assert len(set(texts)) > 1
    if holds_answers:
        assert list(result.to_pandas()["target"]) == answers
        assert result.metrics["mean:loss"] == pytest.approx(model(**collate(samples)).loss.item())


@pytest.mark.parametrize("ignored", [[], [0, 2]])
def test_rows_with_no_prompt_or_several_answers(root, ignored):
    model, samples = make("causal")
    for one in samples:
        one["labels"] = one["labels"].clone()
        one["labels"][ignored] = -100
    with pytest.raises(InputError, match="a prompt and then one answer"):
        predict(root, model, samples, max_new_tokens=1)


def test_the_first_batch_has_the_same_limit_as_the_rest(root):
    model, samples = make("seq2seq")
    model.generation_config.suppress_tokens = [0, 1, 2]
    texts = predict(root, model, samples[:1] * 5).to_pandas()["pred"]
    assert len({len(text.split()) for text in texts}) == 1
