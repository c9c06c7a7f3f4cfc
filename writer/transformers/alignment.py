"""Finds which label a model's loss scores each position against, and so how many it counts.

The labels give a first answer, and the first batch's loss confirms or corrects it. So a wrapper
is treated as the model inside it, whatever its class is called.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from writer.capture.dtensor import is_dtensor
from writer.errors import InputError
from writer.format.columns import IGNORED_LABEL
from writer.logits import token_nll
from writer.transformers.models import (
    GENERATIVE,
    has_encoder,
    is_a,
    labels_of,
    tensors_of,
    unwrapped_model,
)

_ENOUGH_TOKENS = 3  # to tell shifted labels from chance


class Shift(Enum):
    """Which label each position's logits are scored against."""

    NONE = auto()  # each position is scored against its own label
    CAUSAL = auto()  # against the next label, so the first is not scored
    PREFIXED = auto()  # likewise, but a prefix such as a tuned prompt predicts the first


class Alignment:
    """Pairs the logits with the labels during one evaluation, if the labels are [B, T]."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.shift = Shift.NONE
        self._is_settled = False
        self._seen: Any = None

    @contextmanager
    def watching(self, model: Any, batch: Mapping[str, Any]) -> Iterator[None]:
        """Keeps the model's output for `settle`, since a step need not return the logits."""
        labels = self._labels(batch)
        if self._is_settled or labels is None:
            yield
            return
        self.shift = _likely_shift(unwrapped_model(self._trainer), batch, labels)
        with model.register_forward_hook(lambda *call: setattr(self, "_seen", call[-1])):
            yield

    def settle(self, batch: Mapping[str, Any], loss: Any) -> Any:
        """Takes the shift whose cross-entropy is `loss`. Returns the loss of the scored tokens.

        It waits for the device, until a batch has had a scored label. Raises `InputError`.
        """
        labels, seen, self._seen = self._labels(batch), self._seen, None
        if self._is_settled or labels is None or not (counted := int(self.weight(batch))):
            return loss
        self._is_settled = True
        logits: Any = next(iter(tensors_of(seen)), None)
        if loss is None or not _can_score(logits, labels):
            return loss
        likely, has_prefix = self.shift, logits.shape[1] > labels.shape[1]
        shifts = [Shift.PREFIXED] if has_prefix else [likely, Shift.NONE]
        for self.shift in dict.fromkeys([*shifts, Shift.CAUSAL]):
            scores = token_nll(*self.paired(batch, logits), shift=False)
            total, tokens = float(scores["nll"].sum()), int(scores["tokens"].sum())
            for divisor in (tokens, counted):  # the model's own, or the one that it was given
                if tokens and _is_close(loss, total / divisor):
                    self._refuse_second_shift(batch, labels)
                    return loss * (divisor / tokens)
        self.shift = likely  # the loss is not a plain cross-entropy
        if has_prefix and likely is Shift.CAUSAL and (labels[:, 0] != IGNORED_LABEL).any():
            raise InputError(
                "The logits are longer than the labels, and the loss does not show whether a "
                "row's first label is scored. Set each row's first label to -100."
            )
        return loss

    def paired(self, batch: Mapping[str, Any], logits: Any) -> tuple[Any, Any]:
        """The logits without any prefix, and the label that each position is scored against."""
        if (labels := self._scored(batch)) is None:
            return logits, None
        if self.shift is not Shift.NONE:
            end = logits.shape[1] - (self.shift is Shift.PREFIXED)
            logits = logits[:, max(0, end - labels.shape[1]) : end]
        return logits, labels.to(logits.device)

    def weight(self, batch: Mapping[str, Any]) -> Any:
        """The tokens that the batch's loss is a mean over, or None if it is a mean over samples."""
        labels = self._scored(batch)
        return None if labels is None else (labels != IGNORED_LABEL).sum()

    def count(
        self, count: Any, batches: Sequence[Mapping[str, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        """Calls `count`, which gives the divisor of the Trainer's loss, on the scored labels.

        It may skip each row's first label, so the scored labels go behind one that is ignored.
        """
        from torch.nn.functional import pad

        def recounted(batch: Mapping[str, Any]) -> Mapping[str, Any]:
            if (scored := self._scored(batch)) is None or "labels" not in batch:
                return batch
            return {**batch, "labels": pad(scored, (1, 0), value=IGNORED_LABEL)}

        return count([recounted(batch) for batch in batches], *args, **kwargs)

    def _labels(self, batch: Mapping[str, Any]) -> Any:
        labels = labels_of(self._trainer, batch)
        return None if labels is None or labels.ndim != 2 or labels.is_floating_point() else labels

    def _scored(self, batch: Mapping[str, Any]) -> Any:
        from torch.nn.functional import pad

        if (labels := self._labels(batch)) is None:
            return None
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]
        if self.shift is Shift.CAUSAL:
            return pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        return labels

    def _refuse_second_shift(self, batch: Mapping[str, Any], labels: Any) -> None:
        inputs = batch.get("input_ids")
        if self.shift is Shift.NONE or batch.get("shift_labels") is not None:
            return
        if getattr(inputs, "shape", None) != labels.shape or repeats(labels, inputs):
            return
        labels, inputs = labels[:, :-1], batch["input_ids"][:, 1:]
        if repeats(labels, inputs) and (labels != IGNORED_LABEL).sum() > _ENOUGH_TOKENS:
            raise InputError(
                "The labels are each position's next token, and the model shifts them again, so "
                "every token would be scored against the wrong one. Make the labels equal "
                "input_ids."
            )


def repeats(labels: Any, inputs: Any) -> bool:
    """Whether the scored labels are the inputs. Most will do, since an end token may be lacking."""
    is_same = labels == inputs.to(labels.device)
    return bool(2 * is_same.sum() >= (labels != IGNORED_LABEL).sum())


def _likely_shift(model: Any, batch: Mapping[str, Any], labels: Any) -> Shift:
    """A label that is its own position's input can be predicted only from the position before."""
    if has_encoder(model) or is_a(model, "ForMaskedLM", "ForTokenClassification"):
        return Shift.NONE
    if getattr(inputs := batch.get("input_ids"), "shape", None) == labels.shape:
        if repeats(labels, inputs):
            return Shift.CAUSAL
        if repeats(labels[:, :-1], batch["input_ids"][:, 1:]):
            return Shift.NONE
    return Shift.CAUSAL if is_a(model, *GENERATIVE) else Shift.NONE


def _can_score(logits: Any, labels: Any) -> bool:
    if logits is None or is_dtensor(logits) or logits.ndim != 3:
        return False
    is_class = (labels >= 0) & (labels < logits.shape[2])
    fits = len(logits) == len(labels) and logits.shape[1] >= labels.shape[1]
    return fits and bool((is_class | (labels == IGNORED_LABEL)).all())


def _is_close(loss: Any, value: float) -> bool:
    import torch

    loss = torch.as_tensor(loss)
    return math.isclose(float(loss), value, rel_tol=max(1e-5, torch.finfo(loss.dtype).eps))
