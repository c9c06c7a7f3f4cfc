"""What the docs' code blocks take for granted, by page or heading. Each has two samples."""

import functools
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, TensorDataset

import writer


def usual():
    torch.manual_seed(0)
    x, y = torch.randn(2, 4), torch.tensor([0, 1])
    dataset = TensorDataset(x, y)
    given = {"x": x, "y": y, "dataset": dataset, "loader": DataLoader(dataset, 2), "index": [0, 1]}
    given |= {"model": torch.nn.Linear(4, 2), "criterion": torch.nn.CrossEntropyLoss()}
    return {**given, "epoch": 0, "step": 0, "Writer": writer.Writer, "indexed": writer.indexed}


def language():
    return {"logits": torch.randn(2, 5, 7), "labels": torch.randint(7, (2, 5))}


def detection():
    truth = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
    found = {**truth, "scores": torch.tensor([0.5])}
    return {"model": lambda images: [found] * 2, "images": None, "targets": [truth] * 2}


def detection_3d():
    from examples.nuscenes_cars import Scenes, collate

    batch = collate([Scenes()[0], Scenes()[1]])
    names = {"sample_tokens": "token", "boxes": "pred", "truth": "target", "ego": "ego_translation"}
    return {name: batch[key] for name, key in names.items()}


def lightning():
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    from writer.lightning import WriterCallback

    return {one.__name__: one for one in (EarlyStopping, ModelCheckpoint, WriterCallback)}


def transformers():
    import transformers
    from accelerate import Accelerator

    from writer.transformers import attach_writer

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    bert = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=9, **sizes)
    )
    samples = [{"input_ids": [1, 2 + label], "labels": label} for label in range(2)]
    args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True)

    @functools.wraps(transformers.Trainer, updated=())
    def trainer(model, *arguments, **options):
        return transformers.Trainer(bert, *arguments, **options)

    given = {
        "Trainer": trainer,
        "args": args,
        "trainer": trainer(None, args),
        "accelerator": Accelerator(cpu=True),
    }
    return {
        **given,
        "train": samples,
        "validation": samples,
        "test_set": samples,
        "attach_writer": attach_writer,
    }


SCENES = {
    "Multilabel": lambda: {"logits": torch.randn(2, 3), "tags": torch.eye(2, 3)},
    "Tokens": language,
    "Language models": language,
    "Regression": lambda: {"model": lambda x: x.sum(1), "y": torch.rand(2)},
    "Text": lambda: {
        "tokenizer": SimpleNamespace(batch_decode=lambda ids, skip_special_tokens: ["a b", "c"]),
        "generated": None,
        "summaries": ["a b", "d"],
    },
    "Sampling": lambda: {"problem_ids": ["p", "q"], "numbers": [0, 0], "passed": [True, False]},
    "Semantic segmentation": lambda: {
        "logits": torch.randn(2, 3, 4, 4),
        "label_maps": torch.randint(3, (2, 4, 4)),
    },
    "Detection and instance masks": detection,
    "3D detection": detection_3d,
    "Retrieval": lambda: {
        "query_ids": [0, 1],
        "top_documents": [["d7"], ["d1"]],
        "top_scores": [[1.0], [2.0]],
    },
    "lightning.md": lightning,
    "transformers.md": transformers,
}
