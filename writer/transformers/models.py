"""Reads the Trainer's model, and the labels and outputs of a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from writer.loader.fields import named_fields

GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def unwrapped_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper


def is_a(model: Any, *endings: str) -> bool:
    return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)


def setting(model: Any, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


def has_encoder(model: Any) -> bool:
    """Whether the model, or one that it wraps, is an encoder-decoder."""
    if (own := setting(model, "is_encoder_decoder")) is not None:
        return bool(own)
    return any(map(has_encoder, model.children()))


def labels_of(trainer: Any, batch: Mapping[str, Any]) -> Any:
    import torch

    labels = batch.get(trainer.label_names[0] if len(trainer.label_names) == 1 else "labels")
    return labels if isinstance(labels, torch.Tensor) else None


def tensors_of(outputs: Any) -> list[Any]:
    """The tensors in a model's output, without scalars such as an auxiliary loss."""
    import torch

    if (fields := named_fields(outputs)) is not None:
        outputs = fields["logits"] if "logits" in fields else list(fields.values())
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [one for one in listed if isinstance(one, torch.Tensor) and one.ndim]
