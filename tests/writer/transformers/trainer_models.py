"""Tiny models, with data for each."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models

SIZE, WORDS = 13, 20
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
if not hasattr(hf.TrainingArguments, "train_sampling_strategy"):
    BY_LENGTH = {"group_by_length": True}
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
BART = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}


def bert(kind, **settings):
    return lambda: kind(hf.BertConfig(**BERT, **settings))


def t5():
    config = hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, initializer_factor=3.0, **T5)
    return hf.T5ForConditionalGeneration(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**BERT, pad_token_id=0, eos_token_id=1))


def bart_decoder():
    return hf.BartForCausalLM(hf.BartConfig(vocab_size=WORDS, init_std=0.5, **BART))


SEQUENCE = hf.BertForSequenceClassification
# Each kind's model, and how a sample's tokens give its labels.
KINDS = {
    "classification": (bert(SEQUENCE, num_labels=3), lambda x: x[0] % 3),
    "regression": (bert(SEQUENCE, num_labels=1), lambda x: x[0] / 7),
    "multilabel": (bert(SEQUENCE, num_labels=3), lambda x: (x[:3] % 2).float()),
    "tagging": (bert(hf.BertForTokenClassification, num_labels=3), lambda x: x % 3),
    "masked": (bert(hf.BertForMaskedLM), lambda x: x.masked_fill(x % 2 == 0, -100)),
    "causal": (llama, lambda x: x),
    "shifted": (bart_decoder, lambda x: x.roll(-1)),
    "seq2seq": (t5, lambda x: x[1:].flip(0)),
}


def make(kind):
    build, label = KINDS[kind]
    torch.manual_seed(0)
    rows = [torch.randint(3, WORDS, (3 + at % 5,)) for at in range(SIZE)]
    samples = [
        {"id": at, "input_ids": x, "attention_mask": torch.ones_like(x), "labels": label(x)}
        for at, x in enumerate(rows)
    ]
    return build().eval(), samples


def collate(samples):
    """Pads to a fixed width, as dispatching needs."""

    def stack(key):
        values = [one[key] for one in samples]
        if values[0].is_floating_point() or not values[0].ndim:
            return torch.stack(values)
        fill = -100 if key == "labels" else 0
        return torch.stack(
            [torch.nn.functional.pad(x, (0, 8 - len(x)), value=fill) for x in values]
        )

    return {key: stack(key) for key in samples[0] if key != "id"}


def make_tokenizer():
    words = ["<pad>", "</s>", "<mask>", *(f"w{at}" for at in range(3, WORDS))]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", mask_token="<mask>"
    )


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def make_trainer(folder, model, kind=hf.Trainer, arguments=None, **options):
    arguments = {"per_device_eval_batch_size": 4, "disable_tqdm": True, **(arguments or {})}
    arguments = hf.Seq2SeqTrainingArguments(str(folder), use_cpu=True, report_to=[], **arguments)
    return kind(model, arguments, **{"data_collator": collate, **options})
