"""What to log for the usual kinds of model. Classes and shapes decide; values can only refuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from writer.errors import InputError
from writer.format.columns import IGNORED_LABEL
from writer.loader.fields import named_fields
from writer.logits import token_nll, top_k

_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Named like causal models, but their loss scores each position against its own label.
_UNSHIFTED = (
    "CpmAntForCausalLM",
    "FlaubertWithLMHeadModel",
    "ProphetNetForCausalLM",
    "XLMWithLMHeadModel",
    "XLNetLMHeadModel",
)
_ENOUGH_TOKENS = 3  # to tell shifted labels from chance

TaskAndColumns = tuple[str | None, dict[str, Any]]


def usual_columns(trainer: Any, batch: Mapping[str, Any], outputs: Any) -> TaskAndColumns:
    """The task and the columns to log for one batch of a known kind of model.

    Raises `InputError` for a model whose outputs could mean anything.
    """
    import torch

    model, labels = _unwrapped_model(trainer), _labels(trainer, batch)
    if getattr(trainer.args, "predict_with_generate", False):
        return None, _texts(trainer, batch, outputs, labels)
    if (fields := named_fields(outputs)) is not None:  # from a subclass's `prediction_step`
        outputs = fields["logits"] if "logits" in fields else list(fields.values())
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    # A mixture of experts puts its auxiliary loss, a scalar, before the logits.
    tensors = [one for one in listed if isinstance(one, torch.Tensor) and one.ndim]
    found = None
    if tensors and len(trainer.label_names) <= 1:
        logits = tensors[0]
        labels = None if labels is None else labels.to(logits.device)
        if logits.ndim <= 2 and (len(tensors) == 1 or _is_a(model, "Classification", "Choice")):
            found = _per_sample(model, logits, labels)
        elif logits.ndim == 3 and _is_a(model, "ForTokenClassification"):
            found = _labelled("tokens", {"logits": logits}, labels)
        elif logits.ndim == 3 and _is_a(model, "ForMaskedLM", *_CAUSAL):
            found = _language(logits, _scored_labels(model, batch, labels))
    if found is None:
        raise InputError(
            f"Cannot tell what to log for {type(model).__name__}, whose outputs have shapes "
            f"{[list(one.shape) for one in tensors]} and whose labels are {trainer.label_names}. "
            "Pass attach_writer a function, such as "
            "columns=lambda batch, outputs: {'pred': ..., 'target': batch['labels']}."
        )
    return found


def refuse_shifted_labels(trainer: Any, batch: Mapping[str, Any]) -> None:
    """Raises `InputError` if a causal model's labels are each position's next token already.

    Only a loss of the user's own can take those. This waits for the device.
    """
    labels, inputs = _token_labels(trainer, batch), batch.get("input_ids")
    if labels is None or getattr(inputs, "shape", None) != labels.shape:
        return
    if batch.get("shift_labels") is not None or not _shifts_labels(_unwrapped_model(trainer)):
        return
    labels, inputs = labels[:, :-1], batch["input_ids"].to(labels.device)
    is_own, is_next = labels == inputs[:, :-1], labels == inputs[:, 1:]
    is_scored = labels != IGNORED_LABEL
    # Most, not all: a short row's last label is a token that its inputs lack.
    if (is_next & ~is_own).sum() > (is_scored & ~is_next).sum() + _ENOUGH_TOKENS:
        raise InputError(
            "The labels are each position's next token, but a causal model's labels are shifted "
            "for it, so every token would be scored against the wrong one. Make the labels equal "
            "input_ids. If your own loss takes them shifted, have the collator return them as "
            "'shift_labels' too."
        )


def loss_weight(trainer: Any, batch: Mapping[str, Any]) -> Any:
    """The tokens that the batch's loss is a mean over, or None if it is a mean over samples."""
    if (labels := _token_labels(trainer, batch)) is None:
        return None
    return (_scored_labels(_unwrapped_model(trainer), batch, labels) != IGNORED_LABEL).sum()


def count_scored_tokens(
    trainer: Any, count: Any, batches: Sequence[Mapping[str, Any]], *args: Any, **kwargs: Any
) -> Any:
    """Has `count`, which gives the divisor of the Trainer's loss, count what `loss_weight` does.

    Transformers 4.57 counts a causal model's first label, which nothing predicts, and later
    releases skip it. The scored labels, behind one that is ignored, count the same in both.
    """
    from torch.nn.functional import pad

    def recounted(batch: Mapping[str, Any]) -> Mapping[str, Any]:
        labels = _token_labels(trainer, batch)
        if labels is None or labels is not batch.get("labels"):
            return batch
        scored = _scored_labels(_unwrapped_model(trainer), batch, labels)
        if scored is labels:
            return batch
        return {**batch, "labels": pad(scored, (1, 0), value=IGNORED_LABEL)}

    return count([recounted(batch) for batch in batches], *args, **kwargs)


def _unwrapped_model(trainer: Any) -> Any:
    try:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    except TypeError:  # Accelerate before 1.3
        model = trainer.accelerator.unwrap_model(trainer.model)
        model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper


def _is_a(model: Any, *endings: str) -> bool:
    return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)


def _setting(model: Any, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


def _labels(trainer: Any, batch: Mapping[str, Any]) -> Any:
    import torch

    labels = batch.get(trainer.label_names[0] if len(trainer.label_names) == 1 else "labels")
    return labels if isinstance(labels, torch.Tensor) else None


def _token_labels(trainer: Any, batch: Mapping[str, Any]) -> Any:
    labels = _labels(trainer, batch)
    return None if labels is None or labels.ndim != 2 or labels.is_floating_point() else labels


def _shifts_labels(model: Any) -> bool:
    # A lone decoder from the BART family takes labels that are shifted already.
    has_encoder = _setting(model, "is_encoder_decoder") or _setting(model, "decoder_layers")
    return _is_a(model, *_CAUSAL) and not (has_encoder or _is_a(model, *_UNSHIFTED))


def _scored_labels(model: Any, batch: Mapping[str, Any], labels: Any) -> Any:
    """The label that each position's logits are scored against."""
    from torch.nn.functional import pad

    if labels is None or not _shifts_labels(model):
        return labels
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"].to(labels.device)
    return pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def _labelled(task: str, columns: dict[str, Any], labels: Any) -> TaskAndColumns:
    return (None, columns) if labels is None else (task, {**columns, "target": labels})


def _per_sample(model: Any, logits: Any, labels: Any) -> TaskAndColumns | None:
    problem = _setting(model, "problem_type")
    has_one_output = logits.shape[1:].numel() == 1
    if problem == "multi_label_classification":
        return _labelled("multilabel", {"logits": logits}, labels)
    if problem == "regression" or (has_one_output and _is_a(model, "Classification")):
        return _labelled("regression", {"pred": logits}, labels)
    if labels is None:
        return None, {"logits": logits}
    if has_one_output or labels.is_floating_point() or labels.numel() != len(logits):
        return None
    return _labelled("classification", {"logits": logits}, labels.reshape(-1))


def _language(logits: Any, labels: Any) -> TaskAndColumns:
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
    if not _setting(_unwrapped_model(trainer), "is_encoder_decoder") and "input_ids" in batch:
        generated = generated[:, batch["input_ids"].shape[1] :]  # a decoder repeats its prompt

    def decode(tokens: Any) -> Any:
        rows = [[token for token in row if token != IGNORED_LABEL] for row in tokens.tolist()]
        return trainer.processing_class.batch_decode(rows, skip_special_tokens=True)

    return {"pred": decode(generated)} | ({} if labels is None else {"target": decode(labels)})
