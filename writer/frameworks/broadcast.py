"""The collectives that Lightning and Transformers share.

Every rank evaluates with rank 0's buffers, and gets the result that rank 0 read, so that no rank
stops or saves alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from writer.errors import EvaluationFailed, GatherlessError
from writer.identity.weights import Fingerprint, weights_of

T = TypeVar("T")


def from_rank_zero(
    read: Callable[[], T], broadcast: Callable[[Any], Any], *, prefer_own_error: bool = False
) -> T:
    """Calls `read` on this rank, then returns what it returned on rank 0, or raises what it raised.

    `broadcast` is the framework's collective, which returns rank 0's argument on every rank. It is
    reached even if `read` fails, so that no rank is left waiting. An error that is not one of
    Gatherless's own may not pickle, and is sent as `EvaluationFailed`. With `prefer_own_error`, a
    rank on which `read` failed raises that error, unchanged.
    """
    outcome: T | GatherlessError
    own_error: Exception | None = None
    try:
        outcome = read()
    except GatherlessError as error:
        outcome = own_error = error
    except Exception as error:
        outcome = EvaluationFailed(f"Rank 0 could not read the result: {error!r}")
        own_error = error
    received: T | GatherlessError = broadcast(outcome)
    if own_error is not None and prefer_own_error:
        raise own_error
    if isinstance(received, GatherlessError):
        raise received
    return received


class Replicas(NamedTuple):
    """The job's `ranks`, and what is alike in their copies of `module`.

    FSDP and ZeRO-3 shard the parameters and leave every rank the buffers. Tensor and pipeline
    parallelism may split both. `broadcast` returns rank 0's argument on every rank.
    """

    module: Any
    ranks: int
    is_rank_zero: bool
    broadcast: Callable[[Any], Any]
    is_data_parallel: bool
    is_sharded: bool

    @property
    def has_same_buffers(self) -> bool:
        # This is how a module tells DDP that each rank has tensors of its own.
        own = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return self.is_data_parallel and not own

    @property
    def has_same_parameters(self) -> bool:
        return self.has_same_buffers and not self.is_sharded

    @contextmanager
    def sharing_buffers(self, *, restore: bool = True) -> Iterator[None]:
        """Lends this rank the saved buffers of rank 0, so that training goes on as it would have.

        Every rank must call it. Only buffers that differ are sent, since a quantised model keeps
        most of its bytes in buffers.
        """
        import torch

        weights = weights_of(self.module) if self.has_same_buffers and self.ranks > 1 else {}
        buffers = {k: one for k, one in weights.items() if not isinstance(one, torch.nn.Parameter)}
        names = self.differing(Fingerprint(self.module, buffers).read()) if buffers else []
        own = {name: buffers[name].detach().to("cpu", copy=True) for name in names}
        if own:
            received = [own]
            with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
                torch.distributed.broadcast_object_list(received)
            _load(buffers, received[0])
        try:
            yield
        finally:
            _load(buffers, own if restore else {})

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, or only ours if there is no process group. Every rank must call."""
        import torch

        found = [value] * self.ranks
        if self.ranks > 1 and torch.distributed.is_initialized():
            with torch.inference_mode(False):
                torch.distributed.all_gather_object(found, value)
        return found

    def differing(self, digests: Mapping[str, str]) -> list[str]:
        """The names that every rank has, and not with one digest. Every rank must call it."""
        found = self.gather(digests)
        shared = [name for name in found[0] if all(name in one for one in found)]
        return [name for name in shared if len({one[name] for one in found}) > 1]


def _load(buffers: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    import torch

    with torch.inference_mode():  # the only mode in which every kind of tensor may be written
        for name, value in values.items():
            if buffers[name].shape == value.shape:  # or the fingerprints report it
                buffers[name].copy_(value)
