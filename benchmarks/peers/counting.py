"""The metrics of `tall_rows` at any size, from a count of each float32 score. It reads no shard."""

from __future__ import annotations

import json
import sys

import numpy as np

from benchmarks.scores import tall_rows

_EPSILON = 2.0**-23  # scikit-learn's clipping, for float32
_BLOCK = 1 << 18


def answers(size: int) -> dict[str, float]:
    # The bits of a float32 between 0 and 1 are ordered as it is. Untouched pages cost nothing.
    counts, lowest = np.zeros(2 << 30, np.uint32), 1 << 30
    for start in range(0, size, _BLOCK):
        rows = tall_rows(np.arange(start, min(start + _BLOCK, size)))
        bits = rows["probs"].view(np.int32).astype(np.int64)
        np.add.at(counts, 2 * bits + rows["target"], np.uint32(1))
        lowest = min(lowest, int(bits.min()))
    right, loss, pairs, negatives = 0, 0.0, 0, 0
    for start in range(lowest, int(np.float32(1).view(np.int32)) + 1, _BLOCK):
        no, yes = counts[2 * start :][: 2 * _BLOCK].astype(np.int64).reshape(-1, 2).T
        scores = np.arange(start, start + _BLOCK, dtype=np.int32).view(np.float32)
        clipped = scores.astype(np.float64).clip(_EPSILON, 1 - _EPSILON)
        right += int(np.where(scores > 0.5, yes, no).sum())
        loss -= float((yes * np.log(clipped) + no * np.log1p(-clipped)).sum())
        pairs += int((yes * (2 * (negatives + np.cumsum(no)) - no)).sum())
        negatives += int(no.sum())
    auroc = pairs / (2 * negatives * (size - negatives))
    return {"accuracy": right / size, "log_loss": loss / size, "auroc": auroc}


if __name__ == "__main__":
    print(json.dumps(answers(int(sys.argv[1]))))
