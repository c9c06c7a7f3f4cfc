"""Reads from a Lightning strategy how it spreads the model over the ranks."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from writer.frameworks.broadcast import Replicas

_SHARDING = {"FSDPStrategy", "ModelParallelStrategy"}


def replicas_of(trainer: Any, *, compares: bool) -> Replicas:
    strategy, ranks = trainer.strategy, trainer.world_size
    # Ranks that split a model between them take the same batches, and count as one replica.
    sampling = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    is_split = ranks > 1 and sampling.get("num_replicas") != ranks
    return Replicas(
        trainer.lightning_module,
        ranks,
        trainer.is_global_zero,
        strategy.broadcast,
        is_data_parallel=compares and not is_split and strategy.root_device.type != "xla",
        is_sharded=getattr(strategy, "zero_stage_3", False)
        or any(kind.__name__ in _SHARDING for kind in type(strategy).__mro__),
    )


def ddp_will_share_buffers(trainer: Any) -> bool:
    """Whether the next step would overwrite this rank's buffers even without the callback."""
    model: Any = trainer.strategy.model
    is_ddp = isinstance(model, DistributedDataParallel)
    return is_ddp and bool(model.will_sync_module_buffers())
