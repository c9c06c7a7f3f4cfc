"""What Lightning and Transformers share to resume an evaluation: its key, and what is left of it.

Their ranks always go in lockstep, since nothing tells whether a step has collectives.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from writer.api import Writer
from writer.broadcast import from_rank_zero
from writer.errors import InputError
from writer.format.storage import PathLike
from writer.format.tasks import DeclaredTask
from writer.handover.metrics import JobMetrics
from writer.libraries.private import Need
from writer.loader.chosen import keys_of
from writer.loader.copies import with_changes

_WEIGHTS = Need("torch", "A digest of the weights", "leave out resume=")


class Sampling(NamedTuple):
    """What a loader covers, and which replica of the model this rank belongs to."""

    keys: Any
    batch_size: int
    rank: int
    world_size: int


def sampling_of(loader: Any, batcher: Any, unwrap: Callable[[Any], Any]) -> Sampling:
    """Reads a loader whose own batch sampler is `batcher`. `unwrap` gives the user's sampler.

    Raises `InputError` if the loader does more than order and split its dataset.
    """
    from torch.utils.data import BatchSampler

    fix = "Use a loader with only a batch size, or with a list of positions as its sampler."
    if batcher is not None and type(batcher) is not BatchSampler:
        raise cannot_resume(f"a {type(batcher).__name__} makes the batches", fix)
    sampler: Any = (loader if batcher is None else batcher).sampler
    own = unwrap(sampler)
    try:
        keys = keys_of(own, loader.dataset)
    except InputError:
        raise cannot_resume(f"a {type(own).__name__} chooses the samples", fix) from None
    place = (sampler.rank, sampler.num_replicas) if hasattr(sampler, "num_replicas") else (0, 1)
    return Sampling(keys, 1 if batcher is None else batcher.batch_size, *place)


def cannot_resume(reason: str, fix: str) -> InputError:
    return InputError(f"This evaluation cannot take resume=, because {reason}. {fix}")


class LockstepWriter(Writer):
    """A resumable Writer that opens before the first batch. `left` loads this rank's share."""

    def __init__(self, root: PathLike, loader: Any, sampling: Sampling, **options: Any) -> None:
        super().__init__(
            root, **{"rank": sampling.rank, "world_size": sampling.world_size, **options}
        )
        try:
            # It cannot stall: it holds no claims, and may be waiting for an earlier dataloader.
            batches = list(
                self.remaining(
                    sampling.keys,
                    batch_size=sampling.batch_size,
                    lockstep=True,
                    stall_seconds=math.inf,
                )
            )
        except BaseException as error:
            self.abort(error)
            raise
        if loader.batch_sampler is None:
            self.left = with_changes(loader, sampler=[keys[0] for keys in batches])
        else:
            self.left = with_changes(loader, batch_sampler=batches)

    def declare(self, task: DeclaredTask, metrics: JobMetrics) -> None:
        """Sets what only the first batch tells. Call it before logging that batch."""
        self._require_resume("declare()").declare(task, metrics)


def key_with_weights(
    resume: Any, model: Any, checkpoint: Any, *, is_first: bool, broadcast: Callable[[Any], Any]
) -> Any:
    """`resume`, with a digest of rank 0's weights or, if it has only part of them, `checkpoint`."""

    def read() -> Any:
        if not is_first:
            return None
        if _is_whole(model):
            return {"resume": resume, "weights": _digest(model)}
        return {"resume": resume, "checkpoint": str(checkpoint) if checkpoint else None}

    return from_rank_zero(read, broadcast)


def _weights(model: Any) -> Iterator[Any]:
    yield from model.parameters()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in _WEIGHTS.get(module, "_non_persistent_buffers_set"):
                yield buffer


def _is_whole(model: Any) -> bool:
    """Whether every weight is here as a plain tensor, whatever the number of ranks."""
    import torch

    # FSDP may leave a module gathered after a forward pass, so its tensors alone do not tell.
    has_fsdp = any(
        kind.__module__.startswith("torch.distributed.fsdp")
        for module in model.modules()
        for kind in type(module).__mro__
    )
    return not has_fsdp and all(
        type(one) in (torch.Tensor, torch.nn.Parameter)
        and one.layout == torch.strided
        and not (one.is_meta or one.is_quantized)
        and not (hasattr(one, "ds_id") or hasattr(one, "_fsdp_flattened"))  # ZeRO 3, and FSDP 1
        for one in _weights(model)
    )


def _digest(model: Any) -> str:
    import torch

    digest = hashlib.sha256()
    for one in _weights(model):
        if one.numel():
            digest.update(one.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
