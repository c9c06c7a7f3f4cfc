"""Generates from each row's prompt alone, without the answer or the padding that follows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from writer.errors import InputError
from writer.format.columns import IGNORED_LABEL
from writer.transformers.alignment import repeats
from writer.transformers.models import has_encoder, unwrapped_model

_TRAINERS_MAX_LENGTH = 20


def generate_from_prompts(
    trainer: Any, generate: Callable[..., Any], *args: Any, **inputs: Any
) -> Any:
    """Replaces `model.generate`. A decoder's new tokens start after the width of `input_ids`."""
    import torch
    from torch.nn.functional import pad

    config = inputs.get("generation_config") or getattr(trainer.model, "generation_config", None)
    limits = ("max_length", "max_new_tokens")
    if not any(inputs.get(name) or getattr(config, name, None) for name in limits):
        # Transformers 5 sets this after a process's first batch, which would have another limit.
        inputs["max_length"] = _TRAINERS_MAX_LENGTH
    tokens = inputs.get("input_ids")
    if tokens is None or has_encoder(unwrapped_model(trainer)):
        return generate(*args, **inputs)
    is_real = inputs.get("attention_mask", torch.ones_like(tokens)).bool()
    is_prompt = _prompts(tokens, is_real, inputs.get("labels"))
    if is_prompt[:, -1].all():
        return generate(*args, **inputs)
    width = int(is_prompt.sum(1).max())
    order = is_prompt.int().argsort(dim=1, stable=True)[:, -width:]  # pads on the left
    pad_ids = (getattr(one, "pad_token_id", None) for one in (trainer.processing_class, config))
    pad_id = next((one for one in pad_ids if one is not None), 0)
    inputs |= {"input_ids": tokens.masked_fill(~is_prompt, pad_id)}
    inputs |= {"attention_mask": is_prompt.long()}
    moved = {
        name: value.gather(1, order) if getattr(value, "shape", None) == tokens.shape else value
        for name, value in inputs.items()
        if name not in ("labels", "shift_labels", "position_ids")
    }
    return pad(generate(*args, **moved), (tokens.shape[1] - width, 0), value=pad_id)


def _prompts(tokens: Any, is_real: Any, labels: Any) -> Any:
    """Marks the tokens before each row's answer, which is the part that its labels repeat."""
    from torch.nn.functional import pad

    if getattr(labels, "shape", None) != tokens.shape:
        return is_real
    labels_as_inputs = (labels, pad(labels, (1, -1), value=IGNORED_LABEL))  # they may be shifted
    if (answers := next((one for one in labels_as_inputs if repeats(one, tokens)), None)) is None:
        return is_real
    is_answer = (answers != IGNORED_LABEL) & is_real
    is_prompt = is_real & (is_answer.cumsum(1) == 0)
    starts = is_answer & ~pad(is_answer, (1, -1))
    if not is_prompt.any(1).all() or (starts.sum(1) > 1).any():
        raise InputError(
            "With predict_with_generate, a row must be a prompt and then one answer, but a row's "
            "labels leave no prompt, or mark several answers. Set the labels to -100 everywhere "
            "but on the answer to generate. To continue whole rows, leave the labels out."
        )
    return is_prompt
