"""What Lightning and Transformers share to resume an evaluation: its key, and what is left of it.

Their ranks always go in lockstep, since nothing tells whether a step has collectives.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from writer.api import Writer
from writer.broadcast import Replicas
from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.storage import PathLike
from writer.format.tasks import DeclaredTask
from writer.format.weights import digest_of_weights
from writer.handover.metrics import JobMetrics
from writer.launch.weights import Fingerprint, is_whole
from writer.loader.chosen import keys_of
from writer.loader.copies import with_changes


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
        self._task, self._aggregator.metrics = task, metrics
        self._named[:] = metrics.texts_for_markers()  # the commits are written from this very list


def key_with_weights(
    resume: Any, replicas: Replicas, checkpoint: Any, broadcast: Callable[[Any], Any]
) -> Any:
    """`resume`, with a digest of rank 0's weights or, if it has only part of them, `checkpoint`.

    Raises `InputError` on every rank if replicas differ. A Writer would refuse only the ranks that
    open later, and those may be the ones with the right weights.
    """
    has_all = is_whole(replicas.module)
    digests = Fingerprint(replicas.module).read() if has_all or replicas.has_same_parameters else {}
    if replicas.has_same_parameters and (names := replicas.differing(digests)):
        raise cannot_resume(
            f"the ranks' weights differ in {some_of(names)}",
            "Load the same checkpoint on every rank. If the model is sharded by hand, pass "
            "model=False.",
        )
    if has_all:
        return broadcast({"resume": resume, "weights": digest_of_weights(digests.values())})
    return broadcast({"resume": resume, "checkpoint": str(checkpoint) if checkpoint else None})
