"""Trains a tiny BERT, and keeps the checkpoint with the best exact F1. Nothing is downloaded.

torchrun --standalone --nproc-per-node 2 examples/transformers_trainer.py runs/bert
"""

import sys
from typing import Any

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from writer.transformers import attach_writer


def make_samples(count: int) -> list[dict[str, Any]]:
    """The label says whether the first token is odd."""
    return [{"input_ids": row, "label": int(row[0] % 2)} for row in torch.randint(1, 9, (count, 6))]


def main(folder: str) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=9,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    arguments = TrainingArguments(
        f"{folder}/checkpoints",
        use_cpu=not torch.cuda.is_available(),
        learning_rate=1e-2,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="f1_macro",
        load_best_model_at_end=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=make_samples(256),
        eval_dataset=make_samples(101),
    )
    attach_writer(trainer, f"{folder}/evals")
    trainer.train()
    if trainer.is_world_process_zero():
        print(f"best F1: {trainer.state.best_metric}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
