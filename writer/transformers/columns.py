"""What to log for the usual kinds of model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from writer.errors import InputError
from writer.format.columns import IGNORED_LABEL
from writer.logits import token_nll, top_k
from writer.transformers.alignment import Alignment, Shift
from writer.transformers.models import (
    GENERATIVE,
    has_encoder,
    is_a,
    labels_of,
    setting,
    tensors_of,
    unwrapped_model,
)

TaskAndColumns = tuple[str | None, dict[str, Any]]


def usual_columns(
    trainer: Any, batch: Mapping[str, Any], outputs: Any, alignment: Alignment
) -> TaskAndColumns:
    """The task and the columns to log for one batch of a known kind of model.

    Raises `InputError` for a model whose outputs could mean anything.
    """
    model, labels = unwrapped_model(trainer), labels_of(trainer, batch)
    if getattr(trainer.args, "predict_with_generate", False):
        return None, _texts(trainer, batch, outputs, labels)
    tensors, found = tensors_of(outputs), None
    if tensors and len(trainer.label_names) <= 1:
        logits = tensors[0]
        labels = None if labels is None else labels.to(logits.device)
        if logits.ndim <= 2 and (len(tensors) == 1 or is_a(model, "Classification", "Choice")):
            found = _per_sample(model, logits, labels)
        elif logits.ndim == 3:
            found = _per_token(model, *alignment.paired(batch, logits), alignment.shift)
    if found is None:
        raise InputError(
            f"Cannot tell what to log for {type(model).__name__}, whose outputs have shapes "
            f"{[list(one.shape) for one in tensors]} and whose labels are {trainer.label_names}. "
            "Pass attach_writer a function, such as "
            "columns=lambda batch, outputs: {'pred': ..., 'target': batch['labels']}."
        )
    return found


def _labelled(task: str, columns: dict[str, Any], labels: Any) -> TaskAndColumns:
    return (None, columns) if labels is None else (task, {**columns, "target": labels})


def _per_sample(model: Any, logits: Any, labels: Any) -> TaskAndColumns | None:
    problem = setting(model, "problem_type")
    has_one_output = logits.shape[1:].numel() == 1
    if problem == "multi_label_classification":
        return _labelled("multilabel", {"logits": logits}, labels)
    if problem == "regression" or (has_one_output and is_a(model, "Classification")):
        return _labelled("regression", {"pred": logits}, labels)
    if labels is None:
        return None, {"logits": logits}
    if has_one_output or labels.is_floating_point() or labels.numel() != len(logits):
        return None
    return _labelled("classification", {"logits": logits}, labels.reshape(-1))


def _per_token(model: Any, logits: Any, labels: Any, shift: Shift) -> TaskAndColumns | None:
    if is_a(model, "ForTokenClassification"):
        return _labelled("tokens", {"logits": logits}, labels)
    is_language = shift is not Shift.NONE or is_a(model, "ForMaskedLM", *GENERATIVE)
    if not is_language or (labels is not None and labels.shape != logits.shape[:2]):
        return None
    pred = top_k(logits, 1)["pred"]
    if labels is None:
        return None, {"pred": pred}
    pred = pred.masked_fill(labels == IGNORED_LABEL, IGNORED_LABEL)
    return "tokens", {**token_nll(logits, labels, shift=False), "pred": pred, "target": labels}


def _texts(trainer: Any, batch: Mapping[str, Any], generated: Any, labels: Any) -> dict[str, Any]:
    if not hasattr(trainer.processing_class, "batch_decode"):
        raise InputError(
            "Generated tokens cannot be decoded without a tokenizer. Pass "
            "processing_class=tokenizer to the Trainer, or columns= to attach_writer."
        )
    if not has_encoder(unwrapped_model(trainer)) and "input_ids" in batch:
        generated = generated[:, batch["input_ids"].shape[1] :]  # a decoder repeats its prompt

    def decode(tokens: Any) -> Any:
        rows = [[token for token in row if token != IGNORED_LABEL] for row in tokens.tolist()]
        return trainer.processing_class.batch_decode(rows, skip_special_tokens=True)

    return {"pred": decode(generated)} | ({} if labels is None else {"target": decode(labels)})
