"""The fingerprint of a model, as records hold it: a short digest for each tensor, by name."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

WHY_WEIGHTS_DIFFER = (
    "The usual causes are BatchNorm statistics (broadcast rank 0's buffers before evaluating), an "
    "EMA copy that each rank keeps for itself, a checkpoint that only one rank loaded, and a rank "
    "that skipped or repeated an evaluation. If the model is sharded by hand, leave model= out, "
    "or pass model=False to WriterCallback or attach_writer."
)


def digest_of_weights(digests: Iterable[str]) -> str | None:
    """Joins tensors' digests into one, which is None if there are none.

    Names are left out, so that wrapping a model does not change it.
    """
    text = " ".join(digests)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None
