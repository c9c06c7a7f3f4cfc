"""Shrinks a language model's logits on their device, so that they need not be logged.

writer.log(index, **token_nll(logits, labels, shift=True))
writer.log(index, **top_k(logits[:, :-1], 5), target=labels[:, 1:])
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from writer.capture.dtensor import is_dtensor
from writer.errors import InputError
from writer.format.columns import IGNORED_LABEL

if TYPE_CHECKING:
    from torch import Tensor


def token_nll(
    logits: Tensor, target: Tensor, *, shift: bool, ignore_index: int = IGNORED_LABEL
) -> dict[str, Tensor]:
    """The columns for `perplexity`: `nll` [B, T], 0 where ignored, and the count `tokens` [B].

    `shift=True` scores position t's logits against position t + 1's target, as a causal model's
    unshifted labels need. Nothing here waits for the device.
    """
    import torch
    from torch.nn.functional import cross_entropy

    _refuse_dtensors("token_nll", logits, target)
    if logits.ndim != 3 or logits.shape[:2] != target.shape:
        raise InputError(
            f"token_nll takes logits [B, T, C] and target [B, T], but got {list(logits.shape)} "
            f"and {list(target.shape)}."
        )
    logits, target = logits.detach(), target.long()
    if shift:
        logits, target = logits[:, :-1], target[:, 1:]
    dtype = torch.promote_types(logits.dtype, torch.float32)
    nll = logits.new_empty(target.shape, dtype=dtype)
    for row in range(len(target)):  # a float32 copy of the whole batch may not fit
        nll[row] = cross_entropy(
            logits[row].to(dtype), target[row], ignore_index=ignore_index, reduction="none"
        )
    return {"nll": nll, "tokens": (target != ignore_index).sum(dim=1)}


def top_k(logits: Tensor, k: int) -> dict[str, Tensor]:
    """`pred`, `top_classes` and `top_logits`: enough for label metrics and `accuracy@k`.

    Of equal logits the lowest class comes first, as with `argmax`. Classes are -1 where the logits
    hold NaN, which the metrics then report.
    """
    import torch

    _refuse_dtensors("top_k", logits)
    if not 1 <= k <= logits.shape[-1]:
        raise InputError(f"top_k needs k from 1 to the {logits.shape[-1]} classes, but k={k}.")
    logits = logits.detach()
    best = [logits.argmax(dim=-1, keepdim=True)]
    if k > 1:  # `topk` breaks ties in no fixed order, and they are common in bfloat16
        left = logits if logits.is_floating_point() else logits.double()
        left = left.clamp(min=torch.finfo(left.dtype).min)  # a copy, in which -inf means taken
        while len(best) < k:
            best.append(left.scatter_(-1, best[-1], -torch.inf).argmax(dim=-1, keepdim=True))
    classes = torch.cat(best, dim=-1)
    values = logits.gather(-1, classes)
    classes = classes.masked_fill(values[..., :1].isnan(), -1)  # argmax ranks NaN highest
    return {"pred": classes[..., 0], "top_classes": classes, "top_logits": values}


def _refuse_dtensors(helper: str, *tensors: Tensor) -> None:
    if any(map(is_dtensor, tensors)):
        raise InputError(
            f"{helper} takes no DTensor, because torch would gather it. If each rank has whole "
            "rows, pass .to_local() and log those rows' ids. If it is sharded by vocabulary, log "
            "the DTensor itself as logits=, or your own per-token loss as nll=."
        )
