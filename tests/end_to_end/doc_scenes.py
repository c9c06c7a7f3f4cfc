"""What the docs' Python blocks take for granted, and what they must leave behind.

`SCENES` is by page or heading, and each has two samples. `CHECKS` is by a name that a block sets.
"""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import writer
from aggregator import aggregate
from tests.support import evaluations
from tests.support.jobs import evaluate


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


def generation():
    async def ask(question):
        return question.upper()

    def generate(prompts):
        return [prompt.upper() for prompt in prompts]

    return {"ask": ask, "generate": generate, "questions": ["a", "b"], "answers": ["A", "C"]}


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
    "resume.md": generation,
    "transformers.md": transformers,
}


def accuracy_of(columns):
    return np.mean(columns["logits"].argmax(axis=1) == columns["target"])


def check_worst_loss(names):
    result = evaluate("mine", {"loss": [1.0, 7.0, 2.0]}, [names["worst_loss"]])
    assert result.metrics["worst_loss"] == 7


def check_mean_margin(names):
    columns = {"logits": np.array([[0.0, 5, 1], [3, 0, 1]]), "target": [1, 0]}
    assert evaluate("mine", columns, [names["mean_margin"]]).metrics["mean_margin"] == 3


def check_curves(names):
    columns = evaluations.classification()
    assert names["predictions"]["target"].tolist() == columns["target"].tolist()
    assert names["curves"]["accuracy"].tolist() == [accuracy_of(columns)]


def check_stop(names):
    assert accuracy_of(evaluations.classification()) < 0.9
    assert names["stop"] == [False]


def check_callbacks(names):
    from lightning.pytorch import Trainer

    from tests.writer.lightning.lightning_job import SAMPLES, Model, loader

    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=names["callbacks"])
    trainer.fit(Model(), loader(SAMPLES[:2]), loader(SAMPLES[:2]))
    (result,) = aggregate("evals")
    for best in (trainer.checkpoint_callback.best_model_score, names["callbacks"][2].best_score):
        assert float(best) == pytest.approx(result.metrics["f1_macro"])


def check_spans(names):
    import transformers

    trainer = names["trainer"]
    trainer.model = trainer.model_wrapped = transformers.BertForQuestionAnswering(
        trainer.model.config
    )
    trainer.label_names = ["start_positions", "end_positions"]
    samples = [{"input_ids": [1, 2], "start_positions": 0, "end_positions": 1}] * 2
    trainer.evaluate(samples)
    (result,) = aggregate("evals")
    assert {"start/accuracy", "end/accuracy"} <= result.metrics.keys()
    frame = result.to_pandas()
    assert (frame["start/target"].tolist(), frame["end/target"].tolist()) == ([0, 0], [1, 1])


def check_frame(names):
    assert names["frame"]["target"].tolist() == [0, 1]


CHECKS = {
    "worst_loss": check_worst_loss,
    "mean_margin": check_mean_margin,
    "curves": check_curves,
    "stop": check_stop,
    "callbacks": check_callbacks,
    "spans": check_spans,
    "frame": check_frame,
}
