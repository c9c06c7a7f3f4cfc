"""Reads the Trainer's model, and the labels and outputs of a step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from writer.frameworks.broadcast import Replicas
from writer.libraries.private import Need
from writer.loader.fields import named_fields

TRAINER = Need("transformers", "attach_writer", "open a Writer in a loop of your own")
GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def unwrapped_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper


def replicas_of(trainer: Any, *, compares: bool) -> Replicas:
    accelerator = trainer.accelerator
    layout = getattr(accelerator, "parallelism_config", None)
    is_split = (
        accelerator.distributed_type in ("XLA", "MEGATRON_LM")
        or max(TRAINER.get(trainer, "get_tp_size")(), getattr(layout, "tp_size", 1)) > 1
    )
    deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
    return Replicas(
        trainer.model,
        accelerator.num_processes,
        accelerator.is_main_process,
        _broadcast,
        is_data_parallel=compares and not is_split,
        is_sharded=trainer.is_fsdp_enabled or getattr(deepspeed, "zero_stage", 0) == 3,
    )


def _broadcast(value: Any) -> Any:
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([value])[0]


def best_loaded(trainer: Any) -> str | None:
    """The checkpoint that `load_best_model_at_end` has gone back to, if any."""
    went_back = trainer.args.load_best_model_at_end and not trainer.is_in_train
    return trainer.state.best_model_checkpoint if went_back else None


def step_of_model(trainer: Any) -> int:
    """The training step that the model's weights come from.

    After `load_best_model_at_end`, the weights are older than `global_step` says.
    """
    best = re.search(r"-(\d+)$", str(best_loaded(trainer)))
    return int(best[1] if best else trainer.state.global_step)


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
